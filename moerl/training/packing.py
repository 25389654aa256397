"""Dividing a step's sequences into updates, ranks and micro-batches."""

import heapq
import itertools
import math

from moerl.data.batch import MicroBatch, Outline, Sequence, Share


def divide_step(groups: list[list[Sequence]], updates: int, ranks: int, max_tokens: int) -> list[list[Share]]:
    """Shares by rank, then by update. Which groups make an update does not depend on the layout."""
    by_update = [
        divide_update([sequence for group in own for sequence in group], ranks, max_tokens)
        for own in itertools.batched(groups, len(groups) // updates)
    ]
    return [list(shares) for shares in zip(*by_update, strict=True)]


def divide_update(sequences: list[Sequence], ranks: int, max_tokens: int) -> list[Share]:
    """One share for each rank. All have as many micro-batches, or the experts' all-to-alls would not pair up."""
    bins = balanced_bins([sequence.input_length for sequence in sequences], ranks, max_tokens)
    batches = [MicroBatch.pack([sequences[index] for index in indices], indices) for indices in bins]
    whole = Outline.of(sequences)
    return [Share(batches[rank::ranks], whole) for rank in range(ranks)]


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
