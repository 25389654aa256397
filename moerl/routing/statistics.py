"""Router statistics by layer, from [tokens, L, K] routes. Counts add up over micro-batches and ranks."""

import math

import torch
from torch import Tensor

# Margins are counted in logarithmic bins, because a quantile does not add up. Each bin spans 4.4%.
_BINS_PER_OCTAVE, _LOWEST_OCTAVE, _MARGIN_BINS = 16, -24, 512
_COLD_SHARE = 0.1


def count_flips(first: Tensor, second: Tensor) -> Tensor:
    """[L], how many of `first`'s experts `second` did not choose."""
    return (first.short()[..., None] != second.short()[..., None, :]).all(-1).sum((0, 2))


def flip_rate(first: Tensor, second: Tensor) -> Tensor:
    return count_flips(first, second) / (first.shape[0] * first.shape[2])


def expert_load(routes: Tensor, experts: int) -> Tensor:
    """[L, E] tokens sent to each."""
    layers = routes.shape[1]
    indices = (routes + torch.arange(layers, device=routes.device)[:, None] * experts).flatten()
    return indices.new_zeros(layers * experts).index_add_(0, indices, torch.ones_like(indices)).view(layers, experts)


def describe_load(load: Tensor) -> dict[str, Tensor]:
    """[L] each."""
    experts, shares = load.shape[-1], load / load.sum(-1, keepdim=True)
    return {
        "load_entropy": torch.special.entr(shares).sum(-1) / math.log(experts),
        "peak_load": experts * shares.amax(-1),
        "cold_experts": (shares < _COLD_SHARE / experts).double().mean(-1),
    }


def margin_histogram(margins: Tensor) -> Tensor:
    """[L, bins] from [T, L]."""
    bins = ((margins.log2() - _LOWEST_OCTAVE) * _BINS_PER_OCTAVE).nan_to_num(0).clamp(0, _MARGIN_BINS - 1)
    return expert_load(bins.long()[..., None], _MARGIN_BINS)


def margin_quantile(histogram: Tensor, quantile: float) -> Tensor:
    below = (histogram.cumsum(-1) < quantile * histogram.sum(-1, keepdim=True)).sum(-1)
    return 2 ** ((below + 0.5) / _BINS_PER_OCTAVE + _LOWEST_OCTAVE)


def fisher_rao(logits: Tensor, other_logits: Tensor) -> Tensor:
    """The distance between distributions over the last axis, from 0 to pi."""
    roots, other_roots = (each.double().softmax(-1).sqrt() for each in (logits, other_logits))
    return 4 * ((roots - other_roots).norm(dim=-1) / 2).asin()  # 2 arccos(roots . other_roots), but exact near 0


def forward_kl(initial_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(initial, other) over the last axis."""
    initial = initial_logits.double().log_softmax(-1)
    return (initial.exp() * (initial - logits.double().log_softmax(-1))).sum(-1)
