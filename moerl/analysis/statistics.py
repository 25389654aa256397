"""Estimates with 95% intervals. The unit is a problem or a seed, never one of a problem's several responses."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

_UPPER_TAIL = 0.975
_Z = float(special.ndtri(_UPPER_TAIL))
_DETECTION = _Z + float(special.ndtri(0.8))
"""Standard errors that a true difference needs, to be found four times in five."""


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float]

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.interval[0]:.3f} to {self.interval[1]:.3f})"


@dataclass(frozen=True)
class Difference:
    value: float
    standard_error: float
    degrees: float
    """Of freedom."""

    @property
    def interval(self) -> tuple[float, float]:
        margin = _t(self.degrees) * self.standard_error
        return self.value - margin, self.value + margin

    @property
    def p_value(self) -> float:
        return 2 * float(special.stdtr(self.degrees, -abs(self.value) / self.standard_error))

    @property
    def detectable(self) -> float:
        return _DETECTION * self.standard_error

    def units_needed(self, units: int, effect: float) -> int:
        """To detect `effect`, given that `units` gave this standard error."""
        return max(units + 1, math.ceil(units * (self.detectable / effect) ** 2))


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k responses, drawn from `samples` without replacement, hold a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def mean_over_problems(scores: ArrayLike) -> Estimate:
    """Wilson's interval, which stays honest near 0 and 1. Scores outside those bounds get Student's."""
    values = np.asarray(scores, dtype=np.float64)
    count, mean, variance = len(values), float(values.mean()), float(values.var())
    if values.min() < 0 or values.max() > 1:
        margin = _t(count - 1) * math.sqrt(variance / (count - 1)) if count > 1 else math.inf
        return Estimate(mean, (mean - margin, mean + margin))
    # Fractional scores vary less than coin tosses with their mean, so they count as more tosses.
    tosses, z = float(count), _Z
    if not np.isin(values, (0, 1)).all():
        tosses *= max(1.0, mean * (1 - mean) / (variance + mean * (1 - mean) / count))
    centre = (tosses * mean + z * z / 2) / (tosses + z * z)
    margin = z * math.sqrt(tosses * mean * (1 - mean) + z * z / 4) / (tosses + z * z)
    # However alike the scores are, this share of all problems could score 0, or 1, without one being in the set.
    unseen = z * z / (count + z * z)
    low, high = min(centre - margin, mean * (1 - unseen)), max(centre + margin, mean + (1 - mean) * unseen)
    return Estimate(mean, (max(0.0, low), min(1.0, high)))


def paired(first: ArrayLike, second: ArrayLike) -> Difference:
    """Second less first, by problem. There must be at least two."""
    differences = np.asarray(second, dtype=np.float64) - np.asarray(first, dtype=np.float64)
    count, mean = len(differences), float(differences.mean())
    # As Agresti and Min do, add half a typical disagreement each way. A few would otherwise look conclusive.
    imagined = np.square(differences[differences != 0]).mean() if differences.any() else 1.0
    squares = float(np.square(differences - mean).sum() + imagined)
    return Difference(mean, math.sqrt(squares) / count, count - 1)


def between_seeds(first: ArrayLike, second: ArrayLike, resolution: float) -> Difference:
    """Welch's test. One arm may be a single score, which is taken as exact.

    Seeds that score alike are still uncertain by the `resolution` of a score.
    """
    arms = [np.asarray(arm, dtype=np.float64) for arm in (first, second)]
    varying = [(max(arm.var(ddof=1), resolution**2 / 4) / len(arm), len(arm) - 1) for arm in arms if len(arm) > 1]
    variance = sum(own for own, _ in varying)
    degrees = variance**2 / sum(own**2 / free for own, free in varying)
    return Difference(float(arms[1].mean() - arms[0].mean()), math.sqrt(variance), float(degrees))


def detectable_difference(estimate: Estimate) -> float:
    """From another model whose errors are unrelated. Pairing with a similar model detects smaller ones."""
    return _DETECTION * math.sqrt(2) * (estimate.interval[1] - estimate.interval[0]) / (2 * _Z)


def _t(degrees: float) -> float:
    return float(special.stdtrit(degrees, _UPPER_TAIL))
