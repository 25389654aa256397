"""A run as the detectors see it: its settings, its metrics so far, and on demand its other records."""

import logging
import math
import zipfile
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from moerl.analysis.comparison import Comparison, gain
from moerl.analysis.evaluation import Row, restate_metrics
from moerl.analysis.outlines import outline
from moerl.analysis.responses import read_responses
from moerl.config.loading import load_recipe
from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.runs.directory import RunDirectory

log = logging.getLogger(__name__)

_STARTING_STEPS = 3
_WINDOW = 5
_REMEMBERED_STEPS = 32  # more than there are detectors that read responses
_UNKNOWN_MARGIN = 0.04
"""The 95% margin of an accuracy on 500 problems, which serves where a run logged no interval."""


@dataclass(frozen=True)
class Spell:
    """A stretch of steps in which a metric is beyond a limit."""

    onset: int
    last: int
    """The step at which the spell ended, or the latest if it is not over."""
    is_over: bool
    level: float
    """The smoothed metric at the step `last`."""


@dataclass(frozen=True)
class Series:
    """One metric's values by step, all finite unless from `History.raw`. An empty one has NaN figures and no spells."""

    steps: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def start(self) -> float:
        """The median of the first few values: the metric's level as the run began."""
        return float(np.median(self.values[:_STARTING_STEPS])) if len(self) else np.nan

    @property
    def first(self) -> float:
        return float(self.values[0]) if len(self) else np.nan

    def around(self, step: int, window: int = _WINDOW) -> float:
        """The mean of the last values up to `step`."""
        values = self.values[self.steps <= step][-window:]
        return float(values.mean()) if len(values) else np.nan

    def where(self, mask: np.ndarray) -> "Series":
        return Series(self.steps[mask], self.values[mask])

    def smoothed(self, window: int = _WINDOW) -> "Series":
        """The trailing means, which begin once a window is full."""
        if len(self) < window:
            return self.where(np.zeros(len(self), bool))
        return Series(self.steps[window - 1 :], sliding_window_view(self.values, window).mean(-1))

    def above(self, limit: float, lasting: int = _WINDOW, window: int = _WINDOW) -> Spell | None:
        """The latest spell above `limit`, if there is one.

        It takes `lasting` means in a row, each of `window` values, and lasts until as many are back within the limit.
        """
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

    def below(self, limit: float, lasting: int = _WINDOW, window: int = _WINDOW) -> Spell | None:
        """The latest spell below `limit`, by the rule of `above`."""
        spell = Series(self.steps, -self.values).above(-limit, lasting, window)
        return spell and Spell(spell.onset, spell.last, spell.is_over, 0 - spell.level)  # -level could be -0.0

    def trailing(self, mask: np.ndarray) -> "Series":
        """The values at the end for which `mask` holds without a break."""
        broken = np.flatnonzero(~mask)
        return self.where(np.arange(len(self)) > (broken[-1] if len(broken) else -1))


@dataclass(frozen=True)
class EvalChange:
    """The change in one held-out set's accuracy between two evaluations."""

    name: str
    steps: tuple[int, int]
    values: tuple[float, float]
    noise: float
    """The 95% margin of the difference, had it not been paired."""
    previous: float
    """The accuracy at the evaluation before the latest."""

    @property
    def rose(self) -> bool:
        return self.values[1] - self.values[0] > self.noise

    @property
    def fell(self) -> bool:
        """Whether accuracy fell by much, or twice running. Scores wander, and the best of many is flattered."""
        before, after = self.values
        return before - after > 2.5 * self.noise or before - max(after, self.previous) > 1.25 * self.noise

    def __str__(self) -> str:
        (then, now), (before, after) = self.steps, self.values
        return f"Held-out accuracy on {self.name} went from {before:.3f} at step {then} to {after:.3f} at step {now}."


class History:
    """A run's recipe and metrics so far. `history[name]` is one metric's `Series`, empty if it was never logged."""

    def __init__(self, run: RunDirectory, recipe: Recipe, rows: Iterable[Row]) -> None:
        self.run, self.recipe, self.rows = run, recipe, list[Row]()
        self._columns = defaultdict[str, tuple[array, array]](lambda: (array("q"), array("d")))
        self._outlines = lru_cache(_REMEMBERED_STEPS)(lambda path, _: list(map(outline, read_responses(path))))
        self._gains = lru_cache(_REMEMBERED_STEPS)(gain)
        for row in rows:
            self.add(row)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a finished or live run from its directory."""
        run = RunDirectory(path)
        if not run.metrics.is_file():
            raise InputError(f"{path} is not a run: it has no {run.metrics.name}. Name a recipe's run_dir.")
        if run.manifest.is_file() and run.read_manifest().get("task") == "eval":
            raise InputError(f"{path} is an evaluation, not a run. Its figures are in summary.json.")
        try:
            recipe = load_recipe(str(run.config))
        except InputError as error:
            reason = error if run.config.exists() else f"{run.config} is missing."
            log.warning(f"{reason} The run is read as if it had the default settings.")
            recipe = Recipe.model_validate({"run_dir": str(path), "model": {"path": "?"}, "data": {"train": "?"}})
        history = cls(run, recipe, restate_metrics(run, run.read_metrics()))
        if history.step and not any(history[name] for name in history.names() if "/" in name):
            raise InputError(f"{run.metrics} has no metrics with numbers, such as reward/mean.")
        return history

    def add(self, row: Row) -> None:
        """Append one step's metrics."""
        self.rows.append(row)
        for name, value in row.items():
            if value is None or isinstance(value, int | float):
                steps, values = self._columns[name]
                steps.append(row["step"])
                values.append(math.nan if value is None else value)

    @property
    def step(self) -> int:
        return self.rows[-1]["step"] if self.rows else 0

    def raw(self, name: str) -> Series:
        """A metric's series, with NaN wherever it was not finite."""
        steps, values = self._columns.get(name, ((), ()))
        return Series(np.array(steps, np.int64), np.array(values, np.float64))

    def __getitem__(self, name: str) -> Series:
        raw = self.raw(name)
        return raw.where(np.isfinite(raw.values))

    def names(self, prefix: str = "", suffix: str = "") -> list[str]:
        """The names of the metrics that have this prefix and suffix, without them."""
        fitting = (name for name in self._columns if name.startswith(prefix) and name.endswith(suffix))
        between = sorted(name.removeprefix(prefix).removesuffix(suffix) for name in fitting)
        return [name for name in between if not suffix or "/" not in name]  # a reward may name an extra `accuracy`

    @property
    def accuracy(self) -> Series:
        """Accuracy on the training problems, from 0 to 1. It is logged only where it differs from correctness."""
        correctness, logged = self["reward/correctness"], self["reward/accuracy"]
        values = correctness.values.clip(0, 1)
        values[np.isin(correctness.steps, logged.steps)] = logged.values[np.isin(logged.steps, correctness.steps)]
        return Series(correctness.steps, values)

    @property
    def entropy(self) -> Series:
        """The policy's entropy, by the sampler if possible: the trainer skips tied groups, where a collapse shows."""
        return self["policy/sampled_entropy"] or self["policy/entropy"]

    def trend(self, name: str, spell: Spell, form: str = ".3g") -> str:
        """A sentence on how a metric moved between the start of the run and the spell's last step."""
        series = self[name]
        return f"{name} went from {series.start:{form}} at the start to {series.around(spell.last):{form}}."

    def eval_changes(self, since: int | None = None) -> list[EvalChange]:
        """Each held-out set's change up to its latest evaluation, from the last before `since` or else the best."""
        changes = []
        for name in self.names("eval/", "/accuracy"):
            accuracy = self[f"eval/{name}/accuracy"]
            if len(accuracy) < 2:
                continue
            if since is None:
                then = int(accuracy.values[:-1].argmax())
            else:
                then = max(0, int((accuracy.steps[:-1] < since).sum()) - 1)
            steps = int(accuracy.steps[then]), int(accuracy.steps[-1])
            noise = math.hypot(*(self._margin(name, step) for step in steps))
            before, previous, after = accuracy.values[[then, -2, -1]].tolist()
            changes.append(EvalChange(name, steps, (before, after), noise, previous))
        return changes

    def gain(self, name: str) -> tuple[int, int, Comparison] | None:
        """The steps of a held-out set's first and latest stored evaluations, and their paired comparison.

        None if there are not two that can be compared. Each pair is read once, as the files may be large.
        """
        steps = [step for step in self.run.evaluated_steps(name) if step <= self.step]
        if len(steps) < 2:
            return None
        result = self._gains(self.run.evaluation(name, steps[0]), self.run.evaluation(name, steps[-1]))
        return (steps[0], steps[-1], result) if result else None

    def layer_numbers(self, rows: Iterable[int]) -> list[int]:
        """The model's layers for these rows of the router statistics, which cover only layers with experts."""
        manifest = self.run.read_manifest() if self.run.manifest.is_file() else {}
        if "moe_layers" in manifest:
            return [manifest["moe_layers"][row] for row in rows]
        return [manifest.get("dense_layers", 0) + row for row in rows]  # format version 1 lists none

    def responses(self, step: int) -> list[Row]:
        """The outlines of a step's stored responses, or none if those have been removed.

        A step's file may take a GiB, and a live run's detectors ask for it again after every step. So it is read once.
        """
        path = self.run.rollouts(step)
        if not path.is_file():
            return []
        return self._outlines(path, path.stat().st_mtime_ns)  # the trainer may amend it

    def router_statistics(self, step: int) -> dict[str, np.ndarray]:
        """A step's router statistics by name, each with a row for every MoE layer. Empty if there are none."""
        path = self.run.router_statistics(step)
        if not path.is_file():
            return {}
        try:
            with np.load(path) as arrays:
                return dict(arrays)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is damaged ({error}). Restore or remove it.") from None

    def _margin(self, name: str, step: int) -> float:
        """Half the width of the 95% interval of a held-out set's accuracy."""
        low, high = (self[f"eval/{name}/accuracy_{end}"].around(step, 1) for end in ("low", "high"))
        return (high - low) / 2 if high >= low else _UNKNOWN_MARGIN
