"""A recipe's trainer ranks at their real size, on hollow GPUs: what they reserve, copy, launch and wait for."""

import json
import math
import os
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException, start_processes
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from moerl.backend import parallel
from moerl.backend.optimizer import Optimizer
from moerl.backend.trainer import Loss, Scores, Trainer
from moerl.config.job import Placement
from moerl.config.schema import Recipe
from moerl.data.batch import MicroBatch, Sequence, Share
from moerl.errors import InputError, RunError
from moerl.launch.plan import workload_of
from moerl.models import sources
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight, in_chunks
from moerl.planning.placement import describe
from moerl.planning.plan import GIB, H100_BYTES, Machine, Workload, make_plan
from moerl.rollout.weight_sync import resent_weights
from moerl.routing.steering import Steering
from moerl.runs.directory import Progress
from moerl.training.packing import divide_step
from moerl.training.probe import Probe
from moerl.training.step import Learner
from simulated_h100 import device, triton_kernels
from simulated_h100.operators import tensors_in

_PROBE = [Sequence([number] * 100, [1] * 16) for number in range(16)]  # as large as a run's gets
_ROUTE_PATTERNS = 6
_SKEW = 0.35
"""The spread of the logarithm of an expert's popularity. The busiest of 64 then gets about twice its share."""
_LARGE = 2**16


def simulate(recipe: Recipe, gpus: int, layers: int | None = None) -> dict[str, Any]:
    """The fullest rank's report."""
    if recipe.cluster.nodes > 1 or recipe.model.backend != "torch":
        raise InputError("The simulation needs cluster.nodes=1 and model.backend=torch.")
    with tempfile.TemporaryDirectory(prefix="moerl-simulation-") as name:
        scratch = Path(name)
        work = workload_of(_with_layers(recipe, layers, scratch))
        plan = make_plan(recipe, work, Machine(gpus, H100_BYTES, math.inf))
        job = _Job(recipe, work, plan.placement, scratch)
        device.allow_forks()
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


def _with_layers(recipe: Recipe, layers: int | None, scratch: Path) -> Recipe:
    """Its model is a folder with the config alone."""
    spec = ModelSpec.read(sources.locate_description(recipe.model.path, scratch).folder)
    config = json.loads((spec.folder / "config.json").read_bytes())
    if layers is not None:
        if not spec.arch.dense_layers * bool(spec.arch.experts) < layers <= spec.arch.layers:
            raise InputError(f"--layers must reach a layer with experts, and the model has {spec.arch.layers}.")
        config["num_hidden_layers"] = layers
        config.pop("layer_types", None)
    (scratch / "config.json").write_text(json.dumps(config))
    return recipe.with_changes(model={"path": str(scratch)})


class _Abridged(Trainer):
    """It computes only the first micro-batches of a pass, which are the fullest. The others are held and counted."""

    layer_waits = 0.0
    """In training on one micro-batch, for each layer."""

    def score[T](
        self,
        batches: list[MicroBatch],
        steering: list[Steering],
        temperature: float,
        keep: Callable[[int, Scores], T],
        layer_outputs: bool = False,
    ) -> list[T]:
        if batches[0].routes is None:  # the probe's
            return super().score(batches, steering, temperature, keep, layer_outputs)
        with self._standing_for(batches) as count:
            kept = super().score(batches[:count], steering[:count], temperature, keep, layer_outputs)
        return kept + [_another(kept[0]) for _ in batches[count:]]

    def backward(self, batches: list[MicroBatch], steering: list[Steering], temperature: float, loss: Loss) -> None:
        with self._standing_for(batches) as count:
            before = device.counts.waits.total()
            super().backward(batches[:count], steering[:count], temperature, loss)
            layers = len(parallel.layout().stage_layers(parallel.stage(), self.spec.arch.layers))
            self.layer_waits = (device.counts.waits.total() - before) / count / layers

    @contextmanager
    def _standing_for(self, batches: list[MicroBatch]) -> Iterator[int]:
        """Yields how many to compute: enough to fill the pipeline. Their counts are then scaled up to all."""
        self._return_to_card()
        count, whole = min(len(batches), parallel.layout().pipeline), device.counts
        own = device.count_afresh()
        yield count
        for kind in fields(own):
            scaled = {cause: size * len(batches) // count for cause, size in getattr(own, kind.name).items()}
            getattr(whole, kind.name).update(scaled)
        device.counts = whole


def _another(kept: Any) -> Any:
    """What a like micro-batch would leave on the GPU."""
    held = tree_map_only(
        Tensor, lambda own: torch.empty_like(own) if own.is_cuda else own, getattr(kept, "__dict__", kept)
    )
    return held if isinstance(kept, Tensor) else replace(kept, **held)


class _NoHostArithmetic(TorchDispatchMode):
    """Skips writing to large host tensors. Adam's state there then takes no RAM, like the hollow GPU's floats."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = tensors_in(args)
        if operator._schema.is_mutable and all(own.is_cpu for own in tensors) and tensors[0].numel() > _LARGE:
            return args[0] if operator._schema.returns else None
        return operator(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Job:
    recipe: Recipe
    work: Workload
    placement: Placement
    scratch: Path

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
            trainer = _Abridged(self.work.spec, _blank, recipe, torch.bfloat16, self.placement.optimizer_stays)
            load_weights = self._sampler()
            reference = trainer.weights.read_changing(_blank) if recipe.needs_reference else None
            learner = Learner(trainer, recipe, reference)
        with phase("training"):
            probe = Probe.create(trainer, recipe, self.scratch / "probe", _PROBE)
        # First comes one update of shorter responses, so that the later step meets an allocator which is divided up.
        for step, fullness, updates in ((1, 0.85, 1), (2, 1.0, None)):
            shares, counts = self._shares(step, fullness)[:updates], device.count_afresh()
            with phase("training"):
                learner.step(shares, Progress(step=step), [recipe.optimizer.lr] * len(shares))
                probe.measure()
            if self.placement.takes_turns:
                trainer.leave_card(before_return=lambda: None)
            with phase("syncing"):
                self._sync(trainer, load_weights)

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
            "host_waits_per_layer": round(trainer.layer_waits, 2),
            "triton_variants": Counter(kernel.name for kernel in triton_kernels.compiled.values()),
            "causes": {
                "MiB to the host": causes(counts.to_host, 2**20),
                "MiB to the GPU": causes(counts.to_gpu, 2**20),
                "Launches": causes(counts.launches),
                "Waits": causes(counts.waits),
            },
        }

    def _shares(self, step: int, fullness: float) -> list[Share]:
        """Of a whole step in which every sequence has that share of the longest length, and no group is tied."""
        recipe, arch, rollout = self.recipe, self.work.spec.arch, self.recipe.rollout
        random = np.random.default_rng(step)
        response = max(1, int(rollout.max_new_tokens * fullness))
        prompt = max(1, self.work.max_length - rollout.max_new_tokens)
        scores = random.gumbel(size=(prompt + response - 1, _ROUTE_PATTERNS, arch.experts))
        scores += random.normal(0, _SKEW, scores.shape[1:])
        routes = scores.argsort(-1)[:, np.arange(arch.moe_layers) % _ROUTE_PATTERNS, : arch.top_k]
        template = Sequence([0] * prompt, [1] * response, 1.0, np.zeros(response, np.float32))
        template = replace(template, routes=routes.astype(np.uint8 if arch.experts <= 256 else np.int16))
        if recipe.distill.teacher:
            shape = response, recipe.distill.top_k
            template = replace(template, teacher_ids=np.zeros(shape, np.int64), teacher_logprobs=np.zeros(shape, "f"))
        groups = [[replace(template, group=group)] * rollout.group_size for group in range(rollout.prompts_per_step)]
        budget, ranks = recipe.train.max_tokens_per_microbatch, self.placement.layout.data
        by_rank = divide_step(groups, recipe.train.updates_per_step, ranks, budget, recipe.shares_prompts)
        return by_rank[parallel.data_rank()]

    def _sampler(self) -> Callable[[Iterator[dict[str, Tensor]]], None]:
        """What takes a sync's chunks on this rank."""
        if parallel.rank() == 0 and self.recipe.rollout.engine == "transformers":
            from moerl.rollout.transformers_engine import TransformersEngine

            dtype = getattr(torch, self.placement.sampler_dtype)
            engine = TransformersEngine(
                self.work.spec, dtype, parallel.device(), self.recipe.rollout, self.placement.concurrency
            )
            return lambda chunks: engine.load_weights(chunks, 0)
        return self._pack

    def _pack(self, chunks: Iterator[dict[str, Tensor]]) -> None:
        """Makes the copies that the transports do, each while the one before is on its way. No server reads them."""
        servers, on_their_way = self.placement.servers, deque[Any](maxlen=1)
        is_shared = [self.placement.sampler_shares_device and 0 in gpus for gpus in servers] or [False]
        for chunk in chunks:
            if self.recipe.rollout.transport == "files":
                on_their_way.append([tensor.cpu() for tensor in chunk.values()])
                continue
            on_their_way.append(
                (
                    [tensor.clone() for tensor in chunk.values() if any(is_shared)],
                    all(is_shared) or torch.cat([tensor.flatten().view(torch.bfloat16) for tensor in chunk.values()]),
                )
            )

    def _sync(self, trainer: Trainer, load_weights: Callable[[Iterator[dict[str, Tensor]]], None]) -> None:
        has_vllm, turns = self.recipe.rollout.engine == "vllm", self.placement.takes_turns
        weights = resent_weights(trainer.spec, self.recipe) if has_vllm and not turns else None
        tensors = (
            (entry.for_vllm if has_vllm else entry.in_memory).split(values)
            for entry, values in trainer.gather_weights(weights)
        )
        load_weights(in_chunks(tensors, self.recipe.rollout.sync_chunk_mib * 2**20))


def _blank(entry: Weight, rows: slice) -> Tensor:
    return torch.empty((), dtype=torch.bfloat16, device=parallel.device()).expand(entry.shape)[rows]


def _without_host_arithmetic(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with _NoHostArithmetic():
            return method(*args)

    return call
