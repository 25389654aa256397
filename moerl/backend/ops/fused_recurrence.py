"""The recurrent layers' passes as Triton kernels. `plain_recurrence` says what they compute.

The scans are fla's kernels, called from beneath its autograd functions. Those would save a state for each response,
and Mamba-2's B and C once for each head, and would wait for the GPU to count their chunks. The convolution is ours,
because it reads a prompt's last tokens where they lie. No kernel is compiled again for other lengths.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moerl.backend.ops.plain_recurrence import CHUNK, NORM_EPS, Gradients, Scanned
from moerl.runtime import machine, vendors

with vendors.importing_fla():
    from fla.modules.norm.l2norm import l2norm_bwd, l2norm_bwd_kernel, l2norm_fwd, l2norm_fwd_kernel
    from fla.ops.common import chunk_delta_h, chunk_h
    from fla.ops.common.chunk_o import chunk_bwd_dqkwg, chunk_bwd_dv, chunk_fwd_o
    from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd
    from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd
    from fla.ops.utils import chunk_local_cumsum

if TYPE_CHECKING:
    from moerl.backend.recurrence import Lineage, Wave  # which imports this

_CHANNELS = 64
"""How many of the convolution's channels a program takes, for one chunk of tokens."""


def _narrow_tuning() -> None:
    """Have the kernels with the most configurations try only their tile sizes, at Triton's default warps and stages.

    The autotuner compiles them all for each kind of wave: hundreds of kernels, and many minutes, in the first step.
    """
    tuners = (
        l2norm_fwd_kernel,
        l2norm_bwd_kernel,
        chunk_h.chunk_fwd_kernel_h.fn,
        chunk_h.chunk_bwd_kernel_dh.fn,
        chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64.fn,
        chunk_delta_h.chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64.fn,
    )
    for tuner in tuners:
        # A GPU with little shared memory needs one stage, and fla rules out four warps on some.
        usual = [config for config in tuner.configs if config.num_warps == 4 and config.num_stages in (1, 3)]
        tuner.configs = usual or tuner.configs


_narrow_tuning()


def convolve(x: Tensor, taps: Tensor, bias: Tensor | None, lineage: "Lineage") -> Tensor:
    output = x.new_empty(x.shape)
    _run_convolution(x, taps, bias, lineage, output, None, None)
    return output


def convolve_backward(
    grad: Tensor, x: Tensor, taps: Tensor, bias: Tensor | None, lineage: "Lineage"
) -> tuple[Tensor, Tensor, Tensor | None]:
    (channels, width), chunks, taps = taps.shape, len(lineage.blocks), taps.contiguous()
    grad_sums, by_chunk = x.new_empty(x.shape), x.new_empty(chunks, width + 1, channels, dtype=torch.float32)
    _run_convolution(x, taps, bias, lineage, grad_sums, grad.contiguous(), by_chunk)
    totals, grad_x, columns = by_chunk.sum(0), x.new_empty(x.shape), math.ceil(channels / _CHANNELS)
    _spread_in_spans[chunks, columns](grad_sums, taps, lineage.blocks, grad_x, channels, width, CHUNK, _CHANNELS)
    if len(lineage.waves) > 1 and width > 1:
        prompts, responses = lineage.waves
        indices, grid = (prompts.bounds, responses.bounds, lineage.families), (len(prompts.lengths), width - 1, columns)
        of_responses = grad_sums[sum(prompts.lengths) :]
        _spread_to_prompts[grid](of_responses, taps, *indices, grad_x, channels, width, _CHANNELS, num_warps=1)
    grad_taps = taps.new_empty(taps.shape).copy_(totals[:width].T)
    return grad_x, grad_taps, None if bias is None else totals[width].to(bias.dtype)


def _run_convolution(x: Tensor, taps: Tensor, bias: Tensor | None, lineage: "Lineage", *tensors: Tensor | None) -> None:
    x = x if x.stride(1) == 1 else x.contiguous()
    inputs = x, taps.contiguous(), None if bias is None else bias.contiguous(), lineage.blocks
    grid = len(lineage.blocks), math.ceil(len(taps) / _CHANNELS)
    _convolve[grid](*inputs, *tensors, x.stride(0), *taps.shape, CHUNK, _CHANNELS, num_warps=8)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0).to(tl.float32)


@triton.jit
def _earlier(x: tl.tensor, token_stride: int, block: tl.tensor, token: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`x` at these tokens of a block's span. Those before the span's start are its prompt's last, or zeros."""
    start, prompt_start, prompt_end = tl.load(block + 1), tl.load(block + 3), tl.load(block + 4)
    row = tl.where(token < start, token - start + prompt_end, token)
    return _load(x + row * token_stride, mask & (row >= prompt_start))


@triton.jit
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    blocks: tl.tensor,
    output: tl.tensor,
    grad: tl.tensor,
    by_chunk: tl.tensor,
    token_stride: int,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Given a `grad`, `output` gets the gradient before the SiLU, and `by_chunk` that of the taps and the bias."""
    chunk, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    block, is_channel = blocks + chunk * 5, column < CHANNELS
    token = tl.load(block) + tl.arange(0, ROWS)[:, None]
    mask, sums = (token < tl.load(block + 2)) & is_channel, tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(WIDTH):
        read = _earlier(x + column, token_stride, block, token - (WIDTH - 1 - tap), mask)
        sums += read * _load(taps + column * WIDTH + tap, is_channel)
    if bias is not None:
        sums += _load(bias + column, is_channel)
    places, sigmoid = token * CHANNELS + column, tl.sigmoid(sums)
    if grad is None:
        tl.store(output + places, sums * sigmoid, mask)
    else:
        grad_sums = _load(grad + places, mask) * sigmoid * (1 + sums * (1 - sigmoid))
        tl.store(output + places, grad_sums, mask)
        by_chunk += chunk * (WIDTH + 1) * CHANNELS + column
        for tap in tl.static_range(WIDTH):
            read = _earlier(x + column, token_stride, block, token - (WIDTH - 1 - tap), mask)
            tl.store(by_chunk + tap * CHANNELS, tl.sum(read * grad_sums, 0, keep_dims=True), is_channel)
        tl.store(by_chunk + WIDTH * CHANNELS, tl.sum(grad_sums, 0, keep_dims=True), is_channel)


@triton.jit
def _spread_in_spans(
    grad_sums: tl.tensor,
    taps: tl.tensor,
    blocks: tl.tensor,
    grad_x: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each token's gradient from the tokens of its own span that read it."""
    block, column = blocks + tl.program_id(0) * 5, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    token, end, is_channel = tl.load(block) + tl.arange(0, ROWS)[:, None], tl.load(block + 2), column < CHANNELS
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for lag in tl.static_range(WIDTH):
        later = _load(grad_sums + (token + lag) * CHANNELS + column, (token + lag < end) & is_channel)
        total += later * _load(taps + column * WIDTH + (WIDTH - 1 - lag), is_channel)
    tl.store(grad_x + token * CHANNELS + column, total, (token < end) & is_channel)


@triton.jit
def _spread_to_prompts(
    grad_sums: tl.tensor,
    taps: tl.tensor,
    prompt_bounds: tl.tensor,
    response_bounds: tl.tensor,
    families: tl.tensor,
    grad_x: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add to one of a prompt's last tokens the gradient from its responses' first, in their order."""
    prompt, distance = tl.program_id(0), tl.program_id(1) + 1
    column, total = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS), tl.zeros([COLUMNS], tl.float32)
    response, last = tl.load(families + prompt), tl.load(families + prompt + 1)
    while response < last:
        start, end = tl.load(response_bounds + response), tl.load(response_bounds + response + 1)
        for offset in tl.static_range(WIDTH - 1):
            tap = WIDTH - 1 - offset - distance
            reads = (column < CHANNELS) & (tap >= 0) & (start + offset < end)
            later = _load(grad_sums + (start + offset) * CHANNELS + column, reads)
            total += later * _load(taps + column * WIDTH + tap, reads)
        response += 1
    token = tl.load(prompt_bounds + prompt + 1) - distance
    places, mask = grad_x + token * CHANNELS + column, (column < CHANNELS) & (token >= tl.load(prompt_bounds + prompt))
    tl.store(places, _load(places, mask) + total, mask)


def normalise(heads: Tensor) -> tuple[Tensor, Tensor]:
    return l2norm_fwd(heads, NORM_EPS)


def normalise_backward(grad: Tensor, units: Tensor, factors: Tensor) -> Tensor:
    return l2norm_bwd(units, factors, grad)


def delta_rule(inputs: Sequence[Tensor], starts: Tensor | None, wave: "Wave", needs_finals: bool) -> Scanned:
    query, *others = (part[None] for part in inputs)
    decays, output, inverses, finals, *_ = chunk_gated_delta_rule_fwd(
        query, *others, query.shape[-1] ** -0.5, starts, needs_finals, **_spans(wave)
    )
    return output[0], finals, (decays, inverses)


def delta_rule_backward(
    grad: Tensor,
    grad_finals: Tensor | None,
    inputs: Sequence[Tensor],
    starts: Tensor | None,
    wave: "Wave",
    kept: Sequence[Tensor],
) -> Gradients:
    machine.require_sound_triton()  # fla does not check for this kernel
    (query, key, value, _, beta), (decays, inverses) = (part[None] for part in inputs), kept
    tensors, scale = (query, key, value, decays, beta, inverses), query.shape[-1] ** -0.5
    *of_heads, of_beta, of_decay, of_starts, _, _ = chunk_gated_delta_rule_bwd(
        *tensors, scale, starts, grad[None], grad_finals, **_spans(wave)
    )
    return tuple(part[0] for part in (*of_heads, of_decay, of_beta)), of_starts


def selective_scan(inputs: Sequence[Tensor], starts: Tensor | None, wave: "Wave", needs_finals: bool) -> Scanned:
    (query, key, value, log_decay), spans = (part[None] for part in inputs), _spans(wave)
    decays = chunk_local_cumsum(log_decay, scale=1 / math.log(2), **spans)  # the kernels raise 2 to these
    states, finals = chunk_h.chunk_fwd_h(
        _for_each_head(key, value), value, g=decays, h0=starts, output_final_state=needs_finals, **spans
    )
    return chunk_fwd_o(query, key, value, states, g=decays, scale=1.0, **spans)[0], finals, (decays,)


def selective_scan_backward(
    grad: Tensor,
    grad_finals: Tensor | None,
    inputs: Sequence[Tensor],
    starts: Tensor | None,
    wave: "Wave",
    kept: Sequence[Tensor],
) -> Gradients:
    machine.require_sound_triton()
    (query, key, value, _), grad, spans = (part[None] for part in inputs), grad[None], _spans(wave)
    options = {"g": kept[0], **spans}
    # The decay's gradient is a difference of products of these two, so fla keeps them in float32.
    states, _ = chunk_h.chunk_fwd_h(_for_each_head(key, value), value, h0=starts, states_in_fp32=True, **options)
    queries = _for_each_head(query, value)  # it also stands in for the keys, of which only the shape is read
    of_states, of_starts = chunk_h.chunk_bwd_dh(
        queries, queries, value, grad, starts, grad_finals, 1.0, states_in_fp32=True, **options
    )
    del queries
    of_query, of_key, _, of_decays = chunk_bwd_dqkwg(query, key, value, grad, states, of_states, scale=1.0, **options)
    del states
    of_value = chunk_bwd_dv(query, key, grad, of_states, scale=1.0, **options)
    of_decay = chunk_local_cumsum(of_decays, reverse=True, **spans)
    return (of_query[0], of_key[0], of_value[0], of_decay[0]), of_starts


def _spans(wave: "Wave") -> dict[str, Any]:
    return {"cu_seqlens": wave.bounds, "chunk_indices": wave.chunks, "chunk_size": CHUNK}


def _for_each_head(groups: Tensor, value: Tensor) -> Tensor:
    """Repeat queries or keys for the two kernels that carry states along, which alone cannot read them by group."""
    return groups[:, :, :, None].expand(-1, -1, -1, value.shape[2] // groups.shape[2], -1).flatten(2, 3).contiguous()
