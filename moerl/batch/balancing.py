"""Choosing which micro-batches run together, so that the expert-parallel ranks have even loads.

The ranks of an expert-parallel group each take one micro-batch in a round, and in every layer all wait for the rank
whose experts got the most tokens. Responses to one problem favour the same experts, so a round that mixes problems
well is faster. Nothing here can even out the skew that the whole update has.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from moerl.batch.packing import MicroBatch
from moerl.runtime.job import Layout

_STRIDE = 8
"""Loads are estimated from every so many tokens. Counting them all would double the collector's time."""
_LIKE_SIZE = 0.99
"""Micro-batches trade places only if one has this share of the other's tokens, since ranks wait for those too."""
_MOST_CANDIDATES = 512


@dataclass(frozen=True)
class ExpertSpread:
    """How a layer's experts lie on an expert-parallel group."""

    experts: int
    ranks: int
    """The expert-parallel size. Each rank has a run of consecutive experts."""
    batches: int
    """The micro-batches in a round: the group's data-parallel ranks, which are neighbours."""

    @classmethod
    def of(cls, experts: int, layout: Layout) -> Self:
        batches, rest = divmod(layout.expert * layout.data * layout.pipeline, layout.ranks)
        return cls(experts, layout.expert, 1 if rest else batches)

    def load(self, batch: MicroBatch, stride: int = 1) -> np.ndarray:
        """[L, ranks], the rows that a micro-batch sends to each rank's experts, counting every `stride`th token."""
        assert batch.stacked_routes is not None
        routes = np.concatenate([part[::stride] for part in batch.stacked_routes.parts])
        layers = routes.shape[1]
        owners = routes // (self.experts // self.ranks) + np.arange(layers)[:, None] * self.ranks
        counts = np.bincount(owners.ravel(), minlength=layers * self.ranks)
        return counts.reshape(layers, self.ranks) * (len(batch.tokens) / len(routes))


def with_even_expert_loads(batches: list[MicroBatch], spread: ExpertSpread) -> list[MicroBatch]:
    """Reorder micro-batches that are sorted fullest first. Each `spread.batches` in a row are one round."""
    if spread.batches == 1:
        return batches
    ordered = list(batches)
    for block in _blocks([0 if batch.is_filler else len(batch.tokens) for batch in batches], spread.batches):
        candidates = batches[block]
        rounds = _deal(np.stack([spread.load(batch, _STRIDE) for batch in candidates]), spread.batches)
        ordered[block] = [candidates[index] for index in rounds.flat]
    return ordered


def _blocks(tokens: list[int], width: int) -> Iterator[slice]:
    """The runs of two or more rounds whose micro-batches are all of like size."""
    start = 0
    while start < len(tokens):
        stop, last = start + width, min(len(tokens), start + _MOST_CANDIDATES)
        while stop + width <= last and tokens[stop + width - 1] >= _LIKE_SIZE * tokens[start] > 0:
            stop += width
        if stop > start + width:
            yield slice(start, stop)
        start = stop


def _deal(loads: np.ndarray, width: int) -> np.ndarray:
    """[rounds, width] indices into the [n, L, ranks] `loads`, with low peaks in each round.

    A round is even if its members lean different ways. So each micro-batch, the most lopsided first, joins the round
    that leans most against it. Then pairs trade places for as long as that lowers the sum of squared leanings.
    """
    leanings = loads - loads.mean(-1, keepdims=True)
    leanings = (leanings - leanings.mean(0)).reshape(len(loads), -1)
    alike = np.einsum("ik,jk->ij", leanings, leanings)  # BLAS would keep threads spinning
    everyone, room = np.arange(len(loads)), np.full(len(loads) // width, width)
    round_of, pull = np.empty_like(everyone), np.zeros((len(room), len(loads)))  # each round's likeness to each
    for index in np.argsort(-alike.diagonal(), kind="stable"):
        round_of[index] = chosen = np.where(room > 0, pull[:, index], np.inf).argmin()
        room[chosen] -= 1
        pull[chosen] += alike[index]
    for index in np.tile(everyone, 2):
        own = round_of[index]
        distances = alike[index, index] + alike.diagonal() - 2 * alike[index]
        changes = pull[own] - pull[own, index] + pull[round_of, index] - pull[round_of, everyone] + distances
        if changes[other := changes.argmin()] < 0 and round_of[other] != own:
            pull[own] += alike[other] - alike[index]
            pull[round_of[other]] -= alike[other] - alike[index]
            round_of[index], round_of[other] = round_of[other], own
    rounds = np.argsort(round_of, kind="stable").reshape(-1, width)
    dealt = rounds[rounds[:, 0].argsort()]  # the fullest micro-batch still comes first
    return min(everyone.reshape(-1, width), dealt, key=lambda order: loads[order].sum(1).max(-1).sum())
