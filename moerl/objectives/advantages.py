"""Advantages: each response's reward against those of its group."""

import math
from collections import defaultdict
from typing import Literal

import numpy as np


def group_advantages(rewards: list[float], groups: list[int], kind: Literal["zscore", "mean", "rloo"]) -> list[float]:
    """The advantage of each reward among those with the same group id, in any order and at any group size.

    NaN stands for a response that could not be graded. It gets no advantage, and the others' are as if it were absent.
    """
    members = defaultdict(list)
    for index, group in enumerate(groups):
        if not math.isnan(rewards[index]):
            members[group].append(index)
    values, advantages = np.array(rewards, dtype=np.float64), np.zeros(len(rewards))
    for indices in members.values():
        scores = values[indices]
        if scores.min() < scores.max():  # in a tie, the mean's rounding error would pass for a signal
            scale = {"zscore": scores.std(ddof=1) + 1e-6, "mean": 1.0, "rloo": 1 - 1 / len(scores)}[kind]
            advantages[indices] = (scores - scores.mean()) / scale
    return advantages.tolist()
