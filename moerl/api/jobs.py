"""The commands that start a job, as functions. Each waits for it, and its work happens in other processes."""

import os
from pathlib import Path

from moerl.analysis.evaluation import Summary
from moerl.api.reading import Run, read_run
from moerl.config.job import Task
from moerl.config.schema import Recipe


def train(recipe: Recipe) -> Run:
    """`moerl train`: run or resume the RL job."""
    return _run(recipe, "train")


def sft(recipe: Recipe) -> Run:
    """`moerl sft`: run or resume supervised training."""
    return _run(recipe, "sft")


def evaluate(recipe: Recipe, output: str | os.PathLike[str] | None = None) -> dict[str, Summary]:
    """`moerl eval`: each held-out set's figures. The responses go to the new folder `output`, or under `run_dir`."""
    _require_recipe(recipe)
    from moerl.launch import evaluate as job

    return job.evaluate(recipe, None if output is None else Path(output))[1]


def _run(recipe: Recipe, task: Task) -> Run:
    _require_recipe(recipe)
    from moerl.launch import supervisor

    supervisor.train(recipe, task)
    return read_run(recipe.run_dir)


def _require_recipe(recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"Expected a Recipe, not {type(recipe).__name__}. Make one with moerl.load_recipe.")
