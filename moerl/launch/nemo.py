"""Submitting the supervisor as a nemo-run task."""

import importlib.util
import shlex
import sys
from pathlib import Path
from typing import Any

from moerl.errors import InputError, RunError


def train_script(recipe: str, overrides: list[str]) -> str:
    """The task as shell text. One task runs the whole job, because nemo-run's tasks do not stop each other."""
    command = shlex.join([sys.executable, "-m", "moerl", "train", recipe, *overrides])
    return f"cd {shlex.quote(str(Path.cwd()))} && exec {command}\n"


def require_nemo_run() -> None:
    if importlib.util.find_spec("nemo_run") is None:
        raise InputError("nemo-run is not installed. Install moerl's `nemo` extra, or use `moerl train`.")


def run_locally(script: str) -> None:
    import nemo_run

    with nemo_run.Experiment("moerl", enable_goodbye_message=False) as experiment:
        experiment.add(nemo_run.Script(inline=script), nemo_run.LocalExecutor(), name="train", tail_logs=True)
        experiment.run(sequential=True, tail_logs=True)
    require_success(experiment)


def require_success(experiment: Any) -> None:
    """nemo-run itself ends with status 0 after a failed task."""
    for job in experiment.jobs:
        if job.state.name != "SUCCEEDED":
            raise RunError(f"The nemo-run task '{job.id}' ended as {job.state.name}. Its logs: {job.executor.job_dir}")
