"""What a whole job needs of each card, of host memory and of the disk."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Self

import psutil
import torch

from moerl.config.job import Placement
from moerl.config.schema import Recipe
from moerl.models.spec import ModelSpec
from moerl.models.teacher import TeacherSize
from moerl.planning.placement import place, without_servers
from moerl.planning.trainer_memory import RankMemory
from moerl.rollout import vllm_server

GIB = 2**30
# Allowances for what is not a tensor of a known shape. Those for a GPU are unmeasured.
_CUDA_PROCESS, _VLLM_WORKSPACE = 2 * GIB, 3 * GIB
_HOST_PROCESS = {"cpu": GIB * 3 // 4, "cuda": 3 * GIB}
_SLACK = 0.25
"""Of the activations, for unevenly loaded experts and a fragmented allocator."""
_TOKEN_BYTES, _HOST_COPIES = 56, 4  # a token's ids and log-probs; and copies of a step on its way to the ranks

Rows = dict[str, float]


@dataclass(frozen=True)
class Machine:
    gpus: int
    gpu_bytes: float
    host_bytes: float

    @classmethod
    def here(cls) -> Self:
        cards = [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]
        return cls(len(cards), min(cards, default=0), psutil.virtual_memory().total)


@dataclass(frozen=True)
class Workload:
    spec: ModelSpec
    max_length: int
    """Every sequence is taken to be this long."""
    teacher: TeacherSize | None = None
    is_supervised: bool = False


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

    @property
    def overfull(self) -> list[Phase]:
        return [phase for phase in self.phases if phase.total > phase.limit]

    def peak_bytes(self, on_gpu: bool) -> float:
        return max((phase.total for phase in self.phases if phase.on_gpu == on_gpu), default=0)


def make_plan(recipe: Recipe, work: Workload, machine: Machine, launched_ranks: int | None = None) -> Plan:
    placed = without_servers(recipe) if work.is_supervised else recipe
    return _Planner(recipe, work, machine, place(placed, work.spec.arch, machine.gpus, launched_ranks)).plan()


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
        self._stages = [RankMemory(work.spec, recipe, placement, stage, tokens) for stage in range(layout.pipeline)]
        self._per_stage = layout.ranks // layout.pipeline
        self._takes_turns = placement.takes_turns
        # Host memory is the first node's, which is the fullest.
        self._local_ranks = placement.ranks_on(0)
        self._local_servers = [cards for cards in placement.servers if placement.node_of(cards[0]) == 0]
        self._sequence_bytes = vllm_server.sequence_cache_bytes(work.spec.arch, recipe, placement, work.max_length)

    def plan(self) -> Plan:
        phases = [*self._gpu_phases(), *self._host_phases()] if self._on_gpu else self._cpu_phases()
        cached = None
        if self._placement.servers:
            spare = next(phase.limit - phase.total for phase in phases if phase.title.endswith("sampling"))
            cache = self._vllm_cache() or max(0, self._sequence_bytes + spare)
            cached = int(cache // self._sequence_bytes) * len(self._placement.servers)
        return Plan(self._placement, phases, self._disk(), cached)

    def _gpu_phases(self) -> list[Phase]:
        placement, card, first = self._placement, self._machine.gpu_bytes, self._stages[0]
        teacher_shares = self._work.teacher is not None and placement.teacher_gpu == 0
        teacher = self._teacher() if teacher_shares else {}
        beside = self._sampler(is_sampling=False) if placement.sampler_shares_device else {}
        if self._takes_turns:
            beside = {"overhead": _CUDA_PROCESS}
        sampling_cards = placement.server_cards or [0]
        training = [
            _sum(self._training(own), beside if stage * self._per_stage in sampling_cards else {})
            for stage, own in enumerate(self._stages)
        ]
        training[0] = _sum(training[0], teacher)
        stage = max(range(len(training)), key=lambda index: sum(training[index].values()))
        phases = [Phase(f"GPU {stage * self._per_stage}, training", True, training[stage], card)]
        if self._samples_here:
            stays = placement.sampler_shares_device and not self._takes_turns
            rows = _sum(self._sampler(is_sampling=True), teacher, self._resting(first) if stays else {})
            fills_card = self._engine == "vllm" and self._vllm_cache() is None
            if self._takes_turns and not fills_card:
                rows["overhead"] += _CUDA_PROCESS
            limit = card * (vllm_server.CARD_SHARE if fills_card else 1)
            phases.append(Phase(f"GPU {sampling_cards[0]}, sampling", True, rows, limit))
        if self._work.teacher and not teacher_shares:
            limit = card * vllm_server.CARD_SHARE
            phases.append(Phase(f"GPU {placement.teacher_gpu}, teaching", True, self._teacher(), limit))
        return phases

    def _host_phases(self) -> list[Phase]:
        by_stage = [{"waiting trainer": rank.weights + self._optimizer_on_device(rank)} for rank in self._stages]
        stepping = _sum(self._over_ranks(by_stage) if self._takes_turns else {}, self._still_writing())
        return [
            Phase(f"host, {title}", False, _sum(self._always_on_host(), rows), self._machine.host_bytes)
            for title, rows in (("stepping", stepping), ("checkpoint", self._checkpoint()))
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
            "training": (training, idle, self._still_writing()),
            **({"sampling": (resting, sampling, self._still_writing())} if self._samples_here else {}),
            "checkpoint": (resting, idle, self._checkpoint()),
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
        rows = {"weights": rank.weights, "gradients": rank.gradients, "optimizer": self._optimizer_on_device(rank)}
        return rows | {"overhead": _CUDA_PROCESS * self._on_gpu}

    def _training(self, rank: RankMemory) -> Rows:
        recipe, arch = self._recipe, self._work.spec.arch
        has_reference = recipe.needs_reference and self._engine is not None
        # The sampler's routes, the old and the reference policy's, and the old log-probs that router shift needs.
        route_bytes = 1 + (arch.experts > 256) + 2 + 2 * has_reference + 4 * bool(recipe.router.shift_coef)
        by_token = _TOKEN_BYTES + arch.moe_layers * arch.top_k * route_bytes * (self._engine is not None)
        by_token += 12 * recipe.distill.top_k * (self._work.teacher is not None)
        rows = {
            "activations": rank.activations,
            "routes and tokens": by_token * self._step_tokens / self._placement.layout.data,
            "reference model": rank.trained_weights * (has_reference and self._on_gpu),
            "overhead": _SLACK * rank.activations,
        }
        return _sum(self._resting(rank), rows)

    def _vllm_cache(self) -> int | None:
        return vllm_server.kv_cache_bytes(self._work.spec.arch, self._recipe, self._placement, self._work.max_length)

    def _sampler(self, is_sampling: bool) -> Rows:
        """On one card."""
        rollout, spec = self._recipe.rollout, self._work.spec
        if not self._samples_here:
            return {}
        weights = spec.parameters * getattr(torch, self._placement.sampler_dtype).itemsize
        if self._engine != "vllm":
            cache = min(rollout.max_concurrent, self._step_tokens // self._work.max_length) * self._sequence_bytes
            return {"sampler weights": weights, "KV cache": cache * is_sampling}
        if rollout.quantization:
            rounded, shapes = (
                spec.quantised_names(),
                (item for own in spec.weights for item in own.in_memory.shapes.items()),
            )
            weights -= sum(math.prod(shape) for name, shape in shapes if name in rounded) * (
                weights // spec.parameters - 1
            )
        return {
            "sampler weights": weights / self._recipe.cluster.rollout_tensor,
            "KV cache": self._vllm_cache() or self._sequence_bytes,
            "overhead": _VLLM_WORKSPACE * self._on_gpu,
        }

    def _teacher(self) -> Rows:
        teacher = self._work.teacher
        assert teacher is not None
        cache = vllm_server.teacher_cache_bytes(teacher.cached_values, self._placement, self._work.max_length)
        weights = teacher.parameters * getattr(torch, self._placement.dtype).itemsize
        return {"teacher": weights + cache, "overhead": _VLLM_WORKSPACE * self._on_gpu}

    def _always_on_host(self) -> Rows:
        recipe, arch, layout = self._recipe, self._work.spec.arch, self._placement.layout
        # A server is two processes, and one for each card if it has several. The collector is one more.
        servers = sum(2 + len(cards) * (len(cards) > 1) for cards in self._local_servers)
        processes = len(self._local_ranks) + servers + (self._engine == "vllm") + 2 * (self._work.teacher is not None)
        rows: Rows = {"overhead": (processes + 1) * _HOST_PROCESS[self._placement.device]}
        if recipe.offload.optimizer:
            rows |= self._over_ranks([{"optimizer": rank.optimizer} for rank in self._stages])
        if self._engine is None:
            return rows
        if recipe.needs_reference:
            rows |= self._over_ranks([{"reference model": rank.trained_weights} for rank in self._stages])
        repeats = layout.tensor * layout.pipeline
        routes = (_TOKEN_BYTES + arch.moe_layers * arch.top_k) * (_HOST_COPIES + repeats + recipe.rollout.max_staleness)
        anchors = 4 * arch.moe_layers * arch.experts * repeats * bool(recipe.router.kl_coef)
        return rows | {"routes and tokens": (routes + anchors) * self._step_tokens}

    def _still_writing(self) -> Rows:
        return self._checkpoint() if self._recipe.checkpoint.background else {}

    def _checkpoint(self) -> Rows:
        """To load one, every rank holds the optimizer's state for all of the weights that it trains."""
        copies_frozen = not self._recipe.lora.rank and (self._placement.device == "cuda" or self._takes_turns)
        saved = [rank.weights if copies_frozen else rank.trained_weights for rank in self._stages]
        by_stage = [3 * rank.gradients + own for rank, own in zip(self._stages, saved, strict=True)]
        return self._over_ranks([{"checkpoint buffers": size} for size in by_stage])

    def _disk(self) -> float:
        """The model's own files in 16 bits, the kept checkpoints and one being written, the export, any reference."""
        recipe, spec, size = self._recipe, self._work.spec, getattr(torch, self._placement.dtype).itemsize
        trained = sum(math.prod(entry.shape) for entry in spec.trained(recipe))
        checkpoint = 12 * trained + size * (trained if recipe.lora.rank else spec.parameters)
        copies = 2 * (not recipe.model.starts_random) + size * (1 + recipe.stores_reference)
        return copies * spec.parameters + (recipe.checkpoint.keep + 1 + bool(recipe.promotion.validation)) * checkpoint


def _sum(*parts: Rows) -> Rows:
    total: Counter[str] = Counter()
    for rows in parts:
        total.update(rows)
    return {name: size for name, size in total.items() if size}
