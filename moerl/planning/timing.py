"""An estimate of a step's time from a roofline: each phase's FLOPs, bytes and launches, over fixed speeds.

Begin with `estimate_step`. It leaves out rewards, tools, a teacher, dynamic sampling's further rounds, evaluation and
checkpoints. None of the H100's speeds has been measured with moerl.
"""

import math
import os
from collections import Counter
from dataclasses import astuple, dataclass
from functools import cache, cached_property
from typing import Self, TypeGuard

import numpy as np
import torch
from scipy.special import ndtri

from moerl.config.schema import Recipe
from moerl.inference import kv_cache
from moerl.inference.weight_sync import resent_weights
from moerl.models.blocks import Block, Mlp, Moe
from moerl.models.blocks.base import FLOAT32
from moerl.models.decoder import EMBEDDING
from moerl.models.flops import ModelFlops
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Role
from moerl.objectives.loss import active_terms, needs_reference, skips_tied_groups
from moerl.planning import memory
from moerl.planning.memory import RankMemory
from moerl.planning.plan import Plan, Workload
from moerl.runtime.job import Placement

_LENGTH_SPREAD = 0.7
"""The standard deviation of the logarithm of a response's length."""
_POINTS = 64
"""How many lengths stand for a step's responses."""
_USUAL_SHARE = 1 / 4
"""The mean response as a share of the longest, where the user gives none."""
_USUAL_PROMPT = 256

# The host's seconds. They bound a pass from below, since the device can do nothing that has not been launched.
_TRAINED_BLOCK = 0.3e-3  # for a block's forward pass; its backward pass takes twice that
_IN_PROCESS_BLOCK = 0.6e-3
_VLLM_TOKEN = 20e-6
_SYNCED_CHUNK = 5e-3
_HOST_BANDWIDTH, _NODE_BANDWIDTH = 50e9, 200e9
"""The bytes a second at which Adam goes through host memory: for a rank, and for all of a node's."""


@dataclass(frozen=True)
class Speeds:
    """What one device sustains: a GPU, or the CPU cores of one process. Bandwidths are bytes a second."""

    flops: float
    """In training and prefilling, with the kernels between the matmuls."""
    memory: float
    link: float
    """To another device of its node."""
    network: float
    """To a device of another node."""
    host: float
    """To or from pinned host memory."""
    decoded_block: float
    """The seconds that vLLM takes for a block however small the batch."""

    @classmethod
    def of(cls, placement: Placement, processes: int) -> Self:
        """An H100's speeds, or on a CPU the share of this machine's cores that falls to one of `processes`."""
        if placement.device == "cuda":
            return cls(200e12, 3.0e12, 300e9, 25e9, 25e9, 25e-6)
        on_a_node = processes / (placement.node_of(processes - 1) + 1)
        cores = len(os.sched_getaffinity(0)) / on_a_node
        bandwidth = min(8e9 * cores, _NODE_BANDWIDTH / on_a_node)
        return cls(25e9 * cores, bandwidth, 2e9, 1e9, bandwidth, _IN_PROCESS_BLOCK)


@dataclass(frozen=True)
class Lengths:
    """A step's mean lengths in tokens, and the share of its groups that are tied."""

    prompt: float
    response: float
    tied: float = 0.0

    @classmethod
    def expected(cls, recipe: Recipe, work: Workload, response: int | None = None) -> Self:
        """The lengths to plan with before any is known, apart from the mean `response` if the user gives it."""
        if work.is_supervised:
            return cls(0, work.max_length * _USUAL_SHARE)
        longest = recipe.rollout.max_new_tokens
        prompt = max(0, min(_USUAL_PROMPT, work.max_length - longest))
        return cls(prompt, response or math.ceil(longest * _USUAL_SHARE))


@dataclass(frozen=True)
class StepTime:
    """The seconds of a step's phases, as the metrics `time/collect`, `time/update` and `time/sync` count."""

    collect: float
    """The trainer's wait for its batch, which is the sampling less what overlaps the training."""
    update: float
    sync: float

    @property
    def total(self) -> float:
        return self.collect + self.update + self.sync

    def __str__(self) -> str:
        total, collect, update, sync = (f"{float(f'{seconds:.2g}'):,g} s" for seconds in (self.total, *astuple(self)))
        return f"{total} ({collect} waiting for rollouts, {update} updating and {sync} syncing)"


def estimate_step(recipe: Recipe, work: Workload, plan: Plan, lengths: Lengths) -> StepTime:
    """Estimate the time of a step of the planned job."""
    return _estimate(recipe, work, plan.placement, plan.cached_sequences, lengths)


def least_step_seconds(recipe: Recipe, work: Workload, placement: Placement, lengths: Lengths) -> float:
    """The estimate for a placement if memory were endless, which no plan for it can beat."""
    roomy = {"concurrency": recipe.rollout.prompts_per_step * recipe.rollout.group_size, "optimizer_stays": True}
    return _estimate(recipe, work, placement.model_copy(update=roomy), None, lengths).total


def _estimate(recipe: Recipe, work: Workload, placement: Placement, cached: int | None, lengths: Lengths) -> StepTime:
    training = Training(recipe, work, placement, lengths)
    if work.is_supervised:
        return StepTime(0, training.seconds(), 0)
    update, sync = training.seconds(), _sync_seconds(recipe, work.spec, placement, training)
    sampling = Sampling(recipe, work, placement, cached, lengths).seconds()
    if recipe.rollout.max_staleness and not placement.sampler_shares_device:
        sampling = max(0, sampling - update)
    return StepTime(sampling, update, sync)


@cache
def response_lengths(mean: float, longest: int, count: int) -> np.ndarray:
    """The lengths of `count` responses with this `mean`, in order: quantiles of a log-normal that is cut off."""
    shape = np.exp(_LENGTH_SPREAD * ndtri((np.arange(count) + 0.5) / count))
    # Between the scales at which one more length reaches a bound, the mean is linear in the scale.
    scales = np.sort(np.concatenate([1 / shape, longest / shape]))
    sums, below = np.append(0, shape.cumsum()), np.searchsorted(shape, [1 / scales, longest / scales])
    means = (below[0] + scales * (sums[below[1]] - sums[below[0]]) + longest * (count - below[1])) / count
    return np.clip(shape * np.interp(mean, means, scales), 1, longest)


class Sampling:
    """The sampling of a step by its servers, or by the in-process engine.

    All responses advance together, so the batch shrinks as they end. Where more are left than a server's concurrency or
    its KV cache allows, they take turns.
    """

    def __init__(
        self, recipe: Recipe, work: Workload, placement: Placement, cached: int | None, lengths: Lengths
    ) -> None:
        """`cached` is how many of the longest sequences the servers' caches hold, if that is a limit."""
        self._recipe, self._work, self._placement, self._lengths = recipe, work, placement, lengths
        self._cached, self._is_vllm = cached, recipe.rollout.engine == "vllm"
        self._servers = len(placement.servers or recipe.rollout.servers) or 1
        self._tensor = recipe.cluster.rollout_tensor
        processes = self._servers * self._tensor if self._is_vllm else placement.layout.ranks
        self._speeds, self._flops = Speeds.of(placement, processes), ModelFlops(work.spec, recipe)
        self._itemsize = getattr(torch, placement.sampler_dtype).itemsize

    def seconds(self) -> float:
        rollout, prompt = self._recipe.rollout, self._lengths.prompt
        everyone = min(rollout.prompts_per_step * rollout.group_size, 2**14)  # further quantiles change little
        ends = response_lengths(self._lengths.response, rollout.max_new_tokens, everyone)
        groups = math.ceil(rollout.prompts_per_step / self._servers)
        responses = groups * rollout.group_size
        edges = np.linspace(0, ends[-1], _POINTS + 1)
        tokens, context = np.diff(edges), prompt + (edges[1:] + edges[:-1]) / 2
        unfinished = np.diff(np.minimum(edges[:, None], ends).mean(1)) / tokens
        running, room = np.maximum(1, responses * unfinished), self._room(context)

        def decoding(batch: np.ndarray) -> float:
            return float((tokens * running / batch * self.token_seconds(batch, context)).sum())

        prefill, to_the_last = groups * self._prefill_seconds(prompt), decoding(np.minimum(running, room))
        if not rollout.max_staleness:
            return prefill + to_the_last
        # Later steps' responses keep the batch full. Each sync empties the cache, and the longest must end in time.
        full, mean_context = np.minimum(responses, room), float(np.average(context, weights=running))
        again = float(np.interp(mean_context, context, full)) * self._prefill_seconds(mean_context)
        return prefill + again + max(decoding(full), to_the_last / (1 + rollout.max_staleness))

    def token_seconds(self, batch: np.ndarray, context: np.ndarray) -> np.ndarray:
        """The time in which a server adds one token to each of `batch` sequences of `context` tokens."""
        speeds, blocks = self._speeds, len(self._work.spec.arch.blocks)
        mixing = np.array([self._flops.mixing(1, round(tokens)) for tokens in context])
        arithmetic = batch * (self._flops.of_pass(1, 1, 0, with_gradients=False) + 2 * mixing) / self._tensor
        device = np.maximum(arithmetic / speeds.flops, self.token_bytes(batch, context) / speeds.memory)
        if self._is_vllm:
            return np.maximum(device + blocks * speeds.decoded_block, batch * _VLLM_TOKEN)
        on_gpu = self._placement.device == "cuda"  # which works while the host launches
        return np.maximum(device, blocks * _IN_PROCESS_BLOCK) if on_gpu else device + blocks * _IN_PROCESS_BLOCK

    def token_bytes(self, batch: np.ndarray, context: np.ndarray) -> np.ndarray:
        """What each of a server's GPUs reads for that: the weights, of the experts those in use, and the cache."""
        spec, placement = self._work.spec, self._placement
        arch, is_fp8 = spec.arch, self._is_vllm and self._recipe.rollout.quantization
        by_expert = {False: 0, True: 0}
        for entry in spec.weights:
            if entry.name != EMBEDDING or arch.tied_embeddings:
                size = 1 if is_fp8 and entry.is_projection else self._itemsize
                elements = arch.vocab * arch.hidden if entry.role is Role.VOCABULARY else math.prod(entry.shape)
                by_expert[entry.by_expert] += elements * size
        in_use = 1 - (1 - arch.top_k / arch.experts) ** batch if arch.experts else 0
        cache_itemsize = 1 if self._is_vllm and self._recipe.rollout.kv_cache_dtype != "auto" else self._itemsize
        cached = np.zeros(len(context))
        for block, copies in Counter(arch.blocks).items():
            kept = block.cache(self._tensor, keeps_latents=placement.device == "cuda" or not self._is_vllm)
            seen = np.minimum(context, kept.window or math.inf) * kept.per_token * cache_itemsize
            cached += copies * (seen + 2 * (kept.history * self._itemsize + kept.state * FLOAT32))  # and rewritten
        return (by_expert[False] + by_expert[True] * in_use) / self._tensor + batch * cached

    def _room(self, context: np.ndarray) -> np.ndarray:
        """How many sequences of `context` tokens a server decodes at once."""
        placement, longest = self._placement, self._work.max_length
        if self._cached is None:
            return np.full(len(context), placement.concurrency)
        known = [1, longest // 2, longest]  # a sequence's blocks grow evenly with it, but for windows
        arch, recipe = self._work.spec.arch, self._recipe
        blocks = [kv_cache.sampler_paging(arch, recipe, placement, tokens).sequence_blocks for tokens in known]
        held = self._cached / self._servers * blocks[-1] / np.interp(context, known, blocks)
        return np.clip(held, 1, placement.concurrency)

    def _prefill_seconds(self, tokens: float) -> float:
        flops = self._flops.of_pass(tokens, 1, self._flops.mixing(round(tokens), 0), with_gradients=False)
        return flops / self._tensor / self._speeds.flops


class Training:
    """A step's passes through the trainer and its optimizer updates, with evenly loaded ranks and experts."""

    def __init__(self, recipe: Recipe, work: Workload, placement: Placement, lengths: Lengths) -> None:
        self._recipe, self._arch, self._placement = recipe, work.spec.arch, placement
        self._flops, self._itemsize = ModelFlops(work.spec, recipe), getattr(torch, placement.dtype).itemsize
        self.speeds = Speeds.of(placement, placement.layout.ranks)
        self.rank = RankMemory(work.spec, recipe, placement, stage=0, tokens=0)
        """The first rank's weights and optimizer state."""
        if work.is_supervised:
            sequences, longest, self._updates, self._scorings = recipe.sft.batch_size, work.max_length, 1, 0.0
            prompts = responses = float(sequences)
            self._passes = 1
        else:
            rollout, self._updates = recipe.rollout, recipe.train.updates_per_step
            groups = rollout.prompts_per_step * (1 - lengths.tied * skips_tied_groups(recipe))
            responses, longest = groups * rollout.group_size, rollout.max_new_tokens
            prompts = groups if recipe.shares_prompts else responses
            scores_all = recipe.router.replay == "trainer" or any(term.needs_old_pass for term in active_terms(recipe))
            self._passes = recipe.train.passes
            self._scorings = (1 if scores_all or self._passes > 1 else 1 - 1 / self._updates) + needs_reference(recipe)
        self._scored = responses * lengths.response
        self._tokens = self._scored + prompts * lengths.prompt
        prompt, ends = round(lengths.prompt), response_lengths(lengths.response, longest, _POINTS)
        self._mixing = {
            block: prompts * block.mixing_flops(prompt, 0)
            + responses * float(np.mean([block.mixing_flops(round(end), prompt) for end in ends]))
            for block in dict.fromkeys(self._arch.blocks)
        }
        layout = placement.layout
        self._recomputed = [
            place
            for stage in range(layout.pipeline)
            for place in self._arch.recomputed_blocks(
                layout.stage_layers(stage, self._arch.layers), placement.recomputed
            )
        ]

    def seconds(self) -> float:
        layout, speeds = self._placement.layout, self.speeds
        tokens_each = self._tokens / self._updates / layout.data
        micro_batches = max(1, math.ceil(tokens_each / self._recipe.train.max_tokens_per_microbatch))
        forward, backward = self._passes * (1 + self._placement.recomputed) + self._scorings, self._passes
        # Each pass reads the weights. LoRA first merges them, and a backward pass adds to the float32 gradients.
        weights = self.rank.weights * (forward * (3 if self._recipe.lora.rank else 1) + backward)
        weights += backward * 3 * self.rank.gradients
        device = self.flops() / layout.ranks / speeds.flops + self._updates * micro_batches * weights / speeds.memory
        device += self.exchanged_bytes() / self._link
        launches = self._updates * micro_batches * len(self._arch.blocks) / layout.pipeline * (forward + 2 * backward)
        host = launches * _TRAINED_BLOCK
        passes = max(device, host, self._activation_copies) if self._placement.device == "cuda" else device + host
        bubble = (micro_batches + layout.pipeline - 1) / micro_batches
        onloading = self.offloaded_bytes() / speeds.host
        return passes * bubble + self._passes * self._updates * self._optimizer_seconds + onloading

    def flops(self) -> float:
        """The step's FLOPs over all ranks, with the old and the reference policy's passes and what is recomputed."""
        blocks, model = self._arch.blocks, self._flops
        sizes = self._tokens, self._scored, sum(self._mixing[block] for block in blocks)
        again = self._scored * model.head  # the backward pass computes the logits anew
        for place in self._recomputed:
            block = blocks[place]
            skipped = block.top_k * block.width * self._arch.hidden if _stops_short(block) else 0
            again += self._tokens * (model.by_block[place] - skipped) + self._mixing[block]
        return self._passes * (model.of_pass(*sizes, True) + 2 * again) + self._scorings * model.of_pass(*sizes, False)

    def exchanged_bytes(self) -> float:
        """What a rank sends to the others in the step's passes."""
        layout, hidden = self._placement.layout, self._arch.hidden
        values = 0.0  # for each of the rank's own tokens
        for place, block in enumerate(self._arch.blocks):
            is_recomputed = place in self._recomputed
            passes = self._passes * (2 + is_recomputed) + self._scorings
            if isinstance(block, Moe):
                all_to_alls = 2 * passes - self._passes * (is_recomputed and _stops_short(block))
                values += all_to_alls * block.top_k * (block.latent or hidden) * (1 - 1 / layout.expert)
            if not isinstance(block, Moe) or block.shared:  # an all-gather and a reduce-scatter
                values += passes * 2 * hidden * (layout.tensor - 1)
            if not isinstance(block, Moe | Mlp):  # its projections are taken to be thrice as wide as its output
                values += passes * 4 * hidden * (1 - 1 / layout.context)
        return values * self._itemsize * self._tokens / layout.ranks

    def offloaded_bytes(self, only_changed: bool = False) -> float:
        """What a time-shared rank keeps in host memory while vLLM samples, or what of that it copies there anew."""
        if not self._placement.time_shared:
            return 0
        has_optimizer = not (self._recipe.offload.optimizer or self._placement.optimizer_stays)
        weights = self.rank.trained_weights if only_changed else self.rank.weights
        return weights + (self.rank.optimizer if has_optimizer else 0)

    @property
    def _link(self) -> float:
        return self.speeds.network if self._placement.node_of(self._placement.layout.ranks - 1) else self.speeds.link

    @property
    def _activation_copies(self) -> float:
        """The seconds in which the recomputed blocks' inputs go to host memory and back, while others compute."""
        inputs = len(self._recomputed) * self._tokens * self._arch.hidden * self._itemsize
        inputs *= self._passes
        return 2 * inputs / self._placement.layout.ranks / self.speeds.host * self._placement.offloads_activations

    @cached_property
    def _optimizer_seconds(self) -> float:
        """One update's, with the exchange of gradients and weights among the ranks that hold the same ones."""
        rank, placement, speeds = self.rank, self._placement, self.speeds
        copies = 3 if self._itemsize < FLOAT32 or self._recipe.offload.optimizer else 2
        shard = rank.optimizer / copies / FLOAT32
        exchange = (rank.gradients / FLOAT32 - shard) * (FLOAT32 + self._itemsize) / self._link
        adam = 7 * FLOAT32 * shard  # it reads the gradient, and reads and writes the weight and two moments
        if not self._recipe.offload.optimizer or placement.device == "cpu":
            return exchange + adam / speeds.memory
        bandwidth = min(_HOST_BANDWIDTH, _NODE_BANDWIDTH / len(placement.ranks_on(0)))
        return exchange + max(adam / bandwidth, shard * (FLOAT32 + self._itemsize) / speeds.host)


def _stops_short(block: Block) -> TypeGuard[Moe]:
    """Whether a block's recomputation ends before its experts' second matrix, on whose output no gradient depends."""
    return isinstance(block, Moe) and not block.latent


def _sync_seconds(recipe: Recipe, spec: ModelSpec, placement: Placement, training: Training) -> float:
    """The time of a weight sync, with a time-shared trainer's offloading. Every weight goes through rank 0."""
    speeds, is_vllm = training.speeds, recipe.rollout.engine == "vllm"
    sent = resent_weights(spec, recipe) if is_vllm and not placement.time_shared else spec.weights
    size = sum(math.prod(entry.shape) for entry in sent) * getattr(torch, placement.dtype).itemsize
    seconds = size * (1 - 1 / placement.layout.ranks) / speeds.link + 3 * size / speeds.memory  # gathered and packed
    if is_vllm:
        is_far = recipe.cluster.nodes > 1 or recipe.rollout.servers or recipe.rollout.transport == "files"
        servers = len(placement.servers or recipe.rollout.servers)
        seconds += servers * size / (speeds.network if is_far else speeds.link)
        seconds += math.ceil(size / memory.chunk_bytes(spec, recipe, placement)) * _SYNCED_CHUNK
    if placement.time_shared:  # the weights are read back from host memory to be sent
        seconds += (training.offloaded_bytes(only_changed=True) + training.rank.weights) / speeds.host
    return seconds
