"""The size of the cache in which a sampler keeps its sequences' keys, values and recurrent states."""

import torch

from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.models.architecture import Architecture
from moerl.models.spec import TeacherSize
from moerl.runtime.job import Placement

CPU_BLOCK_TOKENS = 32
_GIB = 2**30
_TEACHER_SEQUENCES = 16


def sequence_cache_bytes(arch: Architecture, recipe: Recipe, placement: Placement, max_length: int) -> int:
    """The bytes of KV cache that one sequence of `max_length` takes on each of a server's GPUs."""
    caches = [block.cache(recipe.cluster.rollout_tensor, placement.device == "cuda") for block in arch.blocks]
    value_bytes = 1 if recipe.rollout.kv_cache_dtype == "fp8" else getattr(torch, placement.sampler_dtype).itemsize
    # With a part-filled block, and vLLM's reserved one.
    values = (max_length + 2 * CPU_BLOCK_TOKENS) * sum(cache.per_token for cache in caches)
    return values * value_bytes + 4 * sum(cache.history + cache.state for cache in caches)


def kv_cache_bytes(arch: Architecture, recipe: Recipe, placement: Placement, max_length: int) -> int | None:
    """The size of a sampling server's KV cache, or None where vLLM fills what is left of its share of the GPU."""
    rollout, sequence_bytes = recipe.rollout, sequence_cache_bytes(arch, recipe, placement, max_length)
    if rollout.kv_cache_gib is not None:
        if rollout.kv_cache_gib * _GIB < sequence_bytes:
            raise InputError(f"rollout.kv_cache_gib must be at least {sequence_bytes / _GIB:.2g} to hold one sequence.")
        return int(rollout.kv_cache_gib * _GIB)
    if placement.device == "cuda" and not is_crowded(recipe, placement):
        return None
    return max(sequence_bytes, min(placement.concurrency * sequence_bytes, placement.max_kv_cache_bytes))


def teacher_cache_bytes(teacher: TeacherSize, placement: Placement, max_length: int) -> int:
    """The size of a teacher's KV cache on a shared GPU. It only prefills, so a few sequences keep it busy."""
    token_bytes = teacher.cached_values * getattr(torch, placement.dtype).itemsize
    return _TEACHER_SEQUENCES * (max_length + 2 * CPU_BLOCK_TOKENS) * token_bytes


def is_crowded(recipe: Recipe, placement: Placement) -> bool:
    """Whether a trainer or a teacher stays on vLLM's GPU while it samples. vLLM's own sizing cannot allow for those."""
    has_teacher = recipe.distill.teacher is not None and placement.teacher_gpu == 0
    return placement.sampler_shares_device and (has_teacher or not placement.time_shared)
