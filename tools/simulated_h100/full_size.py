"""A recipe's trainer ranks at their real size, on hollow GPUs: what they reserve, copy, launch and wait for."""

import json
import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from made_up_job import PROBE, MadeUpJob, with_layers
from torch import Tensor
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException, start_processes
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from moerl.backend import parallel, recurrence
from moerl.backend.optimizer import Optimizer
from moerl.backend.trainer import Loss, Scores, Trainer
from moerl.batch import MicroBatch, RankBatch
from moerl.config.schema import Recipe
from moerl.errors import InputError, RunError
from moerl.models.blocks import DeltaNet, Mamba
from moerl.models.weight_map import Weight
from moerl.objectives.loss import needs_reference
from moerl.planning.placement import describe
from moerl.planning.plan import GIB, H100_BYTES, Machine, make_plan
from moerl.planning.search import workload_of
from moerl.routing import RouterInputs
from moerl.runs.directory import Progress
from moerl.training.probe import Probe
from moerl.training.step import Learner
from simulated_h100 import device, triton_kernels
from simulated_h100.operators import tensors_in

_LARGE = 2**16


def simulate(recipe: Recipe, gpus: int, layers: int | None = None) -> dict[str, Any]:
    """Run the recipe's ranks on hollow GPUs, and return the report of the one that reserves the most memory."""
    if recipe.cluster.nodes > 1 or recipe.model.backend != "torch":
        raise InputError("The simulation needs cluster.nodes=1 and model.backend=torch.")
    with tempfile.TemporaryDirectory(prefix="moerl-simulation-") as name:
        scratch = Path(name)
        work = workload_of(with_layers(recipe, layers, scratch))
        plan = make_plan(recipe, work, Machine(gpus, H100_BYTES, math.inf))
        job = _Job(recipe, work, plan.placement, scratch, _steps(MadeUpJob(recipe, work, plan.placement)))
        device.allow_forks()
        if work.spec.arch.of_kind(DeltaNet, Mamba):
            recurrence.kernels()  # imported once for all ranks
        try:
            start_processes(job.run_rank, nprocs=plan.placement.layout.ranks, start_method="fork")
        except (ProcessRaisedException, ProcessExitedException) as error:
            if full := next(scratch.glob("*.full"), None):
                raise RunError(f"Rank {full.stem} ran out of its simulated GPU's memory. {full.read_text()}") from None
            raise RunError(f"A simulated rank failed: {error}") from None
        reports = [json.loads(path.read_text()) for path in sorted(scratch.glob("*.report"))]
    return max(reports, key=lambda report: report["reserved_gib"]) | {
        "planned_gib": round(plan.trainer_bytes / GIB, 3),
        "layers": work.spec.arch.layers,
        "placement": describe(plan.placement, recipe.rollout.engine),
    }


def _steps(job: MadeUpJob) -> list[list[list[RankBatch]]]:
    """Two steps' batches. They are made before the ranks fork, or each rank would take RAM for everyone's routes.

    The first is one update of shorter responses, so that the later step meets an allocator which is divided up.
    """
    return [[updates[:1] for updates in job.batches(1, 0.85)], job.batches(2, 1.0)]


class _Abridged(Trainer):
    """A trainer that computes only a pass's first micro-batches, the fullest. The others are held and counted."""

    layer_waits = 0.0
    """The host's waits for each layer, in training on one micro-batch."""
    launches = flops = 0.0
    """The launches and the matmuls' FLOPs of training on one micro-batch."""

    def score[T](
        self,
        batches: list[MicroBatch],
        router_inputs: list[RouterInputs],
        temperature: float,
        keep: Callable[[int, Scores], T],
        layer_outputs: bool = False,
    ) -> list[T]:
        if batches[0].routes is None:  # the probe's
            return super().score(batches, router_inputs, temperature, keep, layer_outputs)
        with self._standing_for(batches) as count:
            kept = super().score(batches[:count], router_inputs[:count], temperature, keep, layer_outputs)
        return kept + [_another(kept[0]) for _ in batches[count:]]

    def backward(
        self, batches: list[MicroBatch], router_inputs: list[RouterInputs], temperature: float, loss: Loss
    ) -> None:
        with self._standing_for(batches) as count:
            super().backward(batches[:count], router_inputs[:count], temperature, loss)
            layers = len(parallel.layout().stage_layers(parallel.stage(), self.spec.arch.layers))
            self.layer_waits = device.counts.waits.total() / count / layers
            self.launches, self.flops = device.counts.launches.total() / count, device.counts.flops.total() / count

    @contextmanager
    def _standing_for(self, batches: list[MicroBatch]) -> Iterator[int]:
        """Yield how many micro-batches to compute: enough to fill the pipeline. Then scale their counts up to all."""
        self._onload()
        count, whole = min(len(batches), parallel.layout().pipeline), device.counts
        measured = device.count_afresh()
        yield count
        for kind in fields(measured):
            scaled = {cause: size * len(batches) // count for cause, size in getattr(measured, kind.name).items()}
            getattr(whole, kind.name).update(scaled)
        device.counts = whole


def _another(kept: Any) -> Any:
    """Allocate what another micro-batch like this one would leave on the GPU."""

    def allocate_again(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor) if tensor.is_cuda else tensor

    if isinstance(kept, Tensor):
        return kept.clone()  # these are routes, which are counted, so they must name real experts
    return replace(kept, **tree_map_only(Tensor, allocate_again, vars(kept)))


class _NoHostArithmetic(TorchDispatchMode):
    """A mode that skips writes to large host tensors, so that Adam's state there takes no RAM, like hollow floats."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = tensors_in(args)
        if operator._schema.is_mutable and all(tensor.is_cpu for tensor in tensors) and tensors[0].numel() > _LARGE:
            return args[0] if operator._schema.returns else None
        return operator(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Job(MadeUpJob):
    """A made-up job whose ranks each measure two steps, and write their reports into `scratch`."""

    scratch: Path
    steps: list[list[list[RankBatch]]]
    """The batches by step, DP rank and update."""

    def run_rank(self, rank: int) -> None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(self.placement.layout.ranks))
        os.dup2(2, 1)  # the report alone goes to stdout
        parallel.connect(self.scratch / "store")
        parallel.set_layout(self.placement.layout)
        skipping: dict[str, Any] = {
            name: _without_host_arithmetic(getattr(Optimizer, name)) for name in ("reset", "step")
        }
        try:
            with mock.patch.multiple(Optimizer, **skipping):
                report = self._measure()
        except torch.OutOfMemoryError as error:
            (self.scratch / f"{rank}.full").write_text(str(error).partition(". GPU")[0] + ". `moerl plan` shows why.")
            raise
        (self.scratch / f"{rank}.report").write_text(json.dumps(report | {"rank": rank}))
        parallel.barrier()

    def _measure(self) -> dict[str, Any]:
        recipe, peaks, in_use = self.recipe, Counter[str](), Counter[str]()

        @contextmanager
        def phase(name: str) -> Iterator[None]:
            torch.cuda.reset_peak_memory_stats()
            yield
            peaks[name] = max(peaks[name], torch.cuda.max_memory_reserved())
            in_use[name] = max(in_use[name], torch.cuda.max_memory_allocated())

        with phase("loading"):
            trainer = _Abridged(self.work.spec, _blank, recipe, torch.bfloat16, self.placement)
            load_weights = self.sampler()
            reference = trainer.weights.read_changing(_blank) if needs_reference(recipe) else None
            learner = Learner(trainer, recipe, reference)
        with phase("training"):
            probe = Probe.create(trainer, recipe, self.scratch / "probe", PROBE)
        for step, by_rank in enumerate(self.steps, 1):
            rank_batches, counts = by_rank[parallel.data_rank()], device.count_afresh()
            with phase("training"):
                rates = [recipe.optimizer.lr] * len(rank_batches) * recipe.train.passes
                learner.step(rank_batches, Progress(step=step), rates)
                probe.measure()
            if self.placement.time_shared:
                trainer.offload(before_onload=lambda: None)
            with phase("syncing"):
                self.sync(trainer, load_weights)

        def gib(size: float) -> float:
            return round(size / GIB, 3)

        def causes(counter: Counter[tuple[str, str]], unit: int = 1) -> dict[str, int]:
            return {f"{what} at {line}": size // unit for (line, what), size in counter.most_common() if size >= unit}

        return {
            "reserved_gib": gib(max(peaks.values())),
            "reserved_gib_by_phase": {name: gib(size) for name, size in peaks.items()},
            "allocated_gib_by_phase": {name: gib(size) for name, size in in_use.items()},
            "to_host_gib": gib(counts.to_host.total()),
            "to_gpu_gib": gib(counts.to_gpu.total()),
            "pageable_gib": gib(counts.pageable),
            "launches": counts.launches.total(),
            "matmul_tflops": round(counts.flops.total() / 1e12, 3),
            "microbatch_launches": round(trainer.launches),
            "microbatch_matmul_tflops": round(trainer.flops / 1e12, 3),
            "host_waits_per_layer": round(trainer.layer_waits, 2),
            "triton_variants": Counter(kernel.name for kernel in triton_kernels.compiled.values()),
            "causes": {
                "MiB to the host": causes(counts.to_host, 2**20),
                "MiB to the GPU": causes(counts.to_gpu, 2**20),
                "Launches": causes(counts.launches),
                "Matmul GFLOPs": causes(counts.flops, 10**9),
                "Waits": causes(counts.waits),
            },
        }


def _blank(entry: Weight, rows: slice) -> Tensor:
    """Stand in for a weight's values, without taking memory for them."""
    return torch.empty((), dtype=torch.bfloat16, device=parallel.device()).expand(entry.shape)[rows]


def _without_host_arithmetic(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with _NoHostArithmetic():
            return method(*args)

    return call
