"""The size of the cache in which vLLM keeps its sequences' keys, values and recurrent states.

`Paging` follows vLLM's own arithmetic, which only a running server could be asked for.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.models.architecture import Architecture
from moerl.models.blocks import Attention
from moerl.models.blocks.base import FLOAT32, Block, Cache
from moerl.models.spec import TeacherSize
from moerl.runtime.job import Placement

CPU_BLOCK_TOKENS = 32
TEACHER_CONCURRENCY = 64
"""A teacher's `max_num_seqs`. It only prefills, and vLLM's default is more than a hybrid's cache has blocks."""
_GPU_BLOCK_TOKENS = 64  # vLLM's default
_GIB = 2**30
_TEACHER_SEQUENCES = 16
_STATES, _PREFILL_STATES = 2, 3
"""The blocks of a recurrent group: the state, and the one before it. A prefill saves a third for the prefix cache."""


@dataclass(frozen=True)
class Paging:
    """How vLLM divides the cache on each of a server's GPUs.

    Layers that keep the same things form groups of equal size, and every group draws its blocks from one pool. A
    recurrent state fills a block, so a hybrid model's blocks hold as many tokens as take that much memory.
    """

    block_tokens: int
    block_bytes: int
    groups: int
    sequence_blocks: int
    """What one of the longest sequences holds while it is decoded."""
    admission_blocks: int
    """What such a sequence may hold while it is prefilled."""
    has_states: bool

    @classmethod
    def of(
        cls, blocks: Sequence[Block], tensor: int, on_gpu: bool, dtype: str, kv_cache_dtype: str, max_length: int
    ) -> Self:
        """The paging of a model with these `blocks`, on a server of `tensor` ranks that computes in `dtype`."""
        layers = Counter(block.cache(tensor, keeps_latents=on_gpu) for block in blocks)
        del layers[Cache()]
        itemsize = getattr(torch, dtype).itemsize
        token_bytes = max(cache.per_token for cache in layers) * (itemsize if kv_cache_dtype == "auto" else 1)
        if kv_cache_dtype == "fp8_per_token_head":  # each head's key and value has a scale beside it
            attentions = (block for block in blocks if isinstance(block, Attention))
            token_bytes += FLOAT32 * max(
                (a.cache(tensor, on_gpu).per_token // a.head_dim for a in attentions), default=0
            )
        state_bytes = max(cache.history * itemsize + cache.state * FLOAT32 for cache in layers)
        unit = _GPU_BLOCK_TOKENS if on_gpu else CPU_BLOCK_TOKENS
        tokens = unit * max(1, math.ceil(state_bytes / (unit * token_bytes))) if token_bytes else unit
        fewest, most = min(layers.values()), max(layers.values())
        group_size = most if most < 1.5 * fewest else fewest
        groups = [cache for cache, count in layers.items() for _ in range(math.ceil(count / group_size))]
        whole = math.ceil(max_length / tokens)

        def held(cache: Cache, is_prefill: bool) -> int:
            if cache.state:
                return _PREFILL_STATES if is_prefill else _STATES
            if cache.window:  # which need not begin where a block does. A prefill frees nothing until it is done.
                return 1 + (whole if is_prefill else math.ceil(min(cache.window, max_length) / tokens))
            return whole

        decoding, prefilling = (sum(held(cache, is_prefill) for cache in groups) for is_prefill in (False, True))
        block_bytes = group_size * max(tokens * token_bytes, state_bytes)
        return cls(tokens, block_bytes, len(groups), decoding, prefilling, state_bytes > 0)

    def bytes_for(self, sequences: int, concurrency: int = 1) -> int:
        """The smallest cache that holds so many of the longest `sequences`, and lets vLLM start with `concurrency`.

        vLLM holds one block back. With recurrent states, it refuses to decode more sequences than it has blocks.
        """
        blocks = max(self.admission_blocks, sequences * self.sequence_blocks, concurrency if self.has_states else 0)
        return (blocks + 1) * self.block_bytes

    def longest_in(self, cache_bytes: float) -> int:
        """How many of the longest sequences a cache holds."""
        return max(0, int(cache_bytes // self.block_bytes) - 1) // self.sequence_blocks

    def shortest_in(self, cache_bytes: float) -> int:
        """How many sequences a cache holds however short they are, since each has a block in every group."""
        return max(0, int(cache_bytes // self.block_bytes) - 1) // self.groups


def sampler_paging(arch: Architecture, recipe: Recipe, placement: Placement, max_length: int) -> Paging:
    tensor, on_gpu = recipe.cluster.rollout_tensor, placement.device == "cuda"
    return Paging.of(arch.blocks, tensor, on_gpu, placement.sampler_dtype, recipe.rollout.kv_cache_dtype, max_length)


def least_cache_bytes(paging: Paging, recipe: Recipe, placement: Placement) -> int:
    """The smallest cache with which a sampling server starts. Only CUDA graphs need a block for each sequence."""
    asked = recipe.rollout.max_concurrent
    concurrency = recipe.min_concurrency if asked == "auto" else asked
    return paging.bytes_for(1, concurrency if placement.device == "cuda" else 1)


def kv_cache_bytes(arch: Architecture, recipe: Recipe, placement: Placement, max_length: int) -> int | None:
    """The size of a sampling server's KV cache, or None where vLLM fills what is left of its share of the GPU."""
    asked, paging = recipe.rollout.kv_cache_gib, sampler_paging(arch, recipe, placement, max_length)
    least = least_cache_bytes(paging, recipe, placement)
    if asked is not None:
        if asked * _GIB < least:
            states = ", and a recurrent state for each concurrent response" if least > paging.bytes_for(1) else ""
            gib = math.ceil(1000 * least / _GIB) / 1000
            raise InputError(f"rollout.kv_cache_gib must be at least {gib:g} to hold one sequence{states}.")
        return int(asked * _GIB)
    if placement.device == "cuda" and not is_crowded(recipe, placement):
        return None
    return max(least, min(paging.bytes_for(placement.concurrency), placement.max_kv_cache_bytes))


def teacher_cache_bytes(teacher: TeacherSize, placement: Placement, max_length: int) -> int:
    """The size of a teacher's KV cache on a shared GPU. It only prefills, so a few sequences keep it busy."""
    paging = Paging.of(teacher.blocks, 1, placement.device == "cuda", placement.dtype, "auto", max_length + 1)
    return paging.bytes_for(_TEACHER_SEQUENCES, TEACHER_CONCURRENCY)


def is_crowded(recipe: Recipe, placement: Placement) -> bool:
    """Whether a trainer or a teacher stays on vLLM's GPU while it samples. vLLM's own sizing cannot allow for those."""
    has_teacher = recipe.distill.teacher is not None and placement.teacher_gpu == 0
    return placement.sampler_shares_device and (has_teacher or not placement.time_shared)
