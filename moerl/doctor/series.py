"""One metric over a run, and the spells in which it is out of bounds."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_STARTING_STEPS = 3
WINDOW = 5


@dataclass(frozen=True)
class Spell:
    onset: int
    last: int
    is_over: bool
    level: float
    """The metric as the spell ended, or now."""


@dataclass(frozen=True)
class Series:
    """Only finite values. An empty one has NaN for every figure, and no spells."""

    steps: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def start(self) -> float:
        return float(np.median(self.values[:_STARTING_STEPS])) if len(self) else np.nan

    @property
    def first(self) -> float:
        return float(self.values[0]) if len(self) else np.nan

    def around(self, step: int, window: int = WINDOW) -> float:
        """The mean of the last values up to `step`."""
        values = self.values[self.steps <= step][-window:]
        return float(values.mean()) if len(values) else np.nan

    def where(self, mask: np.ndarray) -> "Series":
        return Series(self.steps[mask], self.values[mask])

    def smoothed(self, window: int = WINDOW) -> "Series":
        """Trailing means. They begin once a window is full."""
        if len(self) < window:
            return self.where(np.zeros(len(self), bool))
        return Series(self.steps[window - 1 :], sliding_window_view(self.values, window).mean(-1))

    def above(self, limit: float, lasting: int = WINDOW, window: int = WINDOW) -> Spell | None:
        """The latest spell of `lasting` means of `window` values. It lasts until as many are back within the limit."""
        smooth = self.smoothed(window)
        beyond = smooth.values > limit
        if len(beyond) < lasting or not (held := sliding_window_view(beyond, lasting).all(-1)).any():
            return None
        latest = int(np.flatnonzero(held)[-1])
        calm = np.flatnonzero(~sliding_window_view(beyond, lasting).any(-1))
        earlier, later = calm[calm < latest], calm[calm > latest]
        first = int(earlier[-1]) + lasting if len(earlier) else int(beyond.argmax())
        last = int(later[0]) - 1 if len(later) else len(smooth) - 1
        # The trouble began before the limit was reached: when the metric left the calmer half of the way there.
        halfway = (min(self.start, limit) + limit) / 2
        crossed = first + int((self.values[first:] > limit).argmax())
        still_calm = np.flatnonzero(self.values[:crossed] <= halfway)
        onset = self.steps[still_calm[-1] + 1 if len(still_calm) else 0]
        return Spell(int(onset), int(smooth.steps[last]), bool(len(later)), float(smooth.values[last]))

    def below(self, limit: float, lasting: int = WINDOW, window: int = WINDOW) -> Spell | None:
        spell = Series(self.steps, -self.values).above(-limit, lasting, window)
        return spell and Spell(spell.onset, spell.last, spell.is_over, 0 - spell.level)

    def trailing(self, mask: np.ndarray) -> "Series":
        """The values at the end for which `mask` holds without a break."""
        broken = np.flatnonzero(~mask)
        return self.where(np.arange(len(self)) > (broken[-1] if len(broken) else -1))
