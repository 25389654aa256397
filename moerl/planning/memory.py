"""The bytes of tensors that one trainer rank holds, from shapes alone. Experts are taken to be evenly loaded."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from moerl.config.schema import Recipe
from moerl.models.adapters import UP
from moerl.models.decoder import EMBEDDING, HEAD
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight
from moerl.runtime.job import Placement

_FLOAT32 = 4
_SPAN_PADDING = 128


class _Block(NamedTuple):
    """An attention or an MLP with its norm."""

    saved: float
    """From its forward pass until its backward pass."""
    scratch: float
    """Only while it runs."""


@dataclass(frozen=True)
class RankMemory:
    spec: ModelSpec
    recipe: Recipe
    placement: Placement
    stage: int
    tokens: int
    """In a micro-batch."""
    sequences: int = 1
    """The most in a micro-batch."""

    @cached_property
    def weights(self) -> float:
        adapters = self._trained if self.recipe.lora.rank else []
        return self._elements([*self._held(self.spec.weights), *adapters]) * self._size

    @property
    def trained_weights(self) -> float:
        return self._elements(self._trained) * self._size

    @property
    def gradients(self) -> float:
        return self._elements(self._trained) * _FLOAT32

    @cached_property
    def optimizer(self) -> float:
        """Two moments and a master copy, each divided among the ranks that hold the same weights."""
        layout = self.placement.layout
        has_master = self._size < _FLOAT32 or self.recipe.offload.optimizer
        experts = self._elements(entry for entry in self._trained if entry.by_expert)
        own = experts * layout.expert * layout.pipeline / layout.ranks
        return (own + (self._elements(self._trained) - experts) / layout.data) * (2 + has_master) * _FLOAT32

    @property
    def loading(self) -> float:
        """Beside the rows above: one weight on its way in, as it was stored and as its master copy is made from it."""
        return max(self._elements([entry]) for entry in self._held(self.spec.weights)) * (_FLOAT32 + self._size)

    @cached_property
    def activations(self) -> float:
        """At the peak of an update."""
        arch, layout = self.spec.arch, self.placement.layout
        blocks = [block for layer in self._layers for block in (self._attention(layer), self._feed_forward(layer))]
        trace = self.tokens * arch.moe_layers * (_FLOAT32 * (arch.experts + 2) + 2 * arch.top_k)
        stream = self._local_tokens * arch.hidden * self._size
        if self.recipe.train.recompute:
            kept, scratch = len(blocks) * stream, max(map(sum, blocks))
        else:
            kept, scratch = sum(block.saved for block in blocks), max(block.scratch for block in blocks)
        if layout.pipeline > 1:  # what was received and sent on, and their gradients
            kept, scratch = kept + 2 * trace + stream, scratch + stream + trace
        scratch = max(scratch + self._tied_gradient, self._head if self._is_last else 0, self._embedding)
        return (layout.pipeline - self.stage) * (kept + trace) + scratch  # earlier stages run further ahead

    @property
    def _size(self) -> int:
        return getattr(torch, self.placement.dtype).itemsize

    @property
    def _layers(self) -> range:
        return self.placement.layout.stage_layers(self.stage, self.spec.arch.layers)

    @property
    def _is_last(self) -> bool:
        return self.stage == self.placement.layout.pipeline - 1

    @property
    def _local_tokens(self) -> float:
        return self.tokens / self.placement.layout.tensor

    @cached_property
    def _trained(self) -> list[Weight]:
        return self._held(self.spec.trained(self.recipe))

    def _held(self, weights: list[Weight]) -> list[Weight]:
        layers, has_embedding = self._layers, self.stage == 0 or (self._is_last and self.spec.arch.tied_embeddings)
        return [
            entry
            for entry in weights
            if (
                has_embedding
                if entry.name == EMBEDDING
                else self._is_last
                if entry.layer is None
                else entry.layer in layers
            )
        ]

    def _elements(self, weights: Iterable[Weight]) -> float:
        layout = self.placement.layout
        return sum(
            math.prod(entry.shape) / (layout.expert if entry.by_expert else layout.tensor if entry.split else 1)
            for entry in weights
        )

    def _norm(self, elements: float) -> float:
        """What it keeps, without its output. A CPU has no fused kernel, and keeps two float32 steps."""
        return elements * (self._size if self.placement.device == "cuda" else 2 * _FLOAT32)

    def _attention(self, layer: int) -> _Block:
        arch = self.spec.arch
        queries, keys = (self._local_tokens * heads * arch.head_dim for heads in (arch.heads, arch.kv_heads))
        if latent := arch.latent:
            narrow = self._local_tokens * ((latent.query_rank or 0) + latent.key_value_rank)
            saved = self._norm(narrow) + (narrow + queries * (4 + latent.value_dim / arch.head_dim)) * self._size
        else:
            saved = (4 * queries + 3 * keys) * self._size + (self._norm(queries + keys) if arch.qk_norm else 0)
        return self._block(2 * layer, saved, 2 * (queries + keys) * self._size + self._flash_scratch)

    @property
    def _flash_scratch(self) -> float:
        """The GPU's backward kernel adds up in float32, pads each span, and repeats the keys for every query head."""
        if self.placement.device != "cuda":
            return 0
        arch = self.spec.arch
        width = arch.heads * arch.head_dim / self.placement.layout.tensor
        spans = min(self.tokens, self.sequences + math.ceil(self.sequences / self.recipe.rollout.group_size))
        repeated = 2 * self.tokens * width * self._size * (arch.heads > arch.kv_heads)
        return (self.tokens + _SPAN_PADDING * spans) * width * _FLOAT32 + repeated

    def _feed_forward(self, layer: int) -> _Block:
        arch, is_dense = self.spec.arch, layer < self.spec.arch.dense_layers
        plain = self._local_tokens * (arch.dense_hidden if is_dense else arch.shared_hidden) * self._size
        routed = 0 if is_dense else self._local_tokens * arch.top_k * self._size
        routing = 0 if is_dense else self.tokens * arch.experts * 4 * _FLOAT32
        copies = 1 if self.placement.layout.expert == 1 else 3  # the all-to-all's, and sorting what it brings
        return self._block(
            2 * layer + 1,
            4 * plain + routed * (arch.hidden + 3 * arch.expert_hidden) + routing,
            max(2 * plain, routed * copies * arch.hidden, routed * 2 * arch.expert_hidden),
        )

    def _block(self, number: int, saved: float, scratch: float) -> _Block:
        """Adds what all blocks have: a norm, any merged matrices, and one matrix's gradient on its way out."""
        prefix, stream = f"decoder.layers.{number}.", self._local_tokens * self.spec.arch.hidden
        matrices = [size for name, size in self._differentiated.items() if name.startswith(prefix)]
        gathered = stream * self.placement.layout.tensor if self.placement.layout.tensor > 1 else 0
        return _Block(
            saved + self._norm(stream) + (stream + sum(matrices) * bool(self.recipe.lora.rank)) * self._size,
            max(scratch, 2 * gathered * self._size) + (2 * stream + max(matrices, default=0)) * self._size,
        )

    @cached_property
    def _differentiated(self) -> dict[str, float]:
        """Elements of each weight whose gradient is computed. Under LoRA that of the merged matrix is."""
        names = {entry.name.removesuffix(UP) for entry in self._trained}
        return {entry.name: self._elements([entry]) for entry in self.spec.weights if entry.name in names}

    @property
    def _head(self) -> float:
        arch = self.spec.arch
        logits = self.tokens * min(self.recipe.train.logit_chunk, arch.padded_vocab / self.placement.layout.tensor)
        matrix = self._differentiated.get(EMBEDDING if arch.tied_embeddings else HEAD, 0) * self._size
        rounded = self._size if self._size < _FLOAT32 else 0
        backward = logits * (_FLOAT32 + rounded + _FLOAT32 * bool(self.recipe.entropy.bonus_target))
        hidden = self._norm(self._local_tokens * arch.hidden) + 2 * self.tokens * arch.hidden * self._size
        return hidden + max(2 * logits * _FLOAT32, backward + matrix + 2 * self.tokens * arch.hidden * _FLOAT32)

    @property
    def _embedding(self) -> float:
        return self._differentiated.get(EMBEDDING, 0) * self._size + self._tied_gradient

    @property
    def _tied_gradient(self) -> float:
        """The head's part waits through the whole backward pass for the embedding's."""
        is_shared = self.spec.arch.tied_embeddings and self.placement.layout.pipeline == 1
        return self._differentiated.get(EMBEDDING, 0) * self._size * is_shared


# FOLD: What the sampler and a weight sync hold on a GPU, and how much of it the sampler gets.
GIB = 2**30
FULLEST = 0.95
"""Of a GPU, the most that the plan fills by choice. The rest is for what its allowances miss."""
LEAST_RESIDENT_CACHE = 8 * GIB
"""With less than this beside the trainer, vLLM is better off taking turns."""
_VLLM_CONTEXT = 2 * GIB  # what vLLM holds outside its share
_MOST_CONCURRENT = 1024  # beyond which its CUDA graphs and logits grow, and decoding gets no faster
_OVERBOOKING = 16
"""Responses for each longest one that the cache holds. Most are far shorter, and vLLM preempts safely."""


def weight_bytes(spec: ModelSpec, recipe: Recipe, placement: Placement) -> float:
    """On each of the sampler's GPUs."""
    size, rounded = getattr(torch, placement.sampler_dtype).itemsize, 0
    if recipe.rollout.quantization and recipe.rollout.engine == "vllm":
        names, shapes = spec.quantised_names(), (item for own in spec.weights for item in own.in_memory.shapes.items())
        rounded = sum(math.prod(shape) for name, shape in shapes if name in names)
    return (rounded + (spec.parameters - rounded) * size) / recipe.cluster.rollout_tensor


def largest_weight_bytes(spec: ModelSpec, placement: Placement) -> int:
    return max(math.prod(entry.shape) for entry in spec.weights) * getattr(torch, placement.dtype).itemsize


def chunk_bytes(spec: ModelSpec, recipe: Recipe, placement: Placement) -> float:
    """The largest that a sync sends."""
    whole = spec.parameters * getattr(torch, placement.dtype).itemsize
    return min(whole, max(recipe.rollout.sync_chunk_mib * 2**20, largest_weight_bytes(spec, placement)))


def vllm_share(gpu_bytes: float, others: float) -> float:
    """Of a GPU on which vLLM sizes its own cache, when `others` bytes must stay free."""
    return max(0.01, min(FULLEST, math.floor(100 * (1 - (others + _VLLM_CONTEXT) / gpu_bytes)) / 100))


def receiving_bytes(spec: ModelSpec, recipe: Recipe, placement: Placement) -> float:
    """What a server needs in a sync: a chunk, and the layer that it rounds or rearranges from chunks."""
    return 3 * chunk_bytes(spec, recipe, placement)


def vllm_concurrency(recipe: Recipe, placement: Placement, cached_sequences: int) -> int:
    """A server's whole part of a step at once, if a cache of that many longest sequences can keep them going."""
    rollout = recipe.rollout
    responses = math.ceil(rollout.prompts_per_step / len(placement.servers)) * rollout.group_size
    wanted = min(_MOST_CONCURRENT, max(placement.concurrency, responses), _OVERBOOKING * cached_sequences)
    return max(wanted, recipe.least_concurrency)
