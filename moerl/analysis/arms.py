"""From what a user names on the command line to the evaluations that are to be compared."""

import glob
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from moerl.analysis.evaluation import Evaluation
from moerl.errors import InputError
from moerl.runs.directory import MANIFEST, RunDirectory
from moerl.runs.formats import read_versioned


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


def choose(first: str, second: str, name: str | None, step: int | None) -> tuple[list[Measured], list[Measured]]:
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
