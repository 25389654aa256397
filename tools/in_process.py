"""Runs many tiny jobs inside long-lived worker processes. Starting a rank for each would add a third to the time."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from moerl.config.loading import load_recipe
from moerl.runs.directory import RunDirectory


def workers() -> ProcessPoolExecutor:
    """A pool with one single-threaded CPU worker for each core. Call `train` and `warm_start` in its workers."""
    return ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn"), _start_worker)


def warm_start(folder: Path, settings: list[str], seed: int) -> None:
    """Make the model that all runs of a seed begin from, so that they can be compared in pairs."""
    train("quickstart", _warm_start_run(folder, seed), [*settings, f"seed={seed}", "train.steps=1", "optimizer.lr=0"])


def from_warm_start(folder: Path, seed: int) -> list[str]:
    """The overrides that begin a run from the model that `warm_start` made for this seed."""
    return [f"seed={seed}", f"model.path={_warm_start_run(folder, seed).model}", "warm_start.max_updates=0"]


def train(name: str, run: RunDirectory, overrides: list[str]) -> None:
    """Train the recipe `name` in this process. A finished run is left as it is, and an interrupted one resumed."""
    from moerl.supervisor.main import supervising
    from moerl.tasks import rl

    recipe = load_recipe(name, [f"run_dir={run.path}", *overrides])
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stderr(nowhere), supervising(recipe) as supervisor:
        if supervisor is not None:
            rl.train(supervisor.job)


def _warm_start_run(folder: Path, seed: int) -> RunDirectory:
    return RunDirectory(folder / "start" / str(seed))


def _start_worker() -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    from moerl.backend import parallel

    parallel.connect()
