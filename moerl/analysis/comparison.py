"""Comparisons of evaluations: whether B is better than A, and whether the two were measured alike.

`moerl compare` is `choose_arms` and then `compare`. Promotion chooses a run's best checkpoint on validation data
(`best_step`), and judges it on test data against the recipe's gates (`judge_promotion`).
"""

import glob
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self

import numpy as np

from moerl.analysis.evaluation import Difference, Evaluation, Row, between_seeds, paired, restate_metrics, row_accuracy
from moerl.analysis.format_split import FormatSplit, split_gain
from moerl.config.results import PromotionConfig
from moerl.errors import InputError, RunError
from moerl.runs.directory import MANIFEST, RunDirectory
from moerl.runs.manifest import evaluation_settings, read_versioned

_SMALLEST_OF_INTEREST = 0.01
_HASHES = {
    "tokenizer": "tokenizer",
    "chat_template": "chat template",
    "reward_code": "grader's code",
    "environment_code": "environment's code",
}
_TIED_STEPS = 10
"""Promotion averages the share of tied groups over this many steps."""


@dataclass(frozen=True)
class EvalFile:
    """An evaluation as it is stored, with its path and its manifest."""

    path: Path
    evaluation: Evaluation
    manifest: dict[str, Any]
    """The manifest beside the file, which says how it was measured. Empty if there is none."""

    @classmethod
    def read(cls, path: Path) -> Self:
        manifest = path.with_name(MANIFEST)
        return cls(path, Evaluation.read(path), read_versioned(manifest) if manifest.is_file() else {})


@dataclass(frozen=True)
class Arm:
    """One side of a comparison: its mean accuracy, and its files, one for each seed."""

    accuracy: float
    files: list[str]


@dataclass(frozen=True)
class Comparison:
    """The result of comparing arm B with arm A, as `moerl compare` reports it."""

    difference: float
    """B's accuracy less A's."""
    interval: tuple[float, float]
    p_value: float
    verdict: str
    unit: Literal["problem", "seed"]
    problems: int
    needed: int | None
    """If the verdict is "cannot tell": how many problems, or seeds in each arm, would be enough."""
    a: Arm
    b: Arm
    caveats: list[str]
    split: FormatSplit | None
    """The difference as answer format and the rest. None if the files do not say which responses could be read."""


@dataclass(frozen=True)
class Gate:
    """One condition of promotion: a measured value against its limit."""

    key: str
    """The key in the recipe's `promotion` section that sets the limit."""
    subject: str
    value: float | None
    limit: float
    passed: bool


@dataclass(frozen=True)
class Promotion:
    """The verdict on a run's best checkpoint, which is promoted if it passes every gate."""

    promoted: bool
    step: int
    checkpoint: str
    """The checkpoint's path within the run directory."""
    validation_accuracy: float
    test: Comparison
    """The comparison of step 0 with `step` on the test set."""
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
            + "".join(f" {caveat}" for caveat in self.test.caveats)
        )


def choose_arms(first: str, second: str, name: str | None, step: int | None) -> tuple[list[EvalFile], list[EvalFile]]:
    """Read the two arms that a user names on the command line, each as one evaluation for every seed.

    All are of the same held-out set, and those of training runs are of the same step.
    """
    arms = [list(map(_newest_if_untrained, _expand_arm(arm))) for arm in (first, second)]
    runs = [RunDirectory(path) for arm in arms for path in arm if path.is_dir()]
    trained = [run for run in runs if run.read_manifest().get("task") != "eval"]
    if name is not None and not runs:
        raise InputError("--set chooses within a run or an evaluation's folder, but these are files.")
    if step is not None and not trained:
        raise InputError("--step chooses within a training run, but there is none here.")
    name = _common_set(runs, name) if runs else ""
    step = _common_step(trained, name, step) if trained else 0
    files = {run.path: run.evaluation(name, step if run in trained else 0) for run in runs}
    one, other = ([EvalFile.read(files.get(path, path)) for path in arm] for arm in arms)
    return one, other


def compare(a: list[EvalFile], b: list[EvalFile]) -> Comparison:
    """Compare two arms: paired by problem if each is one evaluation, and otherwise between seeds."""
    files = [*a, *b]
    first, *others = files
    for other in others:
        _require_same_problems(first, other)
    # A file without prompts cannot show which rows repeat one, so the coarsest grouping serves for all.
    problem_of = min((file.evaluation.problem_of for file in files), key=lambda groups: len(set(groups.values())))
    grades = [[_grades(file, problem_of) for file in arm] for arm in (a, b)]
    problems = [problem for problem in grades[0][0] if all(problem in seed for arm in grades for seed in arm)]
    if len(problems) < 2:
        raise InputError(f"A comparison needs at least two problems that were graded in all {len(files)} files.")
    caveats = list(dict.fromkeys(caveat for other in others for caveat in _setup_differences(first, other)))
    caveats += _arm_caveats(a, b)
    if ungraded := len(set(problem_of.values())) - len(problems):
        caveats.append(f"{ungraded:,} problems are left out, because a fault left them with no grade on one side.")

    a_scores, b_scores = (np.array([[fmean(seed[problem]) for problem in problems] for seed in arm]) for arm in grades)
    unit: Literal["problem", "seed"]
    if len(files) == 2:
        difference, unit, units = paired(a_scores[0], b_scores[0]), "problem", len(problems)
    else:
        difference = between_seeds(a_scores.mean(1), b_scores.mean(1), resolution=1 / len(problems))
        unit, units = "seed", min(len(arm) for arm in (a, b) if len(arm) > 1)
        if min(len(a), len(b)) == 1:
            single = "B" if len(b) == 1 else "A"
            caveats.append(f"{single} is one evaluation, so it is taken as exact, as a base model's is.")
    verdict, needed = _verdict(difference, unit, units)
    a_seeds, b_seeds = ([file.evaluation for file in arm] for arm in (a, b))
    return Comparison(
        difference=difference.value,
        interval=difference.interval,
        p_value=difference.p_value,
        verdict=verdict,
        unit=unit,
        problems=len(problems),
        needed=needed,
        a=Arm(float(a_scores.mean()), [str(file.path) for file in a]),
        b=Arm(float(b_scores.mean()), [str(file.path) for file in b]),
        caveats=caveats,
        split=split_gain(difference, a_seeds, b_seeds, problem_of, problems),
    )


def gain(first: Path, last: Path) -> Comparison | None:
    """Compare two evaluation files of one run. None if its problems changed in between, or too few were graded."""
    before, after = EvalFile.read(first), EvalFile.read(last)
    try:
        return compare([before], [after])
    except InputError:
        return None


def best_step(rows: list[Row], config: PromotionConfig, available: Container[int | None]) -> int | None:
    """The best available step on validation data: healthy first, then accurate, then early. The test set has no say."""
    accuracy = f"eval/{config.validation}/accuracy"
    ranked = [
        (all(gate.passed for gate in _health_gates(rows, index, config)), row[accuracy], -row["step"])
        for index, row in enumerate(rows)
        if row["step"] > 0 and row.get(accuracy) is not None and row["step"] in available
    ]
    return -max(ranked)[-1] if ranked else None


def judge_promotion(run: RunDirectory, config: PromotionConfig) -> Promotion:
    """Choose a run's best checkpoint, and judge it on the test set against the recipe's gates."""
    rows = restate_metrics(run, run.read_metrics())
    step = best_step(rows, config, run.checkpoint_steps())
    if step is None or config.test is None:
        raise RunError("No checkpoint has been evaluated, so none can be promoted. Raise train.steps.")
    index = [row["step"] for row in rows].index(step)
    before, after = run.evaluation(config.test, 0), run.evaluation(config.test, step)
    test = compare([EvalFile.read(before)], [EvalFile.read(after)])
    least, enough = test.interval[0], config.min_problems
    gates = [
        Gate("min_gain", "The gain's lower bound", least, config.min_gain, least > config.min_gain),
        Gate("min_problems", "The number of test problems", test.problems, enough, test.problems >= enough),
        *_health_gates(rows, index, config),
    ]
    checkpoint = str(run.checkpoint(step).relative_to(run.path))
    accuracy = rows[index][f"eval/{config.validation}/accuracy"]
    return Promotion(all(gate.passed for gate in gates), step, checkpoint, accuracy, test, gates)


def _expand_arm(arm: str) -> list[Path]:
    """The paths that an arm names, as one path or as paths and globs between commas."""
    paths: list[Path] = []
    parts = [arm] if Path(arm).exists() else arm.split(",")
    for part in parts:
        matches = [part] if Path(part).exists() else sorted(glob.glob(part))  # noqa: PTH207, as it may be absolute
        if not matches and Path(part).name == "step_000000.jsonl" and Path(part).parent.is_dir():
            raise InputError(
                f"There is no '{part}', as under eval.at_start=false. `moerl eval RUN/config.yaml` evaluates the "
                "model that the run began with, into a folder that you can name here. After a warm start, add "
                "model.path=RUN/checkpoints/step_000000, or the warm start counts as a gain."
            )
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
    """The path itself, or the newest evaluation of a `run_dir` that only `moerl eval` has used."""
    run = RunDirectory(path)
    if not path.is_dir() or (run.manifest.is_file() and (run.config.is_file() or run.evaluated_sets())):
        return path
    if not (evaluations := run.separate_evaluations()):
        raise InputError(f"{path} is neither a run nor the folder of a `moerl eval`. Name one, or a .jsonl file.")
    return evaluations[-1]


def _common_set(runs: list[RunDirectory], name: str | None) -> str:
    """The held-out set to compare on: `name`, or else the only one that all the runs have."""
    for run in runs:
        if not run.evaluated_sets():
            raise InputError(f"{run.path} has no graded evaluation. It needs data.eval, under `moerl train` or `eval`.")
    common = sorted(set.intersection(*(set(run.evaluated_sets()) for run in runs)))
    if name in common or (name is None and len(common) == 1):
        return name or common[0]
    held = "; ".join(f"{run.path} has {', '.join(run.evaluated_sets())}" for run in runs)
    raise InputError(f"Choose a held-out set that all of them have, with --set, or name the files: {held}.")


def _common_step(runs: list[RunDirectory], name: str, step: int | None) -> int:
    """The step to compare at: `step`, or else the last that all the runs evaluated."""
    evaluated = [set(run.evaluated_steps(name)) for run in runs]
    common = sorted(set.intersection(*evaluated))
    if step in common:
        return step
    if step is None and common and (common[-1] > 0 or not any(map(max, evaluated))):
        return common[-1]
    if step is not None:
        raise InputError(f"Not every run evaluated {name} at step {step}. For --step, they share: {common or 'none'}.")
    advice = "no step. Evaluate their models with `moerl eval`"
    if common:
        advice = "only step 0, before training. Give --step 0"
    raise InputError(f"These runs' evaluations of {name} share {advice}, or name two files.")


def _require_same_problems(first: EvalFile, other: EvalFile) -> None:
    ours, theirs = first.evaluation.by_id, other.evaluation.by_id
    refusal = f"{first.path} and {other.path} are of different problems"
    if unshared := sorted(ours.keys() ^ theirs.keys()):
        raise InputError(
            f"{refusal}: {len(unshared):,} are in only one, such as {unshared[0]}. Evaluate both on the same set."
        )
    for id_, row in ours.items():
        answers = row.get("answer"), theirs[id_].get("answer")
        if None not in answers and str(answers[0]) != str(answers[1]):
            raise InputError(f"{refusal}: the answer to {id_} is {answers[0]!r:.40} and {answers[1]!r:.40}.")
    digests = {_held_out_entry(file).get("digest") for file in (first, other)}
    if None not in digests and len(digests) > 1:
        raise InputError(f"{refusal}: their ids agree, but the manifests show that the data's contents do not.")


def _grades(file: EvalFile, problem_of: dict[str, str]) -> dict[str, list[float]]:
    return file.evaluation.by_problem(map(row_accuracy, file.evaluation.rows), problem_of)


def _setup_differences(first: EvalFile, other: EvalFile) -> Iterator[str]:
    """A caveat for each way in which two evaluations were not measured alike."""
    if first.manifest and other.manifest:
        for key, what in _HASHES.items():
            if len({file.manifest.get("hashes", {}).get(key) for file in (first, other)}) > 1:
                yield f"The {what} differs."
        ours, theirs = (evaluation_settings(file.manifest, file.path.parent.name) for file in (first, other))
        # Only an evaluation's own length counts, under whichever key it was set.
        has_own_length = ours["eval.max_new_tokens"] != ours.get("rollout.max_new_tokens")
        has_own_length |= theirs["eval.max_new_tokens"] != theirs.get("rollout.max_new_tokens")
        ours.pop("rollout.max_new_tokens" if has_own_length else "eval.max_new_tokens", None)
        for key in ours:
            if key in theirs and ours[key] != theirs[key]:
                yield f"{key} differs: {ours[key]!r} against {theirs[key]!r}."
    else:
        yield "Without a manifest.json beside each file, the grader and the decoding cannot be checked."
        if first.evaluation.samples != other.evaluation.samples:
            yield f"Responses to each problem differ: {first.evaluation.samples} against {other.evaluation.samples}."
    for id_, row in first.evaluation.by_id.items():
        one, two = row.get("prompt"), other.evaluation.by_id[id_].get("prompt")
        is_unknown = id_ in first.evaluation.without_prompt or id_ in other.evaluation.without_prompt
        if isinstance(one, str) and isinstance(two, str) and one != two and not is_unknown:
            alike = next((n for n, (x, y) in enumerate(zip(one, two, strict=False)) if x != y), min(len(one), len(two)))
            start = max(0, alike - 20)
            yield f"The rendered prompts differ. In {id_}: {one[start:][:60]!r} against {two[start:][:60]!r}."
            return


def _held_out_entry(file: EvalFile) -> dict[str, Any]:
    """What the manifest records about the file's held-out set."""
    return file.manifest.get("held_out", {}).get(file.path.parent.name, {})


def _arm_caveats(a: list[EvalFile], b: list[EvalFile]) -> Iterator[str]:
    """Caveats about the arms as a whole, such as a file that is in both."""
    if shared := [file.path for file in b if any(file.path.samefile(other.path) for other in a)]:
        yield f"{shared[0]} is on both sides. A branch shares its parent's evaluations up to the step where it began."
    exceeds_one = {any((row["correctness"] or 0) > 1 for row in file.evaluation.rows) for file in (*a, *b)}
    if len(exceeds_one) > 1:
        yield "Only some of the files have scores above 1. Are they on the same scale?"
    elif any(file.evaluation.is_rescaled for file in (*a, *b)):
        one, two = (fmean(file.evaluation.score.value for file in arm) for arm in (a, b))
        yield f"This compares accuracy, from 0 to 1. The reward's mean scores are {one:.3g} and {two:.3g}."
    is_one_run = a[0].path.resolve().parent == b[0].path.resolve().parent
    if is_one_run:  # so one manifest stands for both
        changes = [("resumed", change) for change in a[0].manifest.get("changes", ())]
        if (parent := a[0].manifest.get("parent")) and parent["changes"]:
            changes.insert(0, ("branched", {"after_step": parent["step"], "keys": parent["changes"], "contents": []}))
        for event, change in changes:
            if len({file.path.name > f"step_{change['after_step']:06d}.jsonl" for file in (a[0], b[0])}) > 1:
                changed = ", ".join([*change["keys"], *change["contents"]])
                yield f"Between them the run was {event} with changes to: {changed}."
    are_trained = all(file.manifest.get("task") == "train" for file in (*a, *b))
    if len(a) == len(b) == 1 and are_trained and not is_one_run:
        yield "This compares two models. Another seed may reverse it, so to judge a setting give several of each."


def _verdict(difference: Difference, unit: str, units: int) -> tuple[str, int | None]:
    """The verdict as a sentence, and the value of `Comparison.needed`."""
    low, high = difference.interval
    if low > 0 or high < 0:
        return f"B is {'better' if low > 0 else 'worse'} than A.", None
    if max(-low, high) < _SMALLEST_OF_INTEREST:
        return f"Cannot tell them apart: they are within {_SMALLEST_OF_INTEREST} of each other.", None
    effect = max(abs(difference.value), _SMALLEST_OF_INTEREST)
    needed, what = difference.units_needed(units, effect), "problems" if unit == "problem" else "seeds in each arm"
    return f"Cannot tell. To detect a difference of {effect:.3f} would take about {needed:,} {what}.", needed


def _health_gates(rows: list[Row], index: int, config: PromotionConfig) -> list[Gate]:
    """The gates that need no test set, at the step of `rows[index]`."""
    row, prefix = rows[index], f"eval/{config.validation}"
    tied = [past["reward/tied_groups"] for past in rows[max(0, index + 1 - _TIED_STEPS) : index + 1] if past["step"]]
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
