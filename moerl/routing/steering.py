"""What the routers are told about a micro-batch, and what they report back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Steering:
    """The functions take a layer's place among the L. Recomputing it calls them again, for the same answer."""

    replayed: Tensor | None = None
    """[T, L, K] experts to use instead of the routers' own."""
    noise: Callable[[int], Tensor] | None = None
    """[T, hidden] to add to the router's input."""
    loss: Callable[[int, Tensor, Tensor, Tensor], Tensor] | None = None
    """From [T, E] logits, log-scores and the mask of the experts in use, a term to add to the update's loss."""


@dataclass(frozen=True)
class RouterTrace:
    """Without gradients."""

    logits: Tensor
    """[T, L, E], whose softmax is each expert's share of the scores. A sigmoid router's are its log-sigmoids."""
    preferred: Tensor
    """[T, L, K], the routers' own choice, even where another was replayed."""
    margin: Tensor
    """[T, L], by how much the last preferred expert's logit, or biased sigmoid, beat the next one's."""
    jitter: Tensor
    """[T, L], how far noise moved the logits on average."""

    @classmethod
    def blank(cls, tokens: Tensor, layers: int, experts: int, top_k: int) -> Self:
        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return tokens.new_zeros(len(tokens), layers, *shape, dtype=dtype)

        return cls(zeros(experts), zeros(top_k, dtype=torch.int16), zeros(), zeros())
