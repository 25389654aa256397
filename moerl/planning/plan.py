"""The memory plan: what a whole job needs of each GPU and of host memory."""

import itertools
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import psutil
import torch

from moerl.config.schema import Recipe
from moerl.inference import in_process_memory, kv_cache, vllm_command
from moerl.models.spec import ModelSpec, TeacherSize
from moerl.objectives.loss import needs_reference
from moerl.planning import disk, memory, rollouts
from moerl.planning.memory import FULLEST, GIB, VLLM_WORKSPACE, RankMemory
from moerl.planning.placement import place, without_servers
from moerl.runtime.job import Placement
from moerl.runtime.machine import memory_limit

H100_BYTES = 79 * GIB
"""What CUDA can allocate of an 80 GB H100, rounded down."""
# Allowances for what is not a tensor of a known shape. Those for a GPU are unmeasured.
_CUDA_PROCESS = 2 * GIB
_HOST_PROCESS = {"cpu": GIB * 3 // 4, "cuda": 3 * GIB}
_EPISODE_WORKER = GIB // 4  # Python with an HTTP client, before whatever the user's code loads
_RANK_CONTEXT: dict[str, float] = {"overhead": _CUDA_PROCESS}
"""What a rank holds of its GPU outside torch's allocator."""
_SLACK = 0.25
"""The fraction of the activations added for a fragmented allocator, and again under EP for unevenly loaded experts."""
_ROUNDED_BLOCKS = GIB
"""What torch's allocator reserves on a GPU and cannot reuse, however small the activations."""
_RESIDENT_OPTIMIZER_SHARE = 1 / 3
"""The most of vLLM's cache that the adapters' Adam state may take, to be spared offloading in every step."""

Rows = dict[str, float]
"""Bytes by what they hold: one column of the table that `moerl plan` prints."""


@dataclass(frozen=True)
class Machine:
    """The resources of one node: its number of GPUs, the memory of each, and its host memory."""

    gpus: int
    gpu_bytes: float
    host_bytes: float

    @classmethod
    def here(cls) -> Self:
        """This machine, with its smallest GPU's memory and within any cgroup limit on its RAM."""
        gpus = [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]
        return cls(len(gpus), min(gpus, default=0), min(psutil.virtual_memory().total, memory_limit()))


@dataclass(frozen=True)
class Workload:
    """What a plan needs to know beside the recipe: the models, the length of a sequence and the kind of job."""

    spec: ModelSpec
    max_length: int
    """The tokens of a prompt with its response. Every sequence is taken to be this long."""
    teacher: TeacherSize | None = None
    is_supervised: bool = False
    """Whether the job is SFT, which has no sampler."""
    only_samples: bool = False
    """Whether the job never trains, like an evaluation, whose weights come from files."""
    eval_length: int = 0
    """The tokens of a held-out prompt with its response. Only the sampler holds those."""

    @property
    def served_length(self) -> int:
        """The tokens of the longest sequence in the sampler."""
        return max(self.max_length, self.eval_length)


@dataclass(frozen=True)
class Phase:
    """The contents of one GPU, or of host memory, at its fullest during part of a step."""

    title: str
    on_gpu: bool
    rows: Rows
    limit: float

    @property
    def total(self) -> float:
        return sum(self.rows.values())


@dataclass(frozen=True)
class Plan:
    """A job's placement, with the memory that each phase needs."""

    placement: Placement
    phases: list[Phase]
    cached_sequences: int | None
    """How many of the longest sequences the job's vLLM servers can hold at once, or None if it starts none."""
    trainer_bytes: float
    """The most that the fullest rank's allocator reserves on its GPU, apart from the in-process engine's cache."""

    @property
    def overfull(self) -> list[Phase]:
        """The phases that need more than their limit. The job fits if there is none."""
        return [phase for phase in self.phases if phase.total > phase.limit]

    def peak_bytes(self, on_gpu: bool) -> float:
        return max((phase.total for phase in self.phases if phase.on_gpu == on_gpu), default=0)


def make_plan(recipe: Recipe, work: Workload, machine: Machine, launched_ranks: int | None = None) -> Plan:
    """Place a job and estimate its needs.

    Under offload.trainer=auto, a colocated job is time-shared if a GPU overflows or it only samples.
    """
    placed = without_servers(recipe) if work.is_supervised else recipe
    placement = place(placed, work.spec.arch, machine.gpus, launched_ranks)
    if recipe.train.recompute == "auto":  # the sampler is served first, and what it leaves is spent on activations
        placement = placement.model_copy(update={"recomputed": 1.0})
    is_colocated = placement.device == "cuda" and placement.sampler_shares_device and placement.servers
    may_time_share = is_colocated and recipe.offload.trainer == "auto"
    plan = _Planner(recipe, work, machine, placement).plan(may_offload_activations=not may_time_share)
    if may_time_share and (work.only_samples or any(phase.on_gpu for phase in plan.overfull)):
        return _Planner(recipe, work, machine, placement.model_copy(update={"time_shared": True})).plan()
    return plan


class _Planner:
    """The estimator for one placement. Most methods return the `Rows` of one part of the job."""

    def __init__(self, recipe: Recipe, work: Workload, machine: Machine, placement: Placement) -> None:
        self._recipe, self._work, self._machine, self._placement = recipe, work, machine, placement
        self._engine = None if work.is_supervised else recipe.rollout.engine
        self._samples_here = self._engine is not None and not recipe.rollout.servers
        self._on_gpu, layout = placement.device == "cuda", placement.layout
        if work.is_supervised:
            sequences, updates = recipe.sft.batch_size, 1
        else:
            sequences = recipe.rollout.prompts_per_step * recipe.rollout.group_size * _most_segments(recipe)
            updates = recipe.train.updates_per_step
        self._step_tokens = sequences * work.max_length
        per_rank = math.ceil(sequences / updates / layout.data)
        if recipe.warm_start.max_updates:
            per_rank = max(per_rank, recipe.warm_start.batch_size)
        tokens = min(recipe.train.max_tokens_per_microbatch, per_rank * work.max_length)
        self._stages = [
            RankMemory(work.spec, recipe, placement, stage, tokens, per_rank) for stage in range(layout.pipeline)
        ]
        self._per_stage = layout.ranks // layout.pipeline
        self._itemsize = getattr(torch, placement.dtype).itemsize
        # Host memory is the first node's, which is the fullest.
        self._local_ranks = placement.ranks_on(0)
        self._local_servers = [gpus for gpus in placement.servers if placement.node_of(gpus[0]) == 0]
        # A server must hold an evaluation's longest sequence, but its concurrency is chosen for the usual work.
        arch, usual = work.spec.arch, work.served_length if work.only_samples else work.max_length
        self._paging = kv_cache.sampler_paging(arch, recipe, placement, usual)
        self._longest_paging = kv_cache.sampler_paging(arch, recipe, placement, work.served_length)
        self._lengths = [(work.max_length, False), *([(work.eval_length, True)] * (work.eval_length > work.max_length))]
        self._row_bytes = max(in_process_memory.row_bytes(arch, recipe, placement, *each) for each in self._lengths)

    def plan(self, may_offload_activations: bool = True) -> Plan:
        if self._on_gpu and self._samples_here:
            self._size_sampler()
        is_free = self._recipe.offload.activations == "auto" and may_offload_activations
        if is_free and self._on_gpu and self._placement.recomputed:
            self._offload_activations_if_needed()
        if self._recipe.train.recompute == "auto":
            self._recompute_what_does_not_fit()
        phases = [*self._gpu_phases(), *self._host_phases()] if self._on_gpu else self._cpu_phases()
        servers = len(self._placement.servers)
        cached = self._paging.longest_in(self._cache_bytes()) * servers if servers else None
        return Plan(self._placement, phases, cached, self._trainer_peak() if self._on_gpu else 0.0)

    def _decide(self, **settings: Any) -> None:
        """Record settings that depend on memory in the placement."""
        self._placement = self._placement.model_copy(update=settings)

    def _decide_activations(self, **settings: Any) -> None:
        self._decide(**settings)
        self._stages = [replace(rank, placement=self._placement) for rank in self._stages]

    def _training_phase(self) -> Phase:
        return self._trainer_phase("training", self._training) if self._on_gpu else self._cpu_phases()[0]

    def _offload_activations_if_needed(self) -> None:
        """Offload them from a GPU that is too full, unless it can hold them after all and host memory cannot."""
        if (phase := self._training_phase()).total > FULLEST * phase.limit:
            self._decide_activations(offloads_activations=True)
            if phase.total <= phase.limit and any(host.total > host.limit for host in self._host_phases()):
                self._decide_activations(offloads_activations=False)

    def _recompute_what_does_not_fit(self) -> None:
        """Go from recomputing every block to the fewest that leave the memory no fuller than `FULLEST`."""
        phase, ranks = self._training_phase(), 1 if self._on_gpu else len(self._local_ranks)
        room = max(0, FULLEST * phase.limit - phase.total) / ranks / (1 + self._slack)
        blocks = max(rank.blocks for rank in self._stages)

        def fits(count: int) -> bool:
            return all(rank.activations_with(count / blocks) <= rank.activations + room for rank in self._stages)

        self._decide_activations(recomputed=0.0 if fits(0) else bisect_left(range(blocks), True, key=fits) / blocks)

    @property
    def _slack(self) -> float:
        return _SLACK if self._placement.layout.expert == 1 else 2 * _SLACK

    def _size_sampler(self) -> None:
        """Give the sampler what the trainer leaves of the GPU."""
        recipe, spec, is_auto = self._recipe, self._work.spec, self._recipe.rollout.max_concurrent == "auto"
        if self._engine != "vllm":
            if is_auto:
                room = (self._sampler(is_sampling=True)["KV cache"] + self._cache_headroom()) // self._row_bytes
                self._decide(concurrency=max(recipe.min_concurrency, min(self._placement.concurrency, int(room))))
            return
        receiving = memory.receiving_bytes(spec, recipe, self._placement)
        share = memory.vllm_share(self._machine.gpu_bytes, _CUDA_PROCESS if self._placement.time_shared else receiving)
        self._decide(vllm_share=share, max_kv_cache_bytes=memory.LEAST_RESIDENT_CACHE)
        if (cache := self._vllm_cache()) is not None:
            self._decide(
                max_kv_cache_bytes=max(self._placement.max_kv_cache_bytes, int(cache + self._cache_headroom()))
            )
        elif self._placement.time_shared and recipe.lora.rank and not self._work.only_samples:
            state = max(map(self._optimizer_on_device, self._stages))
            if 0 < state <= _RESIDENT_OPTIMIZER_SHARE * self._cache_bytes():
                share = memory.vllm_share(self._machine.gpu_bytes, _CUDA_PROCESS + state)
                self._decide(optimizer_stays=True, vllm_share=share)
        if is_auto:
            self._decide(
                concurrency=memory.vllm_concurrency(recipe, self._placement, self._paging, self._cache_bytes())
            )

    def _cache_headroom(self) -> float:
        """The bytes by which the KV cache could grow."""
        return min(FULLEST * phase.limit - phase.total for phase in self._gpu_phases() if "KV cache" in phase.rows)

    def _cache_bytes(self) -> float:
        """The size of one server's KV cache: what it is given, or what it is expected to take."""
        if (cache := self._vllm_cache()) is not None:
            return cache
        sampling = self._sampling_phase()
        return sampling.rows["KV cache"] + sampling.limit - sampling.total

    def _gpu_phases(self) -> list[Phase]:
        phases = [self._training_phase()]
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
        """The phase in which each rank holds `held(rank)`, on the fullest GPU among the PP stages' first ranks."""
        beside = self._sampler(is_sampling=False) if self._placement.sampler_shares_device else {}
        if self._placement.time_shared:
            beside = {"overhead": _CUDA_PROCESS}
        sampling_gpus = self._placement.server_gpus or [0]
        by_gpu = {
            gpu: _merge(held(rank), _RANK_CONTEXT, beside if gpu in sampling_gpus else {})
            for gpu, rank in zip(itertools.count(0, self._per_stage), self._stages)
        }
        by_gpu[0] = _merge(by_gpu[0], self._teacher_beside())
        gpu = max(by_gpu, key=lambda index: _total(by_gpu[index]))
        return Phase(f"GPU {gpu}, {title}", True, by_gpu[gpu], self._machine.gpu_bytes)

    def _sampling_phase(self) -> Phase:
        placement, limit = self._placement, self._machine.gpu_bytes
        rows = _merge(self._sampler(is_sampling=True), self._teacher_beside())
        if self._engine == "vllm" and self._vllm_cache() is None:
            limit *= placement.vllm_share  # which leaves out what an offloaded trainer still holds
        elif placement.sampler_shares_device:
            rows = _merge(rows, self._between_steps(), _RANK_CONTEXT)
        return Phase(f"GPU {(placement.server_gpus or [0])[0]}, sampling", True, rows, limit)

    def _syncing_phase(self) -> Phase:
        sampler = self._sampler(is_sampling=False) if self._placement.sampler_shares_device else {}
        if self._placement.time_shared:  # its cache returns afterwards
            del sampler["KV cache"]
        rows = _merge(self._syncing(), _RANK_CONTEXT, sampler, self._teacher_beside())
        return Phase("GPU 0, syncing", True, rows, self._machine.gpu_bytes)

    def _trainer_peak(self) -> float:
        engine = self._sampler(is_sampling=False) if self._engine == "transformers" else {}
        peaks = [_merge(self._training(self._stages[0]), engine), _merge(self._syncing(), engine)]
        for rank in self._stages:
            peaks += [self._loading(rank), self._training(rank)]
        return max(map(_total, peaks))

    def _host_phases(self) -> list[Phase]:
        """The phases of host memory in a job on GPUs."""
        return [self._host_phase("stepping", self._always_on_host(), self._offloaded())]

    def _cpu_phases(self) -> list[Phase]:
        """The phases without GPUs: ranks and servers share host memory, where the reference weights already are."""
        teacher, always = self._teacher(), self._always_on_host()
        training, resting = self._over_ranks(self._training), self._over_ranks(self._resting)
        copies = sum(map(len, self._local_servers)) or 1
        idle, sampling = (_merge(*[self._sampler(is_sampling)] * copies) for is_sampling in (False, True))
        by_title: dict[str, list[Rows]] = {"training": [training, idle, self._offloaded()]}
        if self._samples_here:
            by_title["sampling"] = [resting, sampling]
        return [self._host_phase(title, *parts, teacher, always) for title, parts in by_title.items()]

    def _host_phase(self, title: str, *parts: Rows) -> Phase:
        return Phase(f"host, {title}", False, _merge(*parts), self._machine.host_bytes)

    def _over_ranks(self, held: Callable[[RankMemory], Rows]) -> Rows:
        """Add up `held(rank)` over the first node's ranks."""
        return _merge(*(held(self._stages[rank // self._per_stage]) for rank in self._local_ranks))

    def _optimizer_on_device(self, rank: RankMemory) -> float:
        return 0 if self._recipe.offload.optimizer else rank.optimizer

    def _resting(self, rank: RankMemory) -> Rows:
        """What a rank holds whenever it is not offloaded."""
        return {"weights": rank.weights, "gradients": rank.gradients, "optimizer": self._optimizer_on_device(rank)}

    def _between_steps(self) -> Rows:
        """What the first rank keeps on its GPU between steps."""
        first = self._stages[0]
        if self._work.only_samples:
            return {}
        if not self._placement.time_shared:
            return self._resting(first)
        return {"optimizer": first.optimizer if self._placement.optimizer_stays else 0}

    def _offloaded(self) -> Rows:
        """The pinned host buffers to which a time-shared trainer is offloaded. They last the run."""
        if not self._placement.time_shared:
            return {}
        if self._placement.optimizer_stays:
            return self._over_ranks(lambda rank: {"waiting trainer": rank.weights})
        return self._over_ranks(lambda rank: {"waiting trainer": rank.weights + self._optimizer_on_device(rank)})

    def _loading(self, rank: RankMemory) -> Rows:
        return _merge(self._resting(rank), {"buffers": rank.loading})

    def _syncing(self) -> Rows:
        """What the first rank holds in a weight sync. It gathers each weight, and packs a chunk while one is sent."""
        if self._engine is None:
            return {}
        spec, recipe, placement = self._work.spec, self._recipe, self._placement
        # The last weight, the next one, and what that is merged or gathered from.
        gathering = 3 * memory.largest_weight_bytes(spec, placement)
        transports = 2 if placement.sampler_shares_device and len(placement.servers) > 1 else 1  # CUDA IPC and NCCL
        chunks = 2 * transports * memory.chunk_bytes(spec, recipe, placement) if self._engine == "vllm" else 0
        return _merge(self._between_steps(), {"buffers": gathering + chunks})

    def _teacher_beside(self) -> Rows:
        """What the teacher holds of the first GPU, if it shares that."""
        return self._teacher() if self._placement.teacher_gpu == 0 else {}

    def _training(self, rank: RankMemory) -> Rows:
        """What a rank holds at the peak of an update."""
        recipe = self._recipe
        has_reference = needs_reference(recipe) and self._engine is not None
        token_bytes = rollouts.PACKED_BYTES + 8  # with the old and the initial log-prob. Routes wait on the host
        if self._engine is not None:  # the sampler's ids and log-probs, and the old and the initial policy's
            token_bytes += 16 * recipe.mismatch.top_logprobs
        if self._work.teacher:
            token_bytes += 12 * recipe.distill.top_k
        rows = {
            "activations": rank.activations,
            "routes and tokens": token_bytes * self._step_tokens / self._placement.layout.data,
            "reference model": rank.trained_weights if has_reference and self._on_gpu else 0,
            "overhead": self._slack * rank.activations + (_ROUNDED_BLOCKS if self._on_gpu else 0),
        }
        return _merge(self._resting(rank), rows)

    def _vllm_cache(self) -> int | None:
        """The bytes of vLLM's KV cache, or None where vLLM sizes that itself."""
        return kv_cache.kv_cache_bytes(self._work.spec.arch, self._recipe, self._placement, self._work.served_length)

    def _sampler(self, is_sampling: bool) -> Rows:
        """What the sampler holds on one of its GPUs."""
        if not self._samples_here:
            return {}
        weights = memory.sampler_weight_bytes(self._work.spec, self._recipe, self._placement)
        if self._engine != "vllm":
            at_once = max(self._step_tokens // self._work.max_length, self._recipe.min_concurrency)
            sequences = min(self._placement.concurrency, at_once)
            if not is_sampling:
                return {"sampler weights": weights, "KV cache": 0}
            job = self._work.spec, self._recipe, self._placement
            prefill = max(in_process_memory.prefill_bytes(*job, sequences, *each) for each in self._lengths)
            return {"sampler weights": weights, "KV cache": sequences * self._row_bytes, "overhead": prefill}
        cache = self._vllm_cache() or kv_cache.least_cache_bytes(self._longest_paging, self._recipe, self._placement)
        workspace = VLLM_WORKSPACE + memory.draft_logit_bytes(self._work.spec, self._recipe)
        return {"sampler weights": weights, "KV cache": cache, "overhead": workspace if self._on_gpu else 0}

    def _teacher(self) -> Rows:
        if (teacher := self._work.teacher) is None:
            return {}
        cache = kv_cache.teacher_cache_bytes(teacher, self._placement, self._work.max_length)
        weights = teacher.parameters * self._itemsize
        return {"teacher": weights + cache, "overhead": VLLM_WORKSPACE if self._on_gpu else 0}

    def _always_on_host(self) -> Rows:
        """What host memory holds in every phase."""
        recipe = self._recipe
        rows: Rows = {"overhead": self._local_processes() * _HOST_PROCESS[self._placement.device]}
        rows["checkpoint buffers"] = len(self._local_ranks) * disk.checkpoint_buffer_bytes(self._work.spec)
        if recipe.offload.optimizer:
            rows |= self._over_ranks(lambda rank: {"optimizer": rank.optimizer})
        rows |= self._over_ranks(lambda rank: {"activations": rank.offloaded_activations})
        if self._engine is None:
            return rows
        if recipe.environments:
            rows["episode workers"] = (
                min(recipe.reward.worker_count, recipe.environment.max_concurrent) * _EPISODE_WORKER
            )
        if needs_reference(recipe):
            rows |= self._over_ranks(lambda rank: {"reference model": rank.trained_weights})
        length = self._work.max_length
        held = rollouts.host_bytes(recipe, self._work.spec.arch, self._placement, self._step_tokens // length, length)
        return rows | {"routes and tokens": held}

    def _local_processes(self) -> int:
        """The number of processes on the first node. A server is two, and one for each GPU if it has several."""
        servers = sum(2 + len(gpus) if len(gpus) > 1 else 2 for gpus in self._local_servers)
        collector = 1 if self._engine == "vllm" else 0
        teacher = 2 if self._work.teacher else 0
        return len(self._local_ranks) + servers + collector + teacher + 1  # and the supervisor


def _most_segments(recipe: Recipe) -> int:
    """The most sequences that one training episode can become. Only an agent makes several, each with a turn."""
    environments = filter(None, map(recipe.environment_of, recipe.data.train_sources))
    return max((min(each.max_segments, each.max_turns) for each in environments if each.agent), default=1)


def _total(rows: Rows) -> float:
    return sum(rows.values())


def _merge(*parts: Rows) -> Rows:
    """Add up rows of the same name, and drop those that are empty."""
    total: Counter[str] = Counter()
    for rows in parts:
        total.update(rows)
    return {name: size for name, size in total.items() if size}
