"""One held-out set's graded responses, and what they come to."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from moerl.errors import InputError
from moerl.runs.directory import RunDirectory

# FOLD: Estimates with 95% intervals. The unit is a problem or a seed, never one of a problem's several
# responses.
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


Row = dict[str, Any]

_VERDICT_KEYS = ("acc", "accuracy")


def accuracy_of(correctness: float, extras: Mapping[str, float] | None) -> float:
    """How right a response is, from 0 to 1: the reward's `acc` if it gives one, or else its score cut to that range."""
    verdicts = [extras[key] for key in _VERDICT_KEYS if extras and key in extras and 0 <= extras[key] <= 1]
    return float(verdicts[0] if verdicts else min(max(correctness, 0), 1))


def row_accuracy(row: Row) -> float | None:
    """Of a stored response. None after a fault."""
    return None if row["correctness"] is None else accuracy_of(row["correctness"], row.get("extras"))


@dataclass(frozen=True)
class Summary:
    problems: int
    samples: int
    """Responses to each problem, or the fewest that any has."""
    accuracy: Estimate
    """avg@n."""
    pass_at: dict[int, Estimate]
    extracted: float | None
    """None if the reward does not say."""
    truncated: float
    faults: float
    detectable: float
    score: Estimate | None = None
    """The mean of what the reward returned, if that is something other than accuracy."""


@dataclass(frozen=True)
class Evaluation:
    rows: list[Row]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            lines = path.read_text(encoding="utf-8-sig").split("\n")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"{path}: cannot be read as UTF-8 text: {error}") from None
        evaluation = cls([_row(line, f"{path}:{n}") for n, line in enumerate(lines, start=1) if line.strip()])
        if not evaluation.grades:
            raise InputError(f"{path} has no graded responses.")
        return evaluation

    @cached_property
    def by_id(self) -> dict[str, Row]:
        """A response to each row of the data."""
        return {str(row["problem_id"]): row for row in self.rows}

    @cached_property
    def problem_of(self) -> dict[str, str]:
        """For each id, the problem that it counts towards. Rows of the data that repeat a prompt are one problem."""
        questions = {id_: _question(id_, row) for id_, row in sorted(self.by_id.items())}
        if len(set(questions.values())) == 1 and all(row.get("answer") is None for row in self.rows):
            return {id_: id_ for id_ in questions}  # they differ in what only an environment or the reward sees
        firsts: dict[str, str] = {}
        return {id_: firsts.setdefault(question, id_) for id_, question in questions.items()}

    @cached_property
    def grades(self) -> dict[str, list[float]]:
        """Accuracies, by problem."""
        return self.by_problem(map(row_accuracy, self.rows), self.problem_of)

    def by_problem(self, values: Iterable[float | None], problem_of: dict[str, str]) -> dict[str, list[float]]:
        """`values` has one for each response. None is left out, as is a problem that has no other."""
        grouped = defaultdict(list)
        for row, value in zip(self.rows, values, strict=True):
            if value is not None:
                grouped[problem_of[str(row["problem_id"])]].append(value)
        return dict(grouped)

    def mean(self, values: Iterable[float | None]) -> Estimate:
        """Over a problem's responses, and then over problems."""
        return mean_over_problems(list(map(fmean, self.by_problem(values, self.problem_of).values())))

    @property
    def score(self) -> Estimate:
        return self.mean(row["correctness"] for row in self.rows)

    @property
    def samples(self) -> int:
        """A few repeated rows must not raise it, or pass@k would describe only those."""
        responses = Counter(self.problem_of[str(row["problem_id"])] for row in self.rows)
        return min(min(responses.values()), max(map(len, self.grades.values())))

    @property
    def has_repeats(self) -> bool:
        return any(id_ != problem for id_, problem in self.problem_of.items())

    @property
    def is_rescaled(self) -> bool:
        """Whether the reward's score is something other than accuracy."""
        return any(row["correctness"] != row_accuracy(row) for row in self.rows)

    def metrics(self, name: str) -> dict[str, float]:
        """As a run logs them for the held-out set `name`."""
        summary = self.summarise()
        low, high = summary.accuracy.interval
        values = {"accuracy": summary.accuracy.value, "accuracy_low": low, "accuracy_high": high}
        values |= {"truncated": summary.truncated, "faults": summary.faults}
        if summary.extracted is not None:
            values["extracted"] = summary.extracted
        if summary.samples > 1:
            values["pass_at_n"] = summary.pass_at[summary.samples].value
        if summary.score is not None:
            values["score"] = summary.score.value
        for key in dict.fromkeys(key for row in self.rows for key in row.get("extras") or ()):
            values[f"extra/{key}"] = self.mean((row.get("extras") or {}).get(key) for row in self.rows).value
        return {f"eval/{name}/{key}": value for key, value in values.items()}

    def summarise(self) -> Summary:
        accuracy = self.mean(map(row_accuracy, self.rows))
        extracted = [row["extracted"] for row in self.rows if row.get("extracted") is not None]
        ks = sorted({2**power for power in range(self.samples.bit_length())} | {self.samples})
        return Summary(
            problems=len(self.grades),
            samples=self.samples,
            accuracy=accuracy,
            pass_at={k: self._pass_at(k) for k in ks},
            extracted=fmean(extracted) if extracted else None,
            truncated=fmean(row.get("finish") == "length" for row in self.rows),
            faults=fmean(row["correctness"] is None for row in self.rows),
            detectable=detectable_difference(accuracy),
            score=self.score if self.is_rescaled else None,
        )

    def _pass_at(self, k: int) -> Estimate:
        """Only full marks pass."""
        enough = [own for own in self.grades.values() if len(own) >= k]
        return mean_over_problems([pass_at_k(len(own), sum(grade >= 1 for grade in own), k) for own in enough])


def restated(run: RunDirectory, metrics: list[Row]) -> list[Row]:
    """A run's rows of metrics, with held-out figures that follow from its stored responses.

    Those that a run logged may have counted repeated prompts as problems, or a reward's score as its accuracy.
    """
    by_step = {row["step"]: row for row in metrics}
    for name in run.evaluated_sets():
        accuracy = f"eval/{name}/accuracy"
        steps = [step for step in run.evaluated_steps(name) if by_step.get(step, {}).get(accuracy) is not None]
        ends = (Evaluation.read(run.evaluation(name, step)) for step in {*steps[:1], *steps[-1:]})
        if any(end.has_repeats or end.is_rescaled for end in ends):  # reading them all is slow
            for step in steps:
                by_step[step] = by_step[step] | Evaluation.read(run.evaluation(name, step)).metrics(name)
    return list(by_step.values())


def _question(id_: str, row: Row) -> str:
    """In an environment, one prompt may open tasks that differ in their hidden answer."""
    if not row.get("prompt"):
        return id_
    return json.dumps([row["prompt"], row.get("answer") if "turns" in row else None], default=str)


def _row(line: str, place: str) -> Row:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise InputError(f"{place}: is not JSON ({error}). An evaluation has one object on each line.") from None
    if not isinstance(row, dict) or row.get("problem_id") is None or "correctness" not in row:
        raise InputError(f"{place}: an evaluation's row needs a problem_id and a correctness.")
    grade = row["correctness"]
    if grade is not None and not (isinstance(grade, int | float) and math.isfinite(grade)):
        raise InputError(f"{place}: correctness is {grade!r:.40}. It must be a finite number, or null after a fault.")
    extras = row.get("extras") or {}
    if not isinstance(extras, dict) or not all(isinstance(value, int | float) for value in extras.values()):
        raise InputError(f"{place}: extras is {extras!r:.40}. It must map names to numbers.")
    return row
