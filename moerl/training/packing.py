"""Dividing a step's sequences into updates, ranks and micro-batches."""

import heapq
import itertools
import math
from collections.abc import Iterator

from moerl.data.batch import MicroBatch, Outline, Sequence, Share, families


def divide_step(
    groups: list[list[Sequence]],
    updates: int,
    ranks: int,
    max_tokens: int,
    share_prompts: bool = False,
    skip_tied: bool = False,
) -> list[list[Share]]:
    """Shares by rank, then by update. Which groups make an update does not depend on the layout."""
    by_update = [
        divide_update(list(itertools.chain(*own)), ranks, max_tokens, share_prompts, skip_tied)
        for own in itertools.batched(groups, len(groups) // updates)
    ]
    return [list(shares) for shares in zip(*by_update, strict=True)]


def divide_update(
    sequences: list[Sequence], ranks: int, max_tokens: int, share_prompts: bool = False, skip_tied: bool = False
) -> list[Share]:
    """One share for each rank. All have as many micro-batches, or the experts' all-to-alls would not pair up.

    Skipped sequences stay in the outline, and so in every denominator.
    """
    slots = _worth_computing(sequences) if skip_tied else list(range(len(sequences)))
    pieces = [[slot] for slot in slots]
    if share_prompts:
        whole_families = [[slots[index] for index in run] for run in families([sequences[slot] for slot in slots])]
        even = math.ceil(sum(_tokens(sequences, family) for family in whole_families) / ranks)
        pieces = [piece for family in whole_families for piece in _cut(sequences, family, min(even, max_tokens))]
    bins = balanced_bins([_tokens(sequences, piece) for piece in pieces], ranks, max_tokens)
    by_batch = [sorted(slot for index in own for slot in pieces[index]) for own in bins]
    batches = [MicroBatch.pack([sequences[slot] for slot in own], own, share_prompts) for own in by_batch]
    whole = Outline.of(sequences)
    return [Share(batches[rank::ranks], whole) for rank in range(ranks)]


def _worth_computing(sequences: list[Sequence]) -> list[int]:
    """If none has an advantage, the first group stays, so that the update still measures the policy."""
    slots = [slot for slot, sequence in enumerate(sequences) if sequence.advantage]
    return slots or [slot for slot, sequence in enumerate(sequences) if sequence.group == sequences[0].group]


def _tokens(sequences: list[Sequence], family: list[int]) -> int:
    return len(sequences[family[0]].prompt_ids) + sum(len(sequences[slot].response_ids) - 1 for slot in family)


def _cut(sequences: list[Sequence], family: list[int], most_tokens: int) -> Iterator[list[int]]:
    """Each piece computes the prompt again, so a family is cut only to fit, or to give every rank some work."""
    piece = family[:1]
    for slot in family[1:]:
        if _tokens(sequences, [*piece, slot]) > most_tokens:
            yield piece
            piece = []
        piece.append(slot)
    yield piece


def balanced_bins(lengths: list[int], multiple: int, capacity: int) -> list[list[int]]:
    """Indices in a multiple of `multiple` bins, evenly filled and fullest first, so that neighbours take as long."""
    assert max(lengths) <= capacity, "overlong sequences are refused at start-up"
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    for count in itertools.count(multiple * math.ceil(sum(lengths) / (multiple * capacity)), multiple):
        bins: list[list[int]] = [[] for _ in range(count)]
        loads = [(0, number) for number in range(count)]
        for index in longest_first:
            load, emptiest = loads[0]
            bins[emptiest].append(index)
            heapq.heapreplace(loads, (load + lengths[index], emptiest))
        if max(loads)[0] <= capacity:
            break
    return [bins[number] for _, number in sorted(loads, reverse=True)]
