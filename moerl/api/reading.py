"""A run directory, for programs."""

import os
from pathlib import Path
from typing import Any

from moerl.analysis.evaluation import Evaluation, Summary
from moerl.config.loading import load_recipe
from moerl.config.schema import Recipe
from moerl.doctor.diagnosis import diagnose
from moerl.doctor.findings import Finding
from moerl.doctor.history import History
from moerl.errors import InputError
from moerl.runs import files
from moerl.runs.directory import RunDirectory


class Run:
    """From `read_run`. Every call reads the files afresh, so it follows a run that is still going."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory

    @property
    def path(self) -> Path:
        return self._directory.path

    def recipe(self) -> Recipe:
        return load_recipe(self._directory.config)

    def manifest(self) -> dict[str, Any]:
        return self._directory.read_manifest()

    def metrics(self) -> list[dict[str, Any]]:
        """One row for each step, in order."""
        return self._directory.read_metrics()

    def rollouts(self, step: int) -> list[dict[str, Any]]:
        if not (path := self._directory.rollouts(step)).is_file():
            raise InputError(f"{self.path} has no rollouts of step {step}.")
        return files.read_jsonl(path)

    def evaluations(self, name: str) -> dict[int, Summary]:
        """Of one held-out set, by step."""
        run = self._directory
        if name not in run.evaluated_sets():
            raise InputError(f"{self.path} has not evaluated '{name}'. It has: {run.evaluated_sets()}.")
        return {step: Evaluation.read(run.evaluation(name, step)).summarise() for step in run.evaluated_steps(name)}

    def findings(self) -> list[Finding]:
        """Those of `moerl doctor`."""
        return diagnose(History.read(self.path))

    def checkpoints(self) -> dict[int, Path]:
        """By step."""
        return {step: self._directory.checkpoint(step) for step in self._directory.checkpoint_steps()}

    def model(self) -> Path | None:
        """The folder of the final weights, once the run has finished."""
        return self._directory.model if self._directory.exported_step() == self.recipe().train.steps else None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def read_run(path: str | os.PathLike[str]) -> Run:
    directory = RunDirectory(Path(path))
    directory.require_run()
    return Run(directory)
