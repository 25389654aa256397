"""From correctness and the auxiliary rewards to one reward."""

import math
from collections.abc import Mapping

from moerl.config.reward import Auxiliary

# Gated terms never take away more than this, so a right answer still outranks a wrong one.
GATED_FLOOR = -0.5


def gated_and_ungated(
    accuracy: float, values: Mapping[str, float], auxiliaries: Mapping[str, Auxiliary]
) -> tuple[float, float]:
    gates = {"hard": float(accuracy == 1), "smooth": accuracy / (1 + math.exp(-accuracy)), "none": 0.0}
    gated = sum(gates[own.gate] * own.weight * values[name] for name, own in auxiliaries.items())
    return gated, sum(own.weight * values[name] for name, own in auxiliaries.items() if own.gate == "none")


def overlong_penalty(length: int, max_length: int, buffer_share: float) -> float:
    """DAPO's soft penalty: from 0, where the last `buffer_share` of `max_length` begins, to 1 at its end."""
    buffer = buffer_share * max_length
    return min(1.0, max(0.0, 1 - (max_length - length) / buffer)) if buffer else 0.0
