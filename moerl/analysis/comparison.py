"""Is B better than A, and were they measured alike?"""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

import numpy as np

from moerl.analysis.arms import Measured
from moerl.analysis.evaluation import row_accuracy
from moerl.analysis.statistics import Difference, between_seeds, paired
from moerl.errors import InputError

_SMALLEST_OF_INTEREST = 0.01
_HASHES = {"tokenizer": "tokenizer", "chat_template": "chat template", "reward_code": "grader's code"}


@dataclass(frozen=True)
class Arm:
    accuracy: float
    files: list[str]


@dataclass(frozen=True)
class Comparison:
    difference: float
    """B less A."""
    interval: tuple[float, float]
    p_value: float
    verdict: str
    unit: Literal["problem", "seed"]
    problems: int
    needed: int | None
    """If it cannot tell: the problems, or seeds in each arm, that could."""
    a: Arm
    b: Arm
    caveats: list[str]


def compare(a: list[Measured], b: list[Measured]) -> Comparison:
    first, *others = every = [*a, *b]
    for other in others:
        _require_same_problems(first, other)
    # A file without prompts cannot show which rows repeat one, so the coarsest grouping serves for all.
    problem_of = min((side.evaluation.problem_of for side in every), key=lambda groups: len(set(groups.values())))
    grades = [[_grades(side, problem_of) for side in arm] for arm in (a, b)]
    problems = [problem for problem in grades[0][0] if all(problem in seed for arm in grades for seed in arm)]
    if len(problems) < 2:
        raise InputError(f"A comparison needs at least two problems that were graded in all {len(every)} files.")
    caveats = list(dict.fromkeys(caveat for other in others for caveat in _differences(first, other)))
    caveats += _doubts(a, b)
    if ungraded := len(set(problem_of.values())) - len(problems):
        caveats.append(f"{ungraded:,} problems are left out, because a fault left them with no grade on one side.")

    ours, theirs = (np.array([[fmean(seed[problem]) for problem in problems] for seed in arm]) for arm in grades)
    unit: Literal["problem", "seed"]
    if len(every) == 2:
        difference, unit, units = paired(ours[0], theirs[0]), "problem", len(problems)
    else:
        difference = between_seeds(ours.mean(1), theirs.mean(1), resolution=1 / len(problems))
        unit, units = "seed", min(len(arm) for arm in (a, b) if len(arm) > 1)
        if min(len(a), len(b)) == 1:
            caveats.append(f"{'AB'[len(b) == 1]} is one evaluation, so it is taken as exact, as a base model's is.")
    verdict, needed = _verdict(difference, unit, units)
    return Comparison(
        difference=difference.value,
        interval=difference.interval,
        p_value=difference.p_value,
        verdict=verdict,
        unit=unit,
        problems=len(problems),
        needed=needed,
        a=Arm(float(ours.mean()), [str(own.path) for own in a]),
        b=Arm(float(theirs.mean()), [str(own.path) for own in b]),
        caveats=caveats,
    )


def gain(first: Measured, last: Measured) -> Comparison | None:
    """Within one run. None if its problems were changed in between, or too few were graded."""
    try:
        return compare([first], [last])
    except InputError:
        return None


def _grades(measured: Measured, problem_of: dict[str, str]) -> dict[str, list[float]]:
    return measured.evaluation.by_problem(map(row_accuracy, measured.evaluation.rows), problem_of)


def _doubts(a: list[Measured], b: list[Measured]) -> Iterator[str]:
    if shared := [own.path for own in b if any(own.path.samefile(other.path) for other in a)]:
        yield f"{shared[0]} is on both sides. A branch shares its parent's evaluations up to the step where it began."
    exceeds_one = {any((row["correctness"] or 0) > 1 for row in side.evaluation.rows) for side in (*a, *b)}
    if len(exceeds_one) > 1:
        yield "Only some of the files have scores above 1. Are they on the same scale?"
    elif any(side.evaluation.is_rescaled for side in (*a, *b)):
        one, two = (fmean(side.evaluation.score.value for side in arm) for arm in (a, b))
        yield f"This compares accuracy, from 0 to 1. The reward's mean scores are {one:.3g} and {two:.3g}."
    if a[0].path.resolve().parent == b[0].path.resolve().parent:  # so one manifest stands for both
        for change in a[0].manifest.get("changes", ()):
            if len({own.path.name > f"step_{change['after_step']:06d}.jsonl" for own in (a[0], b[0])}) > 1:
                changed = ", ".join([*change["keys"], *change["contents"]])
                yield f"Between them the run was resumed with changes to: {changed}."
    are_trained = all(own.manifest.get("task") == "train" for own in (*a, *b))
    if len(a) == len(b) == 1 and are_trained and a[0].path.resolve().parent != b[0].path.resolve().parent:
        yield "This compares two models. Another seed may reverse it, so to judge a setting give several of each."


def _verdict(difference: Difference, unit: str, units: int) -> tuple[str, int | None]:
    low, high = difference.interval
    if low > 0 or high < 0:
        return f"B is {'better' if low > 0 else 'worse'} than A.", None
    if max(-low, high) < _SMALLEST_OF_INTEREST:
        return f"Cannot tell them apart: they are within {_SMALLEST_OF_INTEREST} of each other.", None
    effect = max(abs(difference.value), _SMALLEST_OF_INTEREST)
    needed, what = difference.units_needed(units, effect), "problems" if unit == "problem" else "seeds in each arm"
    return f"Cannot tell. To detect a difference of {effect:.3f} would take about {needed:,} {what}.", needed


def _require_same_problems(first: Measured, other: Measured) -> None:
    ours, theirs = first.evaluation.by_id, other.evaluation.by_id
    refusal = f"{first.path} and {other.path} are of different problems"
    if unshared := sorted(ours.keys() ^ theirs.keys()):
        raise InputError(
            f"{refusal}: {len(unshared):,} are in only one, such as {unshared[0]}. Evaluate both on the same set."
        )
    for id_, row in ours.items():
        if None not in (answers := (row.get("answer"), theirs[id_].get("answer"))) and len(set(map(str, answers))) > 1:
            raise InputError(f"{refusal}: the answer to {id_} is {answers[0]!r:.40} and {answers[1]!r:.40}.")
    if None not in (digests := {_of_set(own).get("digest") for own in (first, other)}) and len(digests) > 1:
        raise InputError(f"{refusal}: their ids agree, but the manifests show that the data's contents do not.")


def _of_set(measured: Measured) -> dict[str, Any]:
    return measured.manifest.get("held_out", {}).get(measured.path.parent.name, {})


def _differences(first: Measured, other: Measured) -> Iterator[str]:
    if first.manifest and other.manifest:
        for key, what in _HASHES.items():
            if len({own.manifest.get("hashes", {}).get(key) for own in (first, other)}) > 1:
                yield f"The {what} differs."
        ours, theirs = (own.manifest.get("evaluation", {}) | _of_set(own) for own in (first, other))
        for key in (key for key in ours if key in theirs and ours[key] != theirs[key]):
            yield f"{key} differs: {ours[key]!r} against {theirs[key]!r}."
    else:
        yield "Without a manifest.json beside each file, the grader and the decoding cannot be checked."
        if first.evaluation.samples != other.evaluation.samples:
            yield f"Responses to each problem differ: {first.evaluation.samples} against {other.evaluation.samples}."
    for id_, row in first.evaluation.by_id.items():
        one, two = row.get("prompt"), other.evaluation.by_id[id_].get("prompt")
        if isinstance(one, str) and isinstance(two, str) and one != two:
            alike = next((n for n, (x, y) in enumerate(zip(one, two, strict=False)) if x != y), min(len(one), len(two)))
            start = max(0, alike - 20)
            yield f"The rendered prompts differ. In {id_}: {one[start:][:60]!r} against {two[start:][:60]!r}."
            return
