"""One held-out set's graded responses, and the statistics that are estimated from them.

Every interval is a 95% one. Its unit is a problem or a seed, never one of a problem's several responses.
"""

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

from moerl.analysis.responses import parse_response
from moerl.errors import InputError
from moerl.runs.directory import RunDirectory

Row = dict[str, Any]

_VERDICT_KEYS = ("acc", "accuracy")
_KEPT_CHARACTERS = 1000
_UPPER_TAIL = 0.975
_Z = float(special.ndtri(_UPPER_TAIL))
_DETECTABLE_ERRORS = _Z + float(special.ndtri(0.8))
"""How many standard errors a true difference must span to be detected four times in five."""


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval."""

    value: float
    interval: tuple[float, float]

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.interval[0]:.3f} to {self.interval[1]:.3f})"


@dataclass(frozen=True)
class Difference:
    """An estimated difference between two means, tested with Student's t."""

    value: float
    standard_error: float
    degrees_of_freedom: float

    @property
    def interval(self) -> tuple[float, float]:
        margin = _t_quantile(self.degrees_of_freedom) * self.standard_error
        return self.value - margin, self.value + margin

    @property
    def p_value(self) -> float:
        return 2 * float(special.stdtr(self.degrees_of_freedom, -abs(self.value) / self.standard_error))

    @property
    def detectable(self) -> float:
        """The smallest true difference that this standard error would detect four times in five."""
        return _DETECTABLE_ERRORS * self.standard_error

    def units_needed(self, units: int, effect: float) -> int:
        """How many problems or seeds it takes to detect `effect`, given that `units` gave this standard error."""
        return max(units + 1, math.ceil(units * (self.detectable / effect) ** 2))


@dataclass(frozen=True)
class Summary:
    """The figures of one evaluation on one held-out set."""

    problems: int
    samples: int
    """The number of responses to each problem, or the fewest that any has."""
    accuracy: Estimate
    """The mean accuracy over a problem's responses and then over problems: avg@n."""
    pass_at: dict[int, Estimate]
    extracted: float | None
    """The share of responses in which an answer was found. None if the reward does not say."""
    truncated: float
    faults: float
    detectable: float
    """The smallest difference from an unrelated model's accuracy that this set would detect."""
    score: Estimate | None = None
    """The mean of what the reward returned, if that is something other than accuracy."""


@dataclass(frozen=True)
class Evaluation:
    """One model's graded responses to one held-out set, a row for each."""

    rows: list[Row]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file, which may take gigabytes. Of what a model wrote, only each response's end is kept."""
        try:
            with path.open(encoding="utf-8-sig") as lines:
                evaluation = cls([_parse_row(line, f"{path}:{n}") for n, line in enumerate(lines, 1) if line.strip()])
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"{path}: cannot be read as UTF-8 text: {error}") from None
        if not evaluation.grades:
            raise InputError(f"{path} has no graded responses.")
        return evaluation

    @cached_property
    def by_id(self) -> dict[str, Row]:
        """One response to each row of the data, by its problem id."""
        return {str(row["problem_id"]): row for row in self.rows}

    @cached_property
    def without_prompt(self) -> set[str]:
        """The ids whose stored prompt may not be the problem's, as it is that of the last of several segments."""
        return {str(row["problem_id"]) for row in self.rows if row.get("other_segments")}

    @cached_property
    def problem_of(self) -> dict[str, str]:
        """For each id, the problem that it counts towards. Rows of the data that repeat a prompt are one problem."""
        unknown = self.without_prompt
        questions = {id_: id_ if id_ in unknown else _question(id_, row) for id_, row in sorted(self.by_id.items())}
        if len(set(questions.values())) == 1 and all(row.get("answer") is None for row in self.rows):
            return {id_: id_ for id_ in questions}  # they differ in what only an environment or the reward sees
        firsts: dict[str, str] = {}
        return {id_: firsts.setdefault(question, id_) for id_, question in questions.items()}

    @cached_property
    def grades(self) -> dict[str, list[float]]:
        """The accuracies of each problem's graded responses."""
        return self.by_problem(map(row_accuracy, self.rows), self.problem_of)

    def by_problem(self, values: Iterable[float | None], problem_of: dict[str, str]) -> dict[str, list[float]]:
        """Group `values`, one for each response, by problem. None is left out, as is a problem with no other value."""
        grouped = defaultdict(list)
        for row, value in zip(self.rows, values, strict=True):
            if value is not None:
                grouped[problem_of[str(row["problem_id"])]].append(value)
        return dict(grouped)

    def mean(self, values: Iterable[float | None]) -> Estimate:
        """Average `values` over each problem's responses, and then over problems."""
        return mean_over_problems(list(map(fmean, self.by_problem(values, self.problem_of).values())))

    @property
    def score(self) -> Estimate:
        """The mean of the reward's own score, which need not lie between 0 and 1."""
        return self.mean(row["correctness"] for row in self.rows)

    @property
    def samples(self) -> int:
        """The k of avg@k: the fewest responses that any problem has, and no more than were graded for some problem."""
        responses = Counter(self.problem_of[str(row["problem_id"])] for row in self.rows)
        return min(min(responses.values()), max(map(len, self.grades.values())))

    @property
    def has_repeats(self) -> bool:
        """Whether several rows of the data count as one problem."""
        return any(id_ != problem for id_, problem in self.problem_of.items())

    @property
    def is_rescaled(self) -> bool:
        """Whether the reward's score is something other than accuracy."""
        return any(row["correctness"] != row_accuracy(row) for row in self.rows)

    def metrics(self, name: str) -> dict[str, float]:
        """The metrics that a run logs for this evaluation of the held-out set `name`."""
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
        """pass@k over the problems with at least k grades. Only full marks pass."""
        enough = [grades for grades in self.grades.values() if len(grades) >= k]
        return mean_over_problems([pass_at_k(len(grades), sum(grade >= 1 for grade in grades), k) for grades in enough])


def accuracy_of(correctness: float, extras: Mapping[str, float] | None) -> float:
    """How right a response is, from 0 to 1: the reward's `acc` if it gives one, or else its score cut to that range."""
    verdicts = [extras[key] for key in _VERDICT_KEYS if extras and key in extras and 0 <= extras[key] <= 1]
    return float(verdicts[0] if verdicts else min(max(correctness, 0), 1))


def row_accuracy(row: Row) -> float | None:
    """The accuracy of a stored response, or None if a fault left it with no grade."""
    return None if row["correctness"] is None else accuracy_of(row["correctness"], row.get("extras"))


def restate_metrics(run: RunDirectory, metrics: list[Row]) -> list[Row]:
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


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k responses, drawn from `samples` without replacement, hold a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def mean_over_problems(scores: ArrayLike) -> Estimate:
    """The mean score with Wilson's interval, which holds near 0 and 1. Scores outside those bounds get Student's."""
    values = np.asarray(scores, dtype=np.float64)
    count, mean, variance = len(values), float(values.mean()), float(values.var())
    if values.min() < 0 or values.max() > 1:
        margin = _t_quantile(count - 1) * math.sqrt(variance / (count - 1)) if count > 1 else math.inf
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
    """The mean of `second` less `first`, paired by problem. There must be at least two problems."""
    differences = np.asarray(second, dtype=np.float64) - np.asarray(first, dtype=np.float64)
    count, mean = len(differences), float(differences.mean())
    # As Agresti and Min do, add half a typical disagreement each way. A few would otherwise look conclusive.
    imagined = np.square(differences[differences != 0]).mean() if differences.any() else 1.0
    squares = float(np.square(differences - mean).sum() + imagined)
    return Difference(mean, math.sqrt(squares) / count, count - 1)


def between_seeds(first: ArrayLike, second: ArrayLike, resolution: float) -> Difference:
    """The mean of `second` less that of `first`, by Welch's test. One arm may be a single score, taken as exact.

    Seeds that score alike are still uncertain by the `resolution` of a score.
    """
    arms = [np.asarray(arm, dtype=np.float64) for arm in (first, second)]
    varying = [(max(arm.var(ddof=1), resolution**2 / 4) / len(arm), len(arm) - 1) for arm in arms if len(arm) > 1]
    variance = sum(arm_variance for arm_variance, _ in varying)
    degrees = variance**2 / sum(arm_variance**2 / arm_degrees for arm_variance, arm_degrees in varying)
    return Difference(float(arms[1].mean() - arms[0].mean()), math.sqrt(variance), float(degrees))


def detectable_difference(estimate: Estimate) -> float:
    """The smallest detectable difference from a model with unrelated errors. Pairing with a similar one does better."""
    return _DETECTABLE_ERRORS * math.sqrt(2) * (estimate.interval[1] - estimate.interval[0]) / (2 * _Z)


def _t_quantile(degrees: float) -> float:
    return float(special.stdtrit(degrees, _UPPER_TAIL))


def _question(id_: str, row: Row) -> str:
    """What makes two rows one problem: the prompt, and in an environment also the hidden answer."""
    if not row.get("prompt"):
        return id_
    return json.dumps([row["prompt"], row.get("answer") if "turns" in row else None], default=str)


def _parse_row(line: str, place: str) -> Row:
    try:
        row = parse_response(line)
    except ValueError as error:
        raise InputError(
            f"{place}: is not a JSON object ({error}). An evaluation has one object on each line."
        ) from None
    if row.get("problem_id") is None or "correctness" not in row:
        raise InputError(f"{place}: an evaluation's row needs a problem_id and a correctness.")
    grade = row["correctness"]
    if grade is not None and not (isinstance(grade, int | float) and math.isfinite(grade)):
        raise InputError(f"{place}: correctness is {grade!r:.40}. It must be a finite number, or null after a fault.")
    extras = row.get("extras") or {}
    if not isinstance(extras, dict) or not all(isinstance(value, int | float) for value in extras.values()):
        raise InputError(f"{place}: extras is {extras!r:.40}. It must map names to numbers.")
    row.pop("messages", None)
    if isinstance(row.get("response"), str):
        row["response"] = row["response"][-_KEPT_CHARACTERS:]
    return row
