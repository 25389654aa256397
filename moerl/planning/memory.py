"""Estimates, from shapes alone, of the bytes that a trainer rank, the sampler and a weight sync hold on a GPU.

`RankMemory` covers the trainer. The functions cover the sampler and the sync, and how much of a GPU the sampler gets.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from moerl.config.schema import Recipe
from moerl.inference.kv_cache import Paging
from moerl.models.adapters import UP
from moerl.models.blocks.base import Activations, Load
from moerl.models.blocks.feed_forward import expert_tiles
from moerl.models.decoder import EMBEDDING, HEAD
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight
from moerl.runtime.job import Placement

GIB = 2**30
FULLEST = 0.95
"""The largest fraction of a GPU that a plan fills by choice. The rest is for what its allowances miss."""
LEAST_RESIDENT_CACHE = 8 * GIB
"""The smallest KV cache that is worth keeping beside the trainer. With less, vLLM is better off time-shared."""
VLLM_WORKSPACE = 3 * GIB
"""An unmeasured allowance for what vLLM holds within its share, beside its weights and its cache."""
_VLLM_CONTEXT = 2 * GIB  # what vLLM holds outside its share
_MOST_CONCURRENT = 1024  # beyond which vLLM's CUDA graphs and logits grow, and decoding gets no faster
_OVERBOOKING = 16
"""Responses decoded at once for each longest one that the cache holds. Most are far shorter; vLLM preempts safely."""
_FLOAT32 = _INDEX = 4
_KEPT_TOKEN_BYTES = 100  # a kept token's indices and float64 values in the output head


@dataclass(frozen=True)
class RankMemory:
    """The bytes of tensors that one trainer rank holds, by kind. Experts are taken to be evenly loaded."""

    spec: ModelSpec
    recipe: Recipe
    placement: Placement
    stage: int
    """The rank's PP stage."""
    tokens: int
    """The tokens in a micro-batch."""
    sequences: int = 1
    """The most sequences in a micro-batch."""

    @cached_property
    def weights(self) -> float:
        adapters = self._trained if self.recipe.lora.rank else []
        return self._elements([*self._held(self.spec.weights), *adapters]) * self._itemsize

    @property
    def trained_weights(self) -> float:
        return self._elements(self._trained) * self._itemsize

    @property
    def gradients(self) -> float:
        return self._elements(self._trained) * _FLOAT32

    @cached_property
    def optimizer(self) -> float:
        """Adam's two moments and any master copy, each divided among the ranks that hold the same weights."""
        layout = self.placement.layout
        has_master = self._itemsize < _FLOAT32 or self.recipe.offload.optimizer
        copies = 3 if has_master else 2
        experts = self._elements(entry for entry in self._trained if entry.by_expert)
        expert_shard = experts * layout.expert * layout.pipeline / layout.ranks
        return (
            (expert_shard + (self._elements(self._trained) - experts) / (layout.data * layout.context))
            * copies
            * _FLOAT32
        )

    @property
    def loading(self) -> float:
        """The extra bytes while loading: one weight as it was stored, and as its master copy is made from it."""
        return max(self._elements([entry]) for entry in self._held(self.spec.weights)) * (_FLOAT32 + self._itemsize)

    @cached_property
    def activations(self) -> float:
        """The bytes of activations at the peak of an update."""
        return self.activations_with(self.placement.recomputed)

    def activations_with(self, recomputed: float) -> float:
        """The same, if this share of the blocks were recomputed."""
        arch, layout = self.spec.arch, self.placement.layout
        trace = self.tokens * arch.moe_layers * (_FLOAT32 * (arch.experts + 2) + 2 * arch.top_k)
        stream = self._local_tokens * arch.hidden * self._itemsize
        chosen, kept, scratch = arch.recomputed_blocks(self._layers, recomputed), self._dispatches, 0.0
        for number in arch.blocks_in(self._layers):
            block = self.block(number, number in chosen)
            kept += 0 if number in chosen else block.saved
            scratch = max(scratch, sum(block) if number in chosen else block.scratch)
        kept += stream * (min(2, len(chosen)) if self.placement.offloads_activations else len(chosen))
        if layout.pipeline > 1:  # what was received and sent on, and their gradients
            kept, scratch = kept + 2 * trace + stream, scratch + stream + trace
        embedding = self._gradient_elements.get(EMBEDDING, 0) * self._itemsize + self._tied_gradient
        scratch = max(scratch + self._tied_gradient, self._head_scratch if self._is_last_stage else 0, embedding)
        buffer = layout.tensor * stream if layout.tensor > 1 else 0  # Megatron gathers every block's input into one
        return self._in_flight * (kept + trace) + scratch + buffer

    @property
    def offloaded_activations(self) -> float:
        """The pinned bytes for the recomputed blocks' inputs. Each buffer holds the largest micro-batch."""
        if not self.placement.offloads_activations:
            return 0
        arch, tokens = self.spec.arch, self.recipe.train.max_tokens_per_microbatch / self.placement.layout.sequence
        buffers = self._in_flight * len(arch.recomputed_blocks(self._layers, self.placement.recomputed))
        return buffers * tokens * arch.hidden * self._itemsize

    @property
    def blocks(self) -> int:
        """The number of blocks in this PP stage."""
        return len(self.spec.arch.blocks_in(self._layers))

    @property
    def _in_flight(self) -> int:
        """The micro-batches that await their backward pass. Earlier stages run further ahead."""
        return self.placement.layout.pipeline - self.stage

    @property
    def _dispatches(self) -> float:
        """The bytes of the indices that take a micro-batch's tokens to their experts, in all of the stage's layers."""
        arch, expert = self.spec.arch, self.placement.layout.expert
        rows = self._local_tokens * arch.top_k * sum(layer in self._layers for layer in arch.moe_layer_numbers)
        if self._tiles > 1:  # a recomputed block keeps none, and beside all that another saves they are small
            return 0
        return rows * _INDEX * (3 if expert == 1 else 5)

    @property
    def _tiles(self) -> int:
        return expert_tiles(self._local_tokens, self.placement.layout.expert)

    @property
    def _itemsize(self) -> int:
        return getattr(torch, self.placement.dtype).itemsize

    @property
    def _layers(self) -> range:
        return self.placement.layout.stage_layers(self.stage, self.spec.arch.layers)

    @property
    def _is_last_stage(self) -> bool:
        return self.stage == self.placement.layout.pipeline - 1

    @property
    def _local_tokens(self) -> float:
        """The tokens of a micro-batch that fall to one rank, under TP and CP."""
        return self.tokens / self.placement.layout.sequence

    @cached_property
    def _trained(self) -> list[Weight]:
        return self._held(self.spec.trained(self.recipe))

    def _held(self, weights: list[Weight]) -> list[Weight]:
        """Those of `weights` that belong to this PP stage."""
        layers = self._layers
        has_embedding = self.stage == 0 or (self._is_last_stage and self.spec.arch.tied_embeddings)

        def is_held(entry: Weight) -> bool:
            if entry.layer is not None:
                return entry.layer in layers
            return has_embedding if entry.name == EMBEDDING else self._is_last_stage

        return list(filter(is_held, weights))

    def _elements(self, weights: Iterable[Weight]) -> float:
        """The number of elements in this rank's EP or TP shards of `weights`."""
        layout = self.placement.layout
        shards = {"experts": layout.expert, "rows": layout.tensor, "columns": layout.tensor, None: 1}
        return sum(math.prod(entry.shape) / shards[entry.split] for entry in weights)

    @cached_property
    def _load(self) -> Load:
        layout, on_gpu = self.placement.layout, self.placement.device == "cuda"
        spans = min(self.tokens, self.sequences + math.ceil(self.sequences / self.recipe.rollout.group_size))
        arch, ranks = self.spec.arch, (layout.sequence, layout.context, layout.expert)
        trains_norms = not self.recipe.lora.rank
        return Load(self.tokens, spans, arch.hidden, self._itemsize, *ranks, on_gpu, arch.centred_norms, trains_norms)

    def block(self, number: int, is_recomputed: bool = False) -> Activations:
        """A block's activations, with what all have: a norm, and merged matrices under LoRA or else a gradient."""
        block, matrices = self.spec.arch.blocks[number], self._matrices_by_block[number]
        key = block, is_recomputed, tuple(matrices)
        if key not in self._blocks:
            saved, scratch = block.activations(replace(self._load, is_recomputed=is_recomputed))
            stream, tensor = self._local_tokens * self.spec.arch.hidden, self.placement.layout.tensor
            gathered = stream * tensor if tensor > 1 else 0
            of_experts = sum(elements for elements, by_expert in matrices if by_expert)
            if self.recipe.lora.rank:  # the experts merge theirs again for the backward pass
                merged, passing = sum(elements for elements, _ in matrices) - of_experts, of_experts
            elif is_recomputed and self._tiles > 1 and of_experts:  # a tile's gradients, and their sums
                merged, passing = 0, 2 * of_experts
            else:
                merged, passing = 0, max((elements for elements, _ in matrices), default=0)
            self._blocks[key] = Activations(
                saved + self._load.own_norm_saved(stream) + (stream + merged) * self._itemsize,
                max(scratch, 2 * gathered * self._itemsize) + (2 * stream + passing) * self._itemsize,
            )
        return self._blocks[key]

    @cached_property
    def _blocks(self) -> dict[Hashable, Activations]:
        """What `block` has worked out. Most blocks are alike, and the planner tries many shares of them."""
        return {}

    @cached_property
    def _matrices_by_block(self) -> dict[int | None, list[tuple[float, bool]]]:
        """The elements of each trained or adapted weight of a block, and whether it is the routed experts'."""
        by_block = defaultdict(list)
        for entry in self.spec.weights:
            by_block[entry.block].append((self._gradient_elements.get(entry.name, 0), entry.by_expert))
        return by_block

    @cached_property
    def _gradient_elements(self) -> dict[str, float]:
        """The elements of each weight that is trained, itself or through an adapter."""
        names = {entry.name.removesuffix(UP) for entry in self._trained}
        return {entry.name: self._elements([entry]) for entry in self.spec.weights if entry.name in names}

    @property
    def _head_scratch(self) -> float:
        arch = self.spec.arch
        layout = self.placement.layout
        logits = self.tokens / layout.context * min(self.recipe.train.logit_chunk, arch.padded_vocab / layout.tensor)
        matrix = self._gradient_elements.get(EMBEDDING if arch.tied_embeddings else HEAD, 0) * self._itemsize
        rounded = self._itemsize if self._itemsize < _FLOAT32 else 0
        rollout = self.recipe.rollout  # a truncated distribution's gradient is added up in float32
        entropy = (
            _FLOAT32 if self.recipe.entropy.has_bonus or (rollout.most_kept and self.recipe.distill.teacher) else 0
        )
        kept = _KEPT_TOKEN_BYTES * rollout.planned_kept * self.tokens / layout.context
        backward = logits * (_FLOAT32 + rounded + entropy)
        hidden = (
            self._load.own_norm_saved(self._local_tokens * arch.hidden) + 2 * self.tokens * arch.hidden * self._itemsize
        )
        return hidden + kept + max(2 * logits * _FLOAT32, backward + matrix + 2 * self.tokens * arch.hidden * _FLOAT32)

    @property
    def _tied_gradient(self) -> float:
        """The head's gradient for a tied matrix, which waits through the whole backward pass for the embedding's."""
        is_shared = self.spec.arch.tied_embeddings and self.placement.layout.pipeline == 1
        return self._gradient_elements.get(EMBEDDING, 0) * self._itemsize if is_shared else 0


def sampler_weight_bytes(spec: ModelSpec, recipe: Recipe, placement: Placement) -> float:
    """The bytes of weights on each of the sampler's GPUs. A quantised element takes one byte."""
    size, quantised = getattr(torch, placement.sampler_dtype).itemsize, 0
    if recipe.rollout.quantization and recipe.rollout.engine == "vllm":
        shapes = {name: shape for entry in spec.weights for name, shape in entry.in_memory.shapes.items()}
        quantised = sum(math.prod(shapes[name]) for name in spec.quantised_names())
    return (quantised + (spec.parameters - quantised) * size) / recipe.cluster.rollout_tensor


def vllm_share(gpu_bytes: float, others: float) -> float:
    """vLLM's `gpu_memory_utilization` where it sizes its own cache and `others` bytes must stay free."""
    return max(0.01, min(FULLEST, math.floor(100 * (1 - (others + _VLLM_CONTEXT) / gpu_bytes)) / 100))


def vllm_concurrency(recipe: Recipe, placement: Placement, paging: Paging, cache_bytes: float) -> int:
    """vLLM's `max_num_seqs`: a server's whole part of a step, as far as its KV cache can keep that many going."""
    rollout = recipe.rollout
    responses = math.ceil(rollout.prompts_per_step / len(placement.servers)) * rollout.group_size
    room = min(_OVERBOOKING * paging.longest_in(cache_bytes), paging.shortest_in(cache_bytes))
    wanted = min(_MOST_CONCURRENT, max(placement.concurrency, responses), room)
    return max(wanted, recipe.min_concurrency)


def draft_logit_bytes(spec: ModelSpec, recipe: Recipe) -> int:
    """The most that a server's float32 logits of drafted tokens take. The cache is sized before the concurrency."""
    rollout = recipe.rollout
    concurrency = _MOST_CONCURRENT if rollout.max_concurrent == "auto" else rollout.max_concurrent
    return 4 * rollout.speculative_tokens * concurrency * spec.arch.vocab


def largest_weight_bytes(spec: ModelSpec, placement: Placement) -> int:
    return max(math.prod(entry.shape) for entry in spec.weights) * getattr(torch, placement.dtype).itemsize


def chunk_bytes(spec: ModelSpec, recipe: Recipe, placement: Placement) -> float:
    """The size of the largest chunk that a weight sync sends."""
    whole = spec.parameters * getattr(torch, placement.dtype).itemsize
    return min(whole, max(recipe.rollout.sync_chunk_mib * 2**20, largest_weight_bytes(spec, placement)))


def receiving_bytes(spec: ModelSpec, recipe: Recipe, placement: Placement) -> float:
    """The bytes that a server needs in a sync: a chunk, and the layer that it quantises or rearranges from chunks."""
    return 3 * chunk_bytes(spec, recipe, placement)
