"""The training of one of the stability study's runs."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import in_process

from moerl.runs.directory import RunDirectory
from stability.design import ARMS, COMMON

Rows = list[dict[str, Any]]
"""A run's metrics, with a row for each step."""


@dataclass(frozen=True)
class Run:
    """One run of the study: an arm on one seed, under a regime whose overrides are `settings`."""

    folder: Path
    regime: str
    settings: list[str]
    arm: str
    seed: int


def train(run: Run) -> Rows:
    """Train the run, unless it has finished, and return its metrics."""
    name = "-".join(re.findall(r"\w+", run.arm.lower()))
    directory = RunDirectory(run.folder / run.regime / f"{name}-{run.seed}")
    settings = [*COMMON, *in_process.from_warm_start(run.folder, run.seed), *run.settings, *ARMS[run.arm]]
    in_process.train("quickstart", directory, settings)
    shutil.rmtree(directory.path / "rollouts", ignore_errors=True)  # a gigabyte over the whole study
    return directory.read_metrics()
