"""Rounding errs the same way whenever a context repeats, so only distinct contexts count as evidence."""

import torch
from torch import Tensor

from moerl.data.batch import MicroBatch


def is_new_context(batch: MicroBatch) -> Tensor:
    """For each of the [R] response tokens, whether no earlier one follows the same tokens."""
    tokens, starts = batch.tokens.tolist(), batch.scored - batch.positions[batch.scored]
    first: dict[int, int] = {}
    for index, (start, end) in enumerate(zip(starts.tolist(), batch.scored.tolist(), strict=True)):
        first.setdefault(hash(tuple(tokens[start : end + 1])), index)
    return torch.isin(torch.arange(len(starts)), torch.tensor(list(first.values())))
