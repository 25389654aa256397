"""Router statistics over [tokens, layers, K] routes. Counts add up over micro-batches and ranks."""

import math

import torch
from torch import Tensor


def count_flips(first: Tensor, second: Tensor) -> Tensor:
    """How many of `first`'s experts `second` did not choose."""
    return (first.short()[..., None] != second.short()[..., None, :]).all(-1).sum()


def expert_load(routes: Tensor, experts: int) -> Tensor:
    """[layers, experts] tokens sent to each."""
    layers = routes.shape[1]
    offsets = torch.arange(layers, device=routes.device)[:, None] * experts
    return (routes + offsets).flatten().bincount(minlength=layers * experts).view(layers, experts)


def load_entropy(load: Tensor) -> Tensor:
    """[layers] from 0, one expert takes all, to 1, a uniform load."""
    return torch.special.entr(load / load.sum(-1, keepdim=True)).sum(-1) / math.log(load.shape[-1])
