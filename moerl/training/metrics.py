"""A step's metrics: measuring them, adding them up over ranks, and logging them. docs/metrics.md defines each."""

import io
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from moerl import routing
from moerl.backend import cpu_matmul, parallel
from moerl.backend.trainer import Scores, Trainer
from moerl.batch import MicroBatch, UpdateTotals
from moerl.config.objective import MismatchConfig
from moerl.config.schema import Recipe
from moerl.objectives.mismatch import correction_weights, token_kl
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory

_LOW_QUANTILE = 0.05
_OCTAVES = np.array([-3, 0, 3])
_COLOURS = np.array([(33, 102, 172), (247, 247, 247), (178, 24, 43)])
_CELL_PIXELS = 8


class MetricAccumulator:
    """Sums, means and maxima that build up over micro-batches.

    Values stay on the device until `over_ranks`. A rank that saw no tokens may lack any of the names.
    """

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.peaks: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()
        self._totals: dict[str, Literal["loss", "count"]] = {}

    def add(self, name: str, value: Tensor) -> None:
        """Add to one of `sums`. It is no metric by itself, but `summarise_step` may make some of it."""
        _fold(self.sums, name, value.detach().double(), torch.add)

    def total(self, name: str, value: Tensor, kind: Literal["loss", "count"]) -> None:
        """Add to a metric. A loss is logged as its mean over the step's updates, and a count as the step's sum."""
        self.add(name, value)
        self._totals[name] = kind

    def average(self, name: str, values: Tensor) -> None:
        """Add to a metric that is the mean of all such values."""
        self.add(name, values.detach().double().sum())
        self._counts[name] += values.numel()

    def peak(self, name: str, value: Tensor) -> None:
        _fold(self.peaks, name, value.detach(), torch.maximum)

    def means(self) -> dict[str, float]:
        return {name: self.sums[name].item() / count for name, count in self._counts.items()}

    def metrics(self, updates: int) -> dict[str, float]:
        metrics = self.means() | {name: value.item() for name, value in self.peaks.items()}
        for name, kind in self._totals.items():
            metrics[name] = self.sums[name].item() / updates if kind == "loss" else int(self.sums[name])
        return metrics

    def over_ranks(self) -> "MetricAccumulator":
        """The figures of all ranks together, on the host. All ranks call it."""
        sums, peaks = ({name: value.cpu() for name, value in kind.items()} for kind in (self.sums, self.peaks))
        by_rank, merged = parallel.all_gather_objects((sums, peaks, self._counts, self._totals)), MetricAccumulator()
        # Tensor-parallel and context-parallel ranks repeat each other. Pipeline stages do not.
        for sums, peaks, counts, totals in by_rank[:: parallel.layout().sequence]:
            for name, value in sums.items():
                merged.add(name, value)
            for name, value in peaks.items():
                merged.peak(name, value)
            merged._counts.update(counts)
            merged._totals.update(totals)
        return merged


def _fold(values: dict[str, Tensor], name: str, value: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> None:
    values[name] = combine(values[name], value) if name in values else value


def observe_old_policy(accumulator: MetricAccumulator, batch: MicroBatch, scores: Scores, recipe: Recipe) -> None:
    """Add one micro-batch's entropy, mismatch and routing, under the policy that the step began with."""
    if batch.is_filler:
        return
    logprobs, routers, sampled = scores.logprobs.detach(), scores.routers, batch.routes
    assert batch.sampler_logprobs is not None and sampled is not None
    log_rho = (logprobs - batch.sampler_logprobs).double()
    accumulator.average("policy/entropy", scores.entropy)
    accumulator.average("mismatch/kl", token_kl(logprobs, batch.sampler_logprobs))
    accumulator.average("mismatch/mean_ratio", log_rho.exp())
    accumulator.average("mismatch/outliers", log_rho.abs() > math.log(2))
    accumulator.peak("mismatch/max_abs", log_rho.abs().max())
    if not routers.log_scores.numel():  # a dense model
        return

    preferred = routers.preferred[batch.reads]
    accumulator.add("load", routing.expert_load(preferred, routers.log_scores.shape[-1]))
    accumulator.add("flips", routing.count_flips(parallel.to_device(sampled)[batch.reads], preferred))
    accumulator.add("margins", routing.margin_histogram(routers.margin[batch.reads]))
    if recipe.router.jitter:
        accumulator.average("router/jitter", routers.jitter[batch.reads])


def observe_correction(
    accumulator: MetricAccumulator,
    old_logprobs: Tensor,
    batch: MicroBatch,
    totals: UpdateTotals,
    config: MismatchConfig,
    episode_log_rho: Tensor | None,
) -> None:
    """Add the weights that the mismatch correction gives one micro-batch."""
    if batch.is_filler:
        return
    assert batch.sampler_logprobs is not None
    weights, corrected = correction_weights(old_logprobs, batch, totals, config, episode_log_rho)
    weights = (
        (old_logprobs - batch.sampler_logprobs).double().exp() if config.correction == "none" else weights.double()
    )
    accumulator.average("mismatch/corrected", corrected)
    accumulator.average("weight", weights)
    accumulator.average("squared weight", weights.square())


def observe_movement(accumulator: MetricAccumulator, batch: MicroBatch, old_routes: Tensor, scores: Scores) -> None:
    """Add how many of the old policy's routes the step's updates have changed so far."""
    accumulator.add("update flips", routing.count_flips(old_routes[batch.reads], scores.routers.preferred[batch.reads]))
    accumulator.add("update choices", torch.tensor(len(batch.reads) * old_routes.shape[2]))


def summarise_step(merged: MetricAccumulator, updates: int) -> tuple[dict[str, float], dict[str, Tensor]]:
    """The metrics, and the router statistics by layer, from what all ranks have accumulated."""
    metrics = merged.metrics(updates)
    weight, squared = metrics.pop("weight"), metrics.pop("squared weight")
    metrics["mismatch/ess"] = weight * weight / squared if squared else 0.0

    if (load := merged.sums.get("load")) is None:
        return metrics, {}
    layers = routing.describe_load(load) | {
        "flip_rate": merged.sums["flips"] / load.sum(-1),
        "low_margin": routing.margin_quantile(merged.sums["margins"], _LOW_QUANTILE),
    }
    if "update flips" in merged.sums:
        layers["update_flip_rate"] = merged.sums["update flips"] / merged.sums["update choices"]
    return metrics | summarise_layers(layers), layers | {"load": load.int()}


def summarise_layers(layers: dict[str, Tensor]) -> dict[str, float]:
    """One metric for each router statistic: its mean over layers, or for the peak load its maximum."""
    return {
        f"router/{name}": (values.max() if name == "peak_load" else values.mean()).item()
        for name, values in layers.items()
    }


class MetricsLogger:
    """The writer of metrics.jsonl, TensorBoard and the router statistics, which also times a step's phases.

    Every rank has one, and only the one that `writes` touches the files.
    """

    def __init__(self, run: RunDirectory, first_step: int, writes: bool) -> None:
        self._run = run
        self._times: dict[str, float] = {}
        # `purge_step` hides what an interrupted attempt logged past its last checkpoint.
        self._board: Any = SummaryWriter(str(run.tensorboard), purge_step=first_step) if writes else None

    @classmethod
    def resuming(cls, run: RunDirectory, saved: Progress | None) -> "closing[MetricsLogger]":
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
        """Write a row that resuming will replace. TensorBoard could not replace it, and so waits for the whole one."""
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
        """Add to each of the step's stored rollouts the fields that only the trainer could work out."""

        def amended(path: Path) -> Iterator[dict[str, Any]]:
            pending = deque(amendments)
            for row in files.iterate_jsonl(path):
                yield row if row.get("segments") == 0 else row | pending.popleft()  # it never called the model
            assert not pending, "every amendment is for a stored rollout"

        if self._board is not None and amendments:
            files.write_jsonl(self._run.rollouts(step), amended(self._run.rollouts(step)))

    def close(self) -> None:
        if self._board is not None:
            self._board.close()


def _heat_map(load: np.ndarray) -> np.ndarray:
    """Layers down and experts across, from blue at an eighth of the even load to red at eight times it."""
    octaves = np.log2(np.maximum(load / load.mean(-1, keepdims=True), 2.0 ** _OCTAVES[0]))
    image = np.stack([np.interp(octaves, _OCTAVES, channel) for channel in _COLOURS.T], axis=-1).astype(np.uint8)
    return image.repeat(_CELL_PIXELS, axis=0).repeat(_CELL_PIXELS, axis=1)


class ThroughputMeter:
    """The trainer's tokens and model FLOPs utilisation (MFU), against a measured ceiling. All ranks use it together."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._ceiling = sum(parallel.all_gather_objects(matmul_flops(trainer.device, trainer.dtype)))
        self.metrics: dict[str, float] = {}
        """The metrics of the last block that was measured."""

    @contextmanager
    def measuring(self) -> Iterator[None]:
        counter, start = self._trainer.flop_counter, time.perf_counter()
        counter.flops = counter.trained_tokens = 0
        yield
        local = torch.tensor([counter.flops, counter.trained_tokens], dtype=torch.float64, device=self._trainer.device)
        flops, tokens = parallel.sum_over_data_ranks(local).tolist()
        self.metrics = {
            "speed/tokens": int(tokens),
            "speed/ceiling_tflops": self._ceiling / 1e12,
            "speed/utilization": flops / (time.perf_counter() - start) / self._ceiling,
        }


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The device's FLOPs per second, in the fastest of a few large square products."""
    size, repeats = (8192, 8) if device.type == "cuda" else (768, 12)
    # Random values, because a GPU draws less power on constant ones, and so runs at a higher clock.
    matrix = torch.randn(size, size, dtype=dtype, device=device, generator=torch.Generator(device))
    product, times = torch.empty_like(matrix), []
    for _ in range(repeats):
        start = time.perf_counter()
        if cpu_matmul.suits(matrix):  # as the experts do, and faster
            cpu_matmul.multiply(matrix, matrix[None], [size])
        else:
            torch.mm(matrix, matrix, out=product)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


@contextmanager
def profiling(recipe: Recipe, run: RunDirectory, step: int) -> Iterator[None]:
    """Trace the block with torch's profiler, if `train.profile_steps` lists the step."""
    if step not in recipe.train.profile_steps:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    path = run.profile(step, parallel.rank())
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(path))
