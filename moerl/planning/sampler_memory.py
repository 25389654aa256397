"""What the sampler and a weight sync hold on a GPU, and how much of it the sampler gets."""

import math

import torch

from moerl.config.job import Placement
from moerl.config.schema import Recipe
from moerl.models.spec import ModelSpec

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
