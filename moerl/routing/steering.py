"""What the routers are told about a micro-batch, and what they report back."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Steering:
    """The functions take a layer's number. Recomputing a layer calls them again, and must get the same answer."""

    replayed: Tensor | None = None
    """[T, L, K] experts to use instead of the routers' own."""
    noise: Callable[[int], Tensor] | None = None
    """[T, hidden] to add to the router's input."""
    loss: Callable[[int, Tensor, Tensor], Tensor] | None = None
    """From [T, E] logits and the mask of the experts in use, a term to add to the update's loss."""


@dataclass(frozen=True)
class RouterTrace:
    """Without gradients. One layer's trace lacks the L axis."""

    logits: Tensor
    """[T, L, E]"""
    preferred: Tensor
    """[T, L, K], the routers' own choice, even where another was replayed."""
    margin: Tensor
    """[T, L], by how much the last preferred expert's logit beat the next one."""
    jitter: Tensor
    """[T, L], how far noise moved the logits on average."""

    @classmethod
    def stack(cls, layers: list[Self]) -> Self:
        return cls(*(torch.stack([getattr(layer, field.name) for layer in layers], dim=1) for field in fields(cls)))
