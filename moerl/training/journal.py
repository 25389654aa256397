"""Timing a step, and writing its metrics."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from torch.utils.tensorboard import SummaryWriter

from moerl.runs.directory import RunDirectory


class Journal:
    def __init__(self, run: RunDirectory, first_step: int, writes: bool) -> None:
        self._run = run
        self._times: dict[str, float] = {}
        # `purge_step` hides what an interrupted attempt logged past its last checkpoint.
        self._board = SummaryWriter(str(run.tensorboard), purge_step=first_step) if writes else None

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._times[f"time/{phase}"] = time.perf_counter() - start

    def record(self, step: int, metrics: dict[str, float]) -> None:
        metrics, self._times = metrics | self._times, {}
        if self._board is not None:
            self._run.append_metrics(step, metrics)
            for name, value in metrics.items():
                self._board.add_scalar(name, value, step)
            self._board.flush()

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
