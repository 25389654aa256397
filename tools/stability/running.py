"""One of the study's jobs."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import in_process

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


def train(run: Run) -> Rows:
    name = "-".join(re.findall(r"\w+", run.arm.lower()))
    directory = RunDirectory(run.folder / run.regime / f"{name}-{run.seed}")
    settings = [*COMMON, *in_process.from_warm_start(run.folder, run.seed), *run.settings, *ARMS[run.arm]]
    in_process.train("quickstart", directory, settings)
    shutil.rmtree(directory.path / "rollouts", ignore_errors=True)  # a gigabyte over the whole study
    return directory.read_metrics()
