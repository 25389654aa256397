"""The memory that the in-process engine holds beside its weights: a cache for each row, and one pass of its prefill."""

import math

import torch

from moerl.config.schema import Recipe
from moerl.models.architecture import Architecture
from moerl.models.blocks import Attention, DeltaNet, LatentAttention, Mamba, Mlp, Moe
from moerl.models.blocks.base import FLOAT32, Block
from moerl.models.spec import ModelSpec
from moerl.runtime.job import Placement

PREFILL_TOKENS = 4096
"""The most tokens in one pass of a prefill, unless a single prompt is longer."""
_SCORE_COPIES = 4  # of a head's attention scores
_STATE_COPIES: dict[type, int] = {DeltaNet: 4, Mamba: 7}  # in one step of transformers' recurrences
_DELTA_CHUNK = 64


def prompts_per_pass(spec: ModelSpec, width: int) -> int:
    """How many prompts, padded to `width` tokens, are prefilled together."""
    return max(1, PREFILL_TOKENS // _padded(spec, width))


def row_bytes(arch: Architecture, recipe: Recipe, placement: Placement, max_length: int, in_eval: bool = False) -> int:
    """The bytes for each row of a batch. The engine only imitates 8 bits."""
    caches = [block.cache(1, keeps_latents=True) for block in arch.blocks]
    prompt, itemsize = _longest_prompt(recipe, max_length, in_eval), getattr(torch, placement.sampler_dtype).itemsize
    widened = itemsize if placement.device == "cuda" else FLOAT32  # a CPU attends in float32
    recurrent: list[Block] = arch.of_kind(DeltaNet, Mamba)
    running = [max_length * _decoding_bytes(block, widened) for block in arch.attentions]
    running += [_STATE_COPIES[type(block)] * block.cache(1, True).state * FLOAT32 for block in recurrent]
    values = 0
    for cache in caches:  # a layer with a window holds the whole prompt until the prefill ends
        values += min(max_length, max(cache.window or max_length, prompt)) * cache.per_token + cache.history
    return max(running, default=0) + values * itemsize + FLOAT32 * sum(cache.state for cache in caches)


def prefill_bytes(
    spec: ModelSpec, recipe: Recipe, placement: Placement, rows: int, max_length: int, in_eval: bool = False
) -> int:
    """The activations of the largest pass in prefilling a batch of `rows`, which transformers' own layers compute."""
    width = _padded(spec, _longest_prompt(recipe, max_length, in_eval))
    itemsize = getattr(torch, placement.sampler_dtype).itemsize
    running = max(_token_bytes(block, spec, width, itemsize) for block in set(spec.arch.blocks))
    masks_and_residuals = (width + 4 * spec.arch.hidden) * itemsize + width
    return min(rows * width, max(PREFILL_TOKENS, width)) * (running + masks_and_residuals)


def _longest_prompt(recipe: Recipe, max_length: int, in_eval: bool) -> int:
    if recipe.environments:  # each turn's prompt holds the episode so far
        return max_length
    return max_length - (recipe.eval_protocol().max_new_tokens if in_eval else recipe.rollout.max_new_tokens)


def _scan_chunk(spec: ModelSpec) -> int:
    """The tokens that transformers' recurrences take at a time."""
    if spec.arch.of_kind(Mamba):
        return getattr(spec.config, "chunk_size", None) or spec.config.mamba_chunk_size
    return _DELTA_CHUNK if spec.arch.of_kind(DeltaNet) else 1


def _padded(spec: ModelSpec, width: int) -> int:
    return math.ceil(width / _scan_chunk(spec)) * _scan_chunk(spec)


def _token_bytes(block: Block, spec: ModelSpec, width: int, itemsize: int) -> int:
    """What a block holds at its peak for each token of a prompt of `width`, beside the cache."""
    chunk = _scan_chunk(spec)
    match block:
        case Attention():  # with sinks transformers has no fused kernel, so it holds the scores
            scores = _SCORE_COPIES * block.heads * width if block.sinks else 0
            return (block.projected_rows + 3 * block.heads * block.head_dim + scores) * itemsize
        case LatentAttention():  # it expands its latents to whole heads, and then joins their parts
            return 4 * block.cache(1, keeps_latents=False).per_token * itemsize
        case DeltaNet():  # the scans are in float32
            scan = block.value_heads * (6 * block.key_dim + 5 * block.value_dim + 3 * chunk)
            return scan * FLOAT32 + (2 * sum(block.convolved) + block.width) * itemsize
        case Mamba():
            states = 3 * block.head_dim * block.state_dim // chunk
            scan = block.heads * (3 * chunk + 4 * block.state_dim + 7 * block.head_dim + states)
            return scan * FLOAT32 + 2 * sum(block.projected) * itemsize
        case Moe():  # the gates are in float32, and so are the outputs that they weigh
            return block.top_k * ((2 * spec.arch.hidden + 4 * block.width) * itemsize + 2 * spec.arch.hidden * FLOAT32)
    assert isinstance(block, Mlp)
    return 3 * block.width * itemsize


def _decoding_bytes(block: Attention | LatentAttention, itemsize: int) -> int:
    """What a layer holds in decoding for each earlier token: a copy of its key or latent, or the float32 scores."""
    copied = block.key_value_rank if isinstance(block, LatentAttention) else block.kv_heads * block.head_dim
    return max(copied * itemsize, _SCORE_COPIES * block.heads * FLOAT32)
