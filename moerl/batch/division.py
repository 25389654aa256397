"""Dividing a step's groups among its updates, the ranks, and micro-batches of even size."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator

from moerl.batch.balancing import ExpertSpread, with_even_expert_loads
from moerl.batch.packing import MicroBatch, RankBatch, UpdateTotals
from moerl.batch.sequences import TokenSequence, shared_prefix_runs
from moerl.errors import RunError


def divide_step(
    groups: list[list[TokenSequence]],
    updates: int,
    ranks: int,
    max_tokens: int,
    share_prompts: bool = False,
    skip_tied: bool = False,
    spread: ExpertSpread | None = None,
) -> list[list[RankBatch]]:
    """Rank batches by rank, then by update. Which groups make an update does not depend on the layout."""
    parts = [list(itertools.chain(*part)) for part in itertools.batched(groups, len(groups) // updates)]
    if not all(parts):
        raise RunError(
            f"An update has nothing to train on: no episode of its {len(groups) // updates} problems got a reply from "
            "the model. Check that environment.agent calls `episode.base_url`, and look for faults in the rollouts."
        )
    by_update = [divide_update(part, ranks, max_tokens, share_prompts, skip_tied, spread) for part in parts]
    return [list(rank_batches) for rank_batches in zip(*by_update, strict=True)]


def divide_update(
    sequences: list[TokenSequence],
    ranks: int,
    max_tokens: int,
    share_prompts: bool = False,
    skip_tied: bool = False,
    spread: ExpertSpread | None = None,
) -> list[RankBatch]:
    """One `RankBatch` for each rank.

    All have as many micro-batches, or the experts' all-to-alls would not pair up. Skipped sequences stay in the totals,
    and so in every denominator. Given the experts' `spread`, routes decide which micro-batches run together.
    """
    slots = _worth_computing(sequences) if skip_tied else list(range(len(sequences)))
    pieces = [[slot] for slot in slots]
    if share_prompts:
        prompt_groups = [
            [slots[index] for index in run] for run in shared_prefix_runs([sequences[slot] for slot in slots])
        ]
        even = math.ceil(sum(_tokens(sequences, group) for group in prompt_groups) / ranks)
        pieces = [piece for group in prompt_groups for piece in _cut(sequences, group, min(even, max_tokens))]
    bins = balanced_bins([_tokens(sequences, piece) for piece in pieces], ranks, max_tokens)
    by_batch = [sorted(slot for index in indices for slot in pieces[index]) for indices in bins]
    batches = [MicroBatch.pack([sequences[slot] for slot in part], part, share_prompts) for part in by_batch]
    if spread is not None:
        batches = with_even_expert_loads(batches, spread)
    totals = UpdateTotals.of(sequences)
    return [RankBatch(batches[rank::ranks], totals) for rank in range(ranks)]


def _worth_computing(sequences: list[TokenSequence]) -> list[int]:
    """The sequences with an advantage, or else the first group, so that the update still measures the policy."""
    slots = [slot for slot, sequence in enumerate(sequences) if sequence.advantage]
    return slots or [slot for slot, sequence in enumerate(sequences) if sequence.group == sequences[0].group]


def _tokens(sequences: list[TokenSequence], group: list[int]) -> int:
    return sum(sequences[slot].input_length for slot in group) - (len(group) - 1) * sequences[group[0]].prefix_length


def _cut(sequences: list[TokenSequence], group: list[int], most_tokens: int) -> Iterator[list[int]]:
    """A shared-prompt group in pieces. Each computes the prompt again, so cut only to fit or to occupy every rank."""
    prefix = sequences[group[0]].prefix_length
    piece, tokens = list[int](), prefix
    for slot in group:
        own = sequences[slot].input_length - prefix
        if piece and tokens + own > most_tokens:
            yield piece
            piece, tokens = [], prefix
        piece.append(slot)
        tokens += own
    yield piece


def balanced_bins(lengths: list[int], multiple: int, capacity: int) -> list[list[int]]:
    """Indices in a multiple of `multiple` bins, evenly filled and fullest first, so that neighbours take as long."""
    assert max(lengths) <= capacity, "overlong sequences are refused at start-up"
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])

    def fill(count: int) -> list[tuple[int, int, list[int]]]:
        """A heap of bins, each as its load, its number and its indices. Each index goes to the emptiest."""
        bins = [(0, number, list[int]()) for number in range(count)]
        for index in longest_first:
            load, number, indices = bins[0]
            indices.append(index)
            heapq.heapreplace(bins, (load + lengths[index], number, indices))
        return bins

    fewest = multiple * math.ceil(sum(lengths) / (multiple * capacity))
    counts = range(fewest, min(2 * fewest, len(lengths)) + multiple, multiple)  # the last always fits
    enough = bisect.bisect_left(counts, True, hi=len(counts) - 1, key=lambda count: max(fill(count))[0] <= capacity)
    return [indices for _, _, indices in sorted(fill(counts[enough]), reverse=True)]
