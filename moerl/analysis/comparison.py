"""Is B better than A, and were they measured alike?"""

import glob
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self

import numpy as np

from moerl.analysis.evaluation import Difference, Evaluation, between_seeds, paired, restated, row_accuracy
from moerl.config.schema import PromotionConfig
from moerl.errors import InputError, RunError
from moerl.runs.directory import MANIFEST, RunDirectory
from moerl.runs.manifest import read_versioned


# FOLD: From what a user names on the command line to the evaluations that are to be compared.
@dataclass(frozen=True)
class Measured:
    path: Path
    evaluation: Evaluation
    manifest: dict[str, Any]
    """Empty for a file that has none beside it."""

    @classmethod
    def read(cls, path: Path) -> Self:
        manifest = path.with_name(MANIFEST)
        return cls(path, Evaluation.read(path), read_versioned(manifest) if manifest.is_file() else {})


def choose_arms(first: str, second: str, name: str | None, step: int | None) -> tuple[list[Measured], list[Measured]]:
    """Each arm's evaluations, one for each seed: of the same held-out set, and for training runs of the same step."""
    arms = [list(map(_newest_if_untrained, _expand(arm))) for arm in (first, second)]
    runs = [RunDirectory(path) for arm in arms for path in arm if path.is_dir()]
    trained = [run for run in runs if run.read_manifest().get("task") != "eval"]
    if name is not None and not runs:
        raise InputError("--set chooses within a run or an evaluation's folder, but these are files.")
    if step is not None and not trained:
        raise InputError("--step chooses within a training run, but there is none here.")
    name = _common_set(runs, name) if runs else ""
    step = _common_step(trained, name, step) if trained else 0
    files = {run.path: run.evaluation(name, step if run in trained else 0) for run in runs}
    one, other = ([Measured.read(files.get(path, path)) for path in arm] for arm in arms)
    return one, other


def _expand(arm: str) -> list[Path]:
    paths: list[Path] = []
    for part in [arm] if Path(arm).exists() else arm.split(","):
        matches = [part] if Path(part).exists() else sorted(glob.glob(part))  # noqa: PTH207, as it may be absolute
        if not part or not matches:
            raise InputError(f"There is no '{part}'. Name an evaluation's file or folder, or a run.")
        paths += map(Path, matches)
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError(f"'{arm}' names the same seed twice.")
    steps = [path.resolve().parent for path in paths if path.match("step_*.jsonl")]
    if len(set(steps)) < len(steps):
        raise InputError(f"'{arm}' names several steps of one run, which are not seeds. Name the run, and use --step.")
    return paths


def _newest_if_untrained(path: Path) -> Path:
    """A `run_dir` that only `moerl eval` has used stands for its newest evaluation."""
    run = RunDirectory(path)
    if not path.is_dir() or (run.manifest.is_file() and (run.config.is_file() or run.evaluated_sets())):
        return path
    if not (evaluations := run.separate_evaluations()):
        raise InputError(f"{path} is neither a run nor the folder of a `moerl eval`. Name one, or a .jsonl file.")
    return evaluations[-1]


def _common_set(runs: list[RunDirectory], name: str | None) -> str:
    for run in runs:
        if not run.evaluated_sets():
            raise InputError(f"{run.path} has no graded evaluation. It needs data.eval, under `moerl train` or `eval`.")
    common = sorted(set.intersection(*(set(run.evaluated_sets()) for run in runs)))
    if name in common or (name is None and len(common) == 1):
        return name or common[0]
    held = "; ".join(f"{run.path} has {', '.join(run.evaluated_sets())}" for run in runs)
    raise InputError(f"Choose a held-out set that all of them have, with --set, or name the files: {held}.")


def _common_step(runs: list[RunDirectory], name: str, step: int | None) -> int:
    evaluated = [set(run.evaluated_steps(name)) for run in runs]
    common = sorted(set.intersection(*evaluated))
    if step in common:
        return step
    if step is None and common and (common[-1] > 0 or not any(map(max, evaluated))):
        return common[-1]
    if step is not None:
        raise InputError(f"Not every run evaluated {name} at step {step}. For --step, they share: {common or 'none'}.")
    shared = (
        "only step 0, before training. Give --step 0" if common else "no step. Evaluate their models with `moerl eval`"
    )
    raise InputError(f"These runs' evaluations of {name} share {shared}, or name two files.")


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


# FOLD: Choosing a run's best checkpoint on validation data, and judging it on test data against the recipe's
# gates.
Row = dict[str, Any]

_TIED_STEPS = 10


@dataclass(frozen=True)
class Gate:
    key: str
    """In `promotion`."""
    subject: str
    value: float | None
    limit: float
    passed: bool


@dataclass(frozen=True)
class Promotion:
    promoted: bool
    step: int
    checkpoint: str
    """Within the run directory."""
    validation_accuracy: float
    test: Comparison
    """Step 0 against `step`."""
    gates: list[Gate]

    def __str__(self) -> str:
        low, high = self.test.interval
        failed = [
            f" {gate.subject} is {'unknown' if gate.value is None else format(gate.value, '.3g')}, against "
            f"promotion.{gate.key}={gate.limit}."
            for gate in self.gates
            if not gate.passed
        ]
        return (
            f"The best checkpoint on validation data is {self.checkpoint}. On test data it goes from "
            f"{self.test.a.accuracy:.3f} to {self.test.b.accuracy:.3f}: {self.test.difference:+.3f} ({low:+.3f} to "
            f"{high:+.3f}). It is {'promoted' if self.promoted else 'not promoted'}.{''.join(failed)}"
        )


def best_step(rows: list[Row], config: PromotionConfig, available: Container[int | None]) -> int | None:
    """Healthy steps come first, then accurate ones, then early ones. The test set has no say."""
    accuracy = f"eval/{config.validation}/accuracy"
    ranked = [
        (all(gate.passed for gate in _health(rows, index, config)), row[accuracy], -row["step"])
        for index, row in enumerate(rows)
        if row["step"] > 0 and row.get(accuracy) is not None and row["step"] in available
    ]
    return -max(ranked)[-1] if ranked else None


def judge_promotion(run: RunDirectory, config: PromotionConfig) -> Promotion:
    rows = restated(run, run.read_metrics())
    step = best_step(rows, config, run.checkpoint_steps())
    if step is None or config.test is None:
        raise RunError("No checkpoint has been evaluated, so none can be promoted. Raise train.steps.")
    index = [row["step"] for row in rows].index(step)
    test = compare(*([Measured.read(run.evaluation(config.test, own))] for own in (0, step)))
    least, enough = test.interval[0], config.min_problems
    gates = [
        Gate("min_gain", "The gain's lower bound", least, config.min_gain, least > config.min_gain),
        Gate("min_problems", "The number of test problems", test.problems, enough, test.problems >= enough),
        *_health(rows, index, config),
    ]
    checkpoint = str(run.checkpoint(step).relative_to(run.path))
    accuracy = rows[index][f"eval/{config.validation}/accuracy"]
    return Promotion(all(gate.passed for gate in gates), step, checkpoint, accuracy, test, gates)


def _health(rows: list[Row], index: int, config: PromotionConfig) -> list[Gate]:
    row, prefix = rows[index], f"eval/{config.validation}"
    tied = [own["reward/tied_groups"] for own in rows[max(0, index + 1 - _TIED_STEPS) : index + 1] if own["step"]]
    malformed = max(1 - row.get(f"{prefix}/extracted", 1), row[f"{prefix}/truncated"])
    measured = (
        ("max_tied_groups", "The share of tied groups", fmean(tied)),
        ("max_drift_kl", "The KL from the initial policy", row["policy/drift_kl"]),
        ("max_format_errors", "The share of format errors", malformed),
    )
    return [
        Gate(key, subject, value, getattr(config, key), value is not None and value <= getattr(config, key))
        for key, subject, value in measured
    ]
