"""Running the study's jobs in long-lived workers: starting a rank for each would add a third to the time."""

import contextlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moerl.config.loading import load_recipe
from moerl.runs.directory import RunDirectory
from stability.design import ARMS, COMMON

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Run:
    folder: Path
    regime: str
    settings: list[str]
    arm: str
    seed: int


def start_worker() -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    from moerl.backend import parallel

    parallel.connect()


def warm_start(folder: Path, seed: int) -> None:
    """All arms of a seed begin from this model, so they can be compared in pairs."""
    _train(_start(folder, seed), [f"seed={seed}", "train.steps=1", "optimizer.lr=0"])


def train(run: Run) -> Rows:
    start = [f"seed={run.seed}", f"model.path={_start(run.folder, run.seed).model}", "warm_start.max_updates=0"]
    name = "-".join(re.findall(r"\w+", run.arm.lower()))
    directory = RunDirectory(run.folder / run.regime / f"{name}-{run.seed}")
    _train(directory, [*start, *run.settings, *ARMS[run.arm]])
    return directory.read_metrics()


def _start(folder: Path, seed: int) -> RunDirectory:
    return RunDirectory(folder / "start" / str(seed))


def _train(run: RunDirectory, overrides: list[str]) -> None:
    """A finished run is left as it is, and an interrupted one resumed."""
    from moerl.launch.supervisor import supervising
    from moerl.training import loop

    recipe = load_recipe("quickstart", [f"run_dir={run.path}", *COMMON, *overrides])
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stderr(nowhere), supervising(recipe) as supervisor:
        if supervisor is not None:
            loop.train(supervisor.job)
    shutil.rmtree(run.path / "rollouts", ignore_errors=True)  # a gigabyte over the whole study
