"""What a whole job needs of each GPU, of host memory and of the disk."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import psutil
import torch

from moerl.config.schema import Recipe
from moerl.inference import vllm_command
from moerl.models.spec import ModelSpec, TeacherSize
from moerl.objectives.loss import needs_reference, stores_reference
from moerl.planning import memory
from moerl.planning.memory import FULLEST, GIB, RankMemory
from moerl.planning.placement import place, without_servers
from moerl.runtime.job import Placement
from moerl.runtime.machine import memory_limit

H100_BYTES = 79 * GIB
"""What CUDA can allocate of an 80 GB H100, rounded down."""
# Allowances for what is not a tensor of a known shape. Those for a GPU are unmeasured.
_CUDA_PROCESS, _VLLM_WORKSPACE = 2 * GIB, 3 * GIB
_HOST_PROCESS = {"cpu": GIB * 3 // 4, "cuda": 3 * GIB}
_SLACK = 0.25
"""Of the activations: once for a fragmented allocator, and again if ranks' experts can be unevenly loaded."""
_ROUNDED_BLOCKS = GIB
"""What torch's allocator reserves on a GPU and cannot reuse, however small the activations."""
_STAYING_OPTIMIZER = 1 / 3
"""The most of vLLM's cache that adapters' Adam state may take, to be spared the trip to the host in every step."""
_TOKEN_BYTES, _HOST_COPIES = 56, 6  # a token's ids and log-probs; and copies of a step on its way to the ranks

Rows = dict[str, float]


@dataclass(frozen=True)
class Machine:
    gpus: int
    gpu_bytes: float
    host_bytes: float

    @classmethod
    def here(cls) -> Self:
        gpus = [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]
        return cls(len(gpus), min(gpus, default=0), min(psutil.virtual_memory().total, memory_limit()))


@dataclass(frozen=True)
class Workload:
    spec: ModelSpec
    max_length: int
    """Every sequence is taken to be this long."""
    teacher: TeacherSize | None = None
    is_supervised: bool = False
    only_samples: bool = False
    """As an evaluation does, whose weights come from files."""


@dataclass(frozen=True)
class Phase:
    """One kind of memory at its fullest during part of a step."""

    title: str
    on_gpu: bool
    rows: Rows
    limit: float

    @property
    def total(self) -> float:
        return sum(self.rows.values())


@dataclass(frozen=True)
class Plan:
    placement: Placement
    phases: list[Phase]
    disk_bytes: float
    cached_sequences: int | None
    """How many of the longest vLLM can hold at once."""
    trainer_bytes: float
    """The most that the fullest rank's allocator reserves on its GPU, apart from the in-process engine's cache."""

    @property
    def overfull(self) -> list[Phase]:
        return [phase for phase in self.phases if phase.total > phase.limit]

    def peak_bytes(self, on_gpu: bool) -> float:
        return max((phase.total for phase in self.phases if phase.on_gpu == on_gpu), default=0)


def make_plan(recipe: Recipe, work: Workload, machine: Machine, launched_ranks: int | None = None) -> Plan:
    placed = without_servers(recipe) if work.is_supervised else recipe
    placement = place(placed, work.spec.arch, machine.gpus, launched_ranks)
    plan = _Planner(recipe, work, machine, placement).plan()
    is_colocated = placement.device == "cuda" and placement.sampler_shares_device and placement.servers
    may_time_share = is_colocated and recipe.offload.trainer == "auto" and not recipe.rollout.max_staleness
    if may_time_share and (work.only_samples or any(phase.on_gpu for phase in plan.overfull)):
        return _Planner(recipe, work, machine, placement.model_copy(update={"time_shared": True})).plan()
    return plan


class _Planner:
    def __init__(self, recipe: Recipe, work: Workload, machine: Machine, placement: Placement) -> None:
        self._recipe, self._work, self._machine, self._placement = recipe, work, machine, placement
        self._engine = None if work.is_supervised else recipe.rollout.engine
        self._samples_here = self._engine is not None and not recipe.rollout.servers
        self._on_gpu, layout = placement.device == "cuda", placement.layout
        sequences = (
            recipe.sft.batch_size if work.is_supervised else recipe.rollout.prompts_per_step * recipe.rollout.group_size
        )
        self._step_tokens = sequences * work.max_length
        updates = 1 if work.is_supervised else recipe.train.updates_per_step
        most = max(
            math.ceil(sequences / updates / layout.data),
            recipe.warm_start.batch_size * bool(recipe.warm_start.max_updates),
        )
        tokens = min(recipe.train.max_tokens_per_microbatch, most * work.max_length)
        self._stages = [
            RankMemory(work.spec, recipe, placement, stage, tokens, most) for stage in range(layout.pipeline)
        ]
        self._per_stage = layout.ranks // layout.pipeline
        self._is_time_shared = placement.time_shared
        # Host memory is the first node's, which is the fullest.
        self._local_ranks = placement.ranks_on(0)
        self._local_servers = [gpus for gpus in placement.servers if placement.node_of(gpus[0]) == 0]
        self._sequence_bytes = vllm_command.sequence_cache_bytes(work.spec.arch, recipe, placement, work.max_length)

    def plan(self) -> Plan:
        if self._on_gpu and self._samples_here:
            self._size_sampler()
        phases = [*self._gpu_phases(), *self._host_phases()] if self._on_gpu else self._cpu_phases()
        cached = self._cached_sequences() * len(self._placement.servers) if self._placement.servers else None
        return Plan(self._placement, phases, self._disk(), cached, self._trainer_peak() * self._on_gpu)

    def _choose(self, **settings: Any) -> None:
        self._placement = self._placement.model_copy(update=settings)

    def _size_sampler(self) -> None:
        """Gives the sampler what the trainer leaves of the GPU."""
        recipe, spec, is_auto = self._recipe, self._work.spec, self._recipe.rollout.max_concurrent == "auto"
        if self._engine != "vllm":
            if is_auto:
                room = int((self._sampler(is_sampling=True)["KV cache"] + self._spare()) // self._sequence_bytes)
                self._choose(concurrency=max(recipe.least_concurrency, min(self._placement.concurrency, room)))
            return
        receiving = memory.receiving_bytes(spec, recipe, self._placement)
        self._choose(
            vllm_share=memory.vllm_share(self._machine.gpu_bytes, _CUDA_PROCESS if self._is_time_shared else receiving),
            cache_room=memory.LEAST_RESIDENT_CACHE,
        )
        if (cache := self._vllm_cache()) is not None:
            self._choose(cache_room=max(self._placement.cache_room, int(cache + self._spare())))
        elif self._is_time_shared and recipe.lora.rank and not self._work.only_samples:
            state = max(map(self._optimizer_on_device, self._stages))
            if 0 < state <= _STAYING_OPTIMIZER * self._cached_sequences() * self._sequence_bytes:
                share = memory.vllm_share(self._machine.gpu_bytes, _CUDA_PROCESS + state)
                self._choose(optimizer_stays=True, vllm_share=share)
        if is_auto:
            self._choose(concurrency=memory.vllm_concurrency(recipe, self._placement, self._cached_sequences()))

    def _spare(self) -> float:
        """What the KV cache could grow by."""
        return min(FULLEST * phase.limit - phase.total for phase in self._gpu_phases() if "KV cache" in phase.rows)

    def _cached_sequences(self) -> int:
        """On one server."""
        if (cache := self._vllm_cache()) is not None:
            return cache // self._sequence_bytes
        sampling = self._sampling_phase()
        return max(0, 1 + int((sampling.limit - sampling.total) // self._sequence_bytes))

    def _gpu_phases(self) -> list[Phase]:
        phases = [self._trainer_phase("training", self._training)]
        if self._samples_here:
            phases.append(self._sampling_phase())
        if self._engine is not None:
            phases.append(self._syncing_phase())
        phases.append(self._trainer_phase("loading", self._loading))
        if self._work.teacher and not self._teacher_beside():
            limit = self._machine.gpu_bytes * vllm_command.TEACHER_SHARE
            phases.append(Phase(f"GPU {self._placement.teacher_gpu}, teaching", True, self._teacher(), limit))
        return phases

    def _trainer_phase(self, title: str, held: Callable[[RankMemory], Rows]) -> Phase:
        """On the GPU of the fullest stage's first rank."""
        beside = self._sampler(is_sampling=False) if self._placement.sampler_shares_device else {}
        if self._is_time_shared:
            beside = {"overhead": _CUDA_PROCESS}
        sampling_gpus = self._placement.server_gpus or [0]
        by_gpu = {
            gpu: _sum(held(rank), self._context(), beside if gpu in sampling_gpus else {})
            for gpu, rank in zip(itertools.count(0, self._per_stage), self._stages)
        }
        by_gpu[0] = _sum(by_gpu[0], self._teacher_beside())
        gpu = max(by_gpu, key=lambda own: sum(by_gpu[own].values()))
        return Phase(f"GPU {gpu}, {title}", True, by_gpu[gpu], self._machine.gpu_bytes)

    def _sampling_phase(self) -> Phase:
        placement, limit = self._placement, self._machine.gpu_bytes
        rows = _sum(self._sampler(is_sampling=True), self._teacher_beside())
        if self._engine == "vllm" and self._vllm_cache() is None:
            limit *= placement.vllm_share  # which leaves out what a waiting trainer holds
        elif placement.sampler_shares_device:
            rows = _sum(rows, self._between_steps(), self._context())
        return Phase(f"GPU {(placement.server_gpus or [0])[0]}, sampling", True, rows, limit)

    def _syncing_phase(self) -> Phase:
        sampler = self._sampler(is_sampling=False) if self._placement.sampler_shares_device else {}
        if self._is_time_shared:  # its cache returns afterwards
            del sampler["KV cache"]
        rows = _sum(self._syncing(), self._context(), sampler, self._teacher_beside())
        return Phase("GPU 0, syncing", True, rows, self._machine.gpu_bytes)

    def _trainer_peak(self) -> float:
        first = [self._training(self._stages[0]), self._syncing()]
        engine = self._sampler(is_sampling=False) if self._engine == "transformers" else {}
        others = [held(rank) for rank in self._stages for held in (self._loading, self._training)]
        return max(sum(rows.values()) for rows in (*(_sum(own, engine) for own in first), *others))

    def _host_phases(self) -> list[Phase]:
        # A checkpoint is loaded before the trainer has first waited in host memory.
        checkpoint = max(_sum(self._offloaded(), self._saving()), self._resuming(), key=lambda rows: sum(rows.values()))
        return [
            Phase(f"host, {title}", False, _sum(self._always_on_host(), rows), self._machine.host_bytes)
            for title, rows in (
                ("stepping", _sum(self._offloaded(), self._still_writing())),
                ("checkpoint", checkpoint),
            )
        ]

    def _cpu_phases(self) -> list[Phase]:
        """Ranks and servers share the host's memory, where the reference weights already are."""
        teacher = self._teacher() if self._work.teacher else {}
        training, resting = (
            self._over_ranks(list(map(rows, self._stages))) for rows in (self._training, self._resting)
        )
        copies = sum(map(len, self._local_servers)) or 1
        idle, sampling = (_sum(*[self._sampler(is_sampling)] * copies) for is_sampling in (False, True))
        by_title = {
            "training": (training, idle, self._offloaded(), self._still_writing()),
            **({"sampling": (resting, sampling, self._still_writing())} if self._samples_here else {}),
            "checkpoint": (resting, idle, self._offloaded(), self._resuming()),
        }
        return [
            Phase(f"host, {title}", False, _sum(*rows, teacher, self._always_on_host()), self._machine.host_bytes)
            for title, rows in by_title.items()
        ]

    def _over_ranks(self, by_stage: list[Rows]) -> Rows:
        return _sum(*(by_stage[rank // self._per_stage] for rank in self._local_ranks))

    def _optimizer_on_device(self, rank: RankMemory) -> float:
        return 0 if self._recipe.offload.optimizer else rank.optimizer

    def _resting(self, rank: RankMemory) -> Rows:
        return {"weights": rank.weights, "gradients": rank.gradients, "optimizer": self._optimizer_on_device(rank)}

    def _context(self) -> Rows:
        """What a rank holds of its GPU outside torch's allocator."""
        return {"overhead": _CUDA_PROCESS}

    def _between_steps(self) -> Rows:
        """What the first rank keeps on its GPU."""
        first = self._stages[0]
        if self._work.only_samples:
            return {}
        return (
            {"optimizer": first.optimizer * self._placement.optimizer_stays}
            if self._is_time_shared
            else self._resting(first)
        )

    def _offloaded(self) -> Rows:
        """The pinned buffers in which a trainer waits. They last the run."""
        leaving = (self._optimizer_on_device(rank) * (not self._placement.optimizer_stays) for rank in self._stages)
        by_stage = [{"waiting trainer": rank.weights + own} for rank, own in zip(self._stages, leaving, strict=True)]
        return self._over_ranks(by_stage) if self._is_time_shared else {}

    def _loading(self, rank: RankMemory) -> Rows:
        return _sum(self._resting(rank), {"buffers": rank.loading})

    def _syncing(self) -> Rows:
        """On the first rank, which gathers each weight, and packs a chunk while the one before is on its way."""
        if self._engine is None:
            return {}
        spec, recipe, placement = self._work.spec, self._recipe, self._placement
        # The last weight, the next one, and what that is merged or gathered from.
        gathering = 3 * memory.largest_weight_bytes(spec, placement)
        kinds = 1 + (placement.sampler_shares_device and len(placement.servers) > 1)  # CUDA IPC and NCCL
        parcels = 2 * kinds * memory.chunk_bytes(spec, recipe, placement) * (self._engine == "vllm")
        return _sum(self._between_steps(), {"buffers": gathering + parcels})

    def _teacher_beside(self) -> Rows:
        """The teacher, if it shares the first GPU."""
        return self._teacher() if self._work.teacher and self._placement.teacher_gpu == 0 else {}

    def _training(self, rank: RankMemory) -> Rows:
        recipe, arch = self._recipe, self._work.spec.arch
        has_reference = needs_reference(recipe) and self._engine is not None
        # The sampler's routes, the old and the reference policy's, and the old log-probs that router shift needs.
        route_bytes = 1 + (arch.experts > 256) + 2 + 2 * has_reference + 4 * bool(recipe.router.shift_coef)
        by_token = _TOKEN_BYTES + arch.moe_layers * arch.top_k * route_bytes * (self._engine is not None)
        by_token += 12 * recipe.distill.top_k * (self._work.teacher is not None)
        slack = _SLACK if self._placement.layout.expert == 1 else 2 * _SLACK
        rows = {
            "activations": rank.activations,
            "routes and tokens": by_token * self._step_tokens / self._placement.layout.data,
            "reference model": rank.trained_weights * (has_reference and self._on_gpu),
            "overhead": slack * rank.activations + _ROUNDED_BLOCKS * self._on_gpu,
        }
        return _sum(self._resting(rank), rows)

    def _vllm_cache(self) -> int | None:
        return vllm_command.kv_cache_bytes(self._work.spec.arch, self._recipe, self._placement, self._work.max_length)

    def _sampler(self, is_sampling: bool) -> Rows:
        """On one GPU."""
        if not self._samples_here:
            return {}
        weights = memory.weight_bytes(self._work.spec, self._recipe, self._placement)
        if self._engine != "vllm":
            sequences = min(self._placement.concurrency, self._step_tokens // self._work.max_length)
            return {"sampler weights": weights, "KV cache": sequences * self._sequence_bytes * is_sampling}
        return {
            "sampler weights": weights,
            "KV cache": self._vllm_cache() or self._sequence_bytes,
            "overhead": _VLLM_WORKSPACE * self._on_gpu,
        }

    def _teacher(self) -> Rows:
        teacher = self._work.teacher
        assert teacher is not None
        cache = vllm_command.teacher_cache_bytes(teacher.cached_values, self._placement, self._work.max_length)
        weights = teacher.parameters * getattr(torch, self._placement.dtype).itemsize
        return {"teacher": weights + cache, "overhead": _VLLM_WORKSPACE * self._on_gpu}

    def _always_on_host(self) -> Rows:
        recipe, arch, layout = self._recipe, self._work.spec.arch, self._placement.layout
        # A server is two processes, and one for each GPU if it has several. The collector is one more.
        servers = sum(2 + len(gpus) * (len(gpus) > 1) for gpus in self._local_servers)
        processes = len(self._local_ranks) + servers + (self._engine == "vllm") + 2 * (self._work.teacher is not None)
        rows: Rows = {"overhead": (processes + 1) * _HOST_PROCESS[self._placement.device]}
        if recipe.offload.optimizer:
            rows |= self._over_ranks([{"optimizer": rank.optimizer} for rank in self._stages])
        if self._engine is None:
            return rows
        if needs_reference(recipe):
            rows |= self._over_ranks([{"reference model": rank.trained_weights} for rank in self._stages])
        repeats = layout.tensor * layout.pipeline
        routes = (_TOKEN_BYTES + arch.moe_layers * arch.top_k) * (_HOST_COPIES + repeats + recipe.rollout.max_staleness)
        anchors = 4 * arch.moe_layers * arch.experts * repeats * bool(recipe.router.kl_coef)
        anchors *= 1 + self._on_gpu  # torch rounds pinned buffers up to a power of two
        return rows | {"routes and tokens": (routes + anchors) * self._step_tokens}

    def _still_writing(self) -> Rows:
        return self._saving() if self._recipe.checkpoint.background else {}

    def _saving(self) -> Rows:
        """Of the ranks that hold the same weights, one copies them and gathers their optimizer state."""
        return {"checkpoint buffers": min(self._checkpoint_bytes(), sum(self._resuming().values()))}

    def _resuming(self) -> Rows:
        """To load a checkpoint, every rank holds the optimizer's state for all of the weights that it trains."""
        copies_frozen = not self._recipe.lora.rank and (self._placement.device == "cuda" or self._is_time_shared)
        saved = [rank.weights if copies_frozen else rank.trained_weights for rank in self._stages]
        by_stage = [3 * rank.gradients + own for rank, own in zip(self._stages, saved, strict=True)]
        return self._over_ranks([{"checkpoint buffers": size} for size in by_stage])

    def _disk(self) -> float:
        """The model's own files in 16 bits, the kept checkpoints and one being written, the export, any reference."""
        recipe, spec, size = self._recipe, self._work.spec, getattr(torch, self._placement.dtype).itemsize
        copies = 2 * (not recipe.model.starts_random) + size * (1 + stores_reference(recipe))
        checkpoints = recipe.checkpoint.keep + 1 + bool(recipe.promotion.validation)
        return copies * spec.parameters + checkpoints * self._checkpoint_bytes()

    def _checkpoint_bytes(self) -> int:
        recipe, spec, size = self._recipe, self._work.spec, getattr(torch, self._placement.dtype).itemsize
        trained = sum(math.prod(entry.shape) for entry in spec.trained(recipe))
        return 12 * trained + size * (trained if recipe.lora.rank else spec.parameters)


def _sum(*parts: Rows) -> Rows:
    total: Counter[str] = Counter()
    for rows in parts:
        total.update(rows)
    return {name: size for name, size in total.items() if size}
