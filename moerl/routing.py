"""Routing: a sampler's routes, what the trainer's routers take and report, their gating, and their statistics.

Routes are [tokens, L, K] expert indices, in no particular order along K. The statistics are by layer, and their counts
add up over micro-batches and ranks. Shapes are those of `moerl.batch`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moerl.errors import RunError

# Margins are counted in logarithmic bins, because a quantile does not add up. Each bin spans 4.4%.
_BINS_PER_OCTAVE, _LOWEST_OCTAVE, _MARGIN_BINS = 16, -24, 512
_COLD_SHARE = 0.1
_CACHED_ROWS = 30_000


def checked_routes(routes: np.ndarray, shape: tuple[int, int, int], experts: int) -> np.ndarray:
    """`routes` in their compact dtype. Replaying a wrong route fails silently, so anything doubtful is an error."""
    if routes.shape != shape or routes.dtype.kind not in "iu":
        raise RunError(
            f"The sampler returned routes of shape {routes.shape} and type {routes.dtype}; expected integers of "
            f"shape {shape}: every token but the last, every layer, and the experts per token."
        )
    if routes.size and (routes.max() >= experts or (routes.dtype.kind == "i" and routes.min() < 0)):
        _refuse(routes, (routes < 0) | (routes >= experts), f"name an expert outside 0..{experts - 1}")
    compact = np.ascontiguousarray(routes, np.uint8 if experts <= 256 else np.int16)
    if compact.size and _repeats_an_expert(compact):
        ranked = np.sort(routes, axis=-1)
        _refuse(routes, ranked[..., 1:] == ranked[..., :-1], "repeat an expert")
    return compact


def _repeats_an_expert(routes: np.ndarray) -> bool:
    """Whether any K experts have two alike. Comparing long columns is ten times as fast as sorting short rows."""
    rows = routes.reshape(-1, routes.shape[-1])
    for start in range(0, len(rows), _CACHED_ROWS):
        columns = np.ascontiguousarray(rows[start : start + _CACHED_ROWS].T)
        if any(np.count_nonzero(columns[shift:] == columns[:-shift]) for shift in range(1, len(columns))):
            return True
    return False


def _refuse(routes: np.ndarray, wrong: np.ndarray, fault: str) -> None:
    token, layer, _ = np.argwhere(wrong)[0]
    raise RunError(
        f"The sampler's routes {fault}: token {token}, layer {layer} has {routes[token, layer].tolist()}."
        + ("" if routes.any() else " All are zero, so its MoE kernel is bypassing route capture.")
    )


@dataclass(frozen=True)
class RouterInputs:
    """What the routers are told about one micro-batch: routes to replay, jitter and an auxiliary loss.

    The functions take a layer's place among the L. Recomputing a layer calls them again, for the same answer.
    """

    replayed: Tensor | None = None
    """[T, L, K] experts to use instead of the routers' own. From host memory, they are counted without a wait."""
    noise: Callable[[int], Tensor] | None = None
    """[T, hidden] to add to the router's input."""
    loss: Callable[[int, Tensor, Tensor, Tensor], Tensor] | None = None
    """From [T, E] logits, log-scores and the mask of the experts in use, a term to add to the update's loss."""


@dataclass(frozen=True)
class RouterTrace:
    """What the routers report about one micro-batch, without gradients."""

    log_scores: Tensor
    """[T, L, E], whose softmax is each expert's share of the scores: the logits, or a sigmoid router's log-sigmoids."""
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


def log_scores(logits: Tensor, sigmoid: bool) -> Tensor:
    """From a router's [T, E] logits, values whose softmax is each expert's share of the scores."""
    return F.logsigmoid(logits) if sigmoid else logits


def biased_scores(logits: Tensor, bias: Tensor, groups: int, top_groups: int) -> Tensor:
    """What a sigmoid router ranks experts by. A group counts for its best two, and only the best groups stay in."""
    scores = logits.sigmoid() + bias
    if top_groups == groups:
        return scores
    grouped = scores.unflatten(-1, (groups, -1))
    best = grouped.topk(2).values.sum(-1).topk(top_groups).indices
    is_in = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, True)
    return grouped.masked_fill(~is_in[..., None], -torch.inf).flatten(-2)


def compute_gates(log_scores: Tensor, chosen: Tensor, sigmoid: bool, normalise: bool) -> Tensor:
    """The [T, K] weights of the `chosen` experts' outputs, from the router's [T, E] `log_scores`."""
    if normalise:
        return log_scores.gather(1, chosen).softmax(-1)
    return log_scores.gather(1, chosen).exp() if sigmoid else log_scores.softmax(-1).gather(1, chosen)


def count_flips(first: Tensor, second: Tensor) -> Tensor:
    """[L], how many of `first`'s experts `second` did not choose."""
    return (first.short()[..., None] != second.short()[..., None, :]).all(-1).sum((0, 2))


def flip_rate(first: Tensor, second: Tensor) -> Tensor:
    """[L], the share of `first`'s experts that `second` did not choose."""
    return count_flips(first, second) / (first.shape[0] * first.shape[2])


def expert_load(routes: Tensor, experts: int) -> Tensor:
    """[L, E], the tokens sent to each expert."""
    layers = routes.shape[1]
    indices = (routes + torch.arange(layers, device=routes.device)[:, None] * experts).flatten()
    return indices.new_zeros(layers * experts).index_add_(0, indices, torch.ones_like(indices)).view(layers, experts)


def describe_load(load: Tensor) -> dict[str, Tensor]:
    """The [L] statistics of an [L, E] load, by name."""
    experts, shares = load.shape[-1], load / load.sum(-1, keepdim=True)
    return {
        "load_entropy": torch.special.entr(shares).sum(-1) / math.log(experts),
        "peak_load": experts * shares.amax(-1),
        "cold_experts": (shares < _COLD_SHARE / experts).double().mean(-1),
    }


def margin_histogram(margins: Tensor) -> Tensor:
    """[L, bins] counts of the [T, L] margins."""
    bins = ((margins.log2() - _LOWEST_OCTAVE) * _BINS_PER_OCTAVE).nan_to_num(0).clamp(0, _MARGIN_BINS - 1)
    return expert_load(bins.long()[..., None], _MARGIN_BINS)


def margin_quantile(histogram: Tensor, quantile: float) -> Tensor:
    below = (histogram.cumsum(-1) < quantile * histogram.sum(-1, keepdim=True)).sum(-1)
    return 2 ** ((below + 0.5) / _BINS_PER_OCTAVE + _LOWEST_OCTAVE)


def fisher_rao(logits: Tensor, other_logits: Tensor) -> Tensor:
    """The distance between distributions over the last axis, from 0 to pi."""
    roots, other_roots = (values.double().softmax(-1).sqrt() for values in (logits, other_logits))
    return 4 * ((roots - other_roots).norm(dim=-1) / 2).asin()  # 2 arccos(roots . other_roots), but exact near 0


def forward_kl(initial_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(initial, other) over the last axis."""
    initial = initial_logits.double().log_softmax(-1)
    return (initial.exp() * (initial - logits.double().log_softmax(-1))).sum(-1)
