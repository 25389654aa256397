"""Timing a step, and writing its metrics and router statistics."""

import io
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from moerl.backend import parallel
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory

_OCTAVES = np.array([-3, 0, 3])
_COLOURS = np.array([(33, 102, 172), (247, 247, 247), (178, 24, 43)])
_CELL_PIXELS = 8


class Journal:
    def __init__(self, run: RunDirectory, first_step: int, writes: bool) -> None:
        self._run = run
        self._times: dict[str, float] = {}
        # `purge_step` hides what an interrupted attempt logged past its last checkpoint.
        self._board: Any = SummaryWriter(str(run.tensorboard), purge_step=first_step) if writes else None

    @classmethod
    def resuming(cls, run: RunDirectory, saved: Progress | None) -> "closing[Journal]":
        return closing(cls(run, saved.step + 1 if saved else 0, writes=parallel.rank() == 0))

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._times[f"time/{phase}"] = time.perf_counter() - start

    def take_times(self) -> dict[str, float]:
        times, self._times = self._times, {}
        return times

    def record(self, step: int, metrics: dict[str, float]) -> None:
        metrics = metrics | self.take_times()
        if self._board is not None:
            self._run.append_metrics(step, metrics)
            values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
            self._board.file_writer.add_summary(Summary(value=values), step)  # `add_scalar` makes an event for each
            self._board.flush()

    def record_unevaluated(self, step: int, metrics: dict[str, float]) -> None:
        """A row that resuming replaces. TensorBoard could not replace it, and so waits for the whole one."""
        if self._board is not None:
            self._run.append_metrics(step, metrics)

    def record_layers(self, step: int, layers: dict[str, Tensor]) -> None:
        if self._board is not None and layers:
            arrays = {name: (t.float() if t.is_floating_point() else t).cpu().numpy() for name, t in layers.items()}
            buffer = io.BytesIO()
            np.savez_compressed(buffer, allow_pickle=False, **arrays)
            files.write_bytes(self._run.router_statistics(step), buffer.getvalue())
            self._board.add_image("router/load", _heat_map(arrays["load"]), step, dataformats="HWC")

    def amend_rollouts(self, step: int, amendments: list[dict[str, float]]) -> None:
        if self._board is not None and amendments:
            rows = files.read_jsonl(self._run.rollouts(step))
            files.write_jsonl(self._run.rollouts(step), [a | b for a, b in zip(rows, amendments, strict=True)])

    def close(self) -> None:
        if self._board is not None:
            self._board.close()


def _heat_map(load: np.ndarray) -> np.ndarray:
    """Layers down and experts across, from blue at an eighth of the even load to red at eight times it."""
    octaves = np.log2(np.maximum(load / load.mean(-1, keepdims=True), 2.0 ** _OCTAVES[0]))
    image = np.stack([np.interp(octaves, _OCTAVES, channel) for channel in _COLOURS.T], axis=-1).astype(np.uint8)
    return image.repeat(_CELL_PIXELS, axis=0).repeat(_CELL_PIXELS, axis=1)
