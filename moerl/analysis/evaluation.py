"""One held-out set's graded responses, and what they come to."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from moerl.analysis.statistics import Estimate, detectable_difference, mean_over_problems, pass_at_k
from moerl.errors import InputError

Row = dict[str, Any]


@dataclass(frozen=True)
class Summary:
    problems: int
    samples: int
    """Responses to each problem."""
    accuracy: Estimate
    """Mean correctness: avg@n."""
    pass_at: dict[int, Estimate]
    extracted: float | None
    """None if the reward does not say."""
    truncated: float
    faults: float
    detectable: float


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
    def problems(self) -> dict[str, Row]:
        """A row of each."""
        return {str(row["problem_id"]): row for row in self.rows}

    @cached_property
    def grades(self) -> dict[str, list[float]]:
        """By problem. A response with a fault is left out, as is a problem that has no other."""
        grades = defaultdict(list)
        for row in self.rows:
            if row["correctness"] is not None:
                grades[str(row["problem_id"])].append(float(row["correctness"]))
        return dict(grades)

    @cached_property
    def scores(self) -> dict[str, float]:
        return {problem: fmean(own) for problem, own in self.grades.items()}

    @property
    def samples(self) -> int:
        return max(map(len, self.grades.values()))

    def summarise(self) -> Summary:
        accuracy = mean_over_problems(list(self.scores.values()))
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
        )

    def _pass_at(self, k: int) -> Estimate:
        """Only full marks pass."""
        enough = [own for own in self.grades.values() if len(own) >= k]
        return mean_over_problems([pass_at_k(len(own), sum(grade >= 1 for grade in own), k) for own in enough])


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
    return row
