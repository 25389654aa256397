from collections import defaultdict

import numpy as np


def zscore_advantages(rewards: list[float], groups: list[int]) -> list[float]:
    """Each reward against those with the same group id, in any order and at any group size."""
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    values, advantages = np.array(rewards, dtype=np.float64), np.zeros(len(rewards))
    for indices in members.values():
        own = values[indices]
        if own.min() < own.max():  # in a tie, the mean's rounding error would pass for a signal
            advantages[indices] = (own - own.mean()) / (own.std(ddof=1) + 1e-6)
    return advantages.tolist()
