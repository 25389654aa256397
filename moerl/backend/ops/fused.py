"""The ops as Triton kernels. `plain` says what they compute.

Each is one launch that reads its inputs once, and rounds once. A program takes one row, so no kernel is compiled again
for another number of tokens.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from moerl.backend.ops.plain import AdamStep
from moerl.models.blocks.feed_forward import SWIGLU_LIMIT, SWIGLU_SLOPE, Activation, inputs_of

_WIDEST_BLOCK = 2048
_LIMIT, _SLOPE = tl.constexpr(SWIGLU_LIMIT), tl.constexpr(SWIGLU_SLOPE)


def _block(width: int) -> int:
    """The block size for `width` elements: the next power of two, up to `_WIDEST_BLOCK`."""
    return min(_WIDEST_BLOCK, 1 << (width - 1).bit_length())


@triton.jit
def _row() -> tl.tensor:
    return tl.program_id(0).to(tl.int64)  # tensors may have more than 2**31 elements


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0).to(tl.float32)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    heads = heads if heads.stride(2) == 1 else heads.contiguous()
    (tokens, count, size), half, turned = heads.shape, cos.shape[-1], heads.new_empty(heads.shape)
    shape = count, size, half, _block(count), _block(half)
    _rotate[(tokens,)](heads, cos, sin, turned, float(direction), heads.stride(0), heads.stride(1), *shape)
    return turned


@triton.jit
def _rotate(
    heads: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    turned: tl.tensor,
    direction: float,
    token_stride: int,
    head_stride: int,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    heads += _row() * token_stride + head * head_stride + column
    turned += (_row() * COUNT + head) * SIZE + column
    cos = _load(cosines + _row() * HALF + column, column < HALF)
    sin = _load(sines + _row() * HALF + column, column < HALF) * direction
    mask = (head < COUNT) & (column < HALF)
    first, second = _load(heads, mask), _load(heads + HALF, mask)
    tl.store(turned, first * cos - second * sin, mask)
    tl.store(turned + HALF, second * cos + first * sin, mask)
    for start in range(2 * HALF, SIZE, COLUMNS):
        is_still = (head < COUNT) & (start + column < SIZE)
        tl.store(turned + start, tl.load(heads + start, is_still), is_still)


def join_attention(output: Tensor, log_sums: Tensor, other: Tensor, other_sums: Tensor) -> None:
    assert output.is_contiguous() and other.is_contiguous()
    (tokens, count, size), strides = output.shape, (*log_sums.stride(), *other_sums.stride())
    _join_attention[(tokens,)](output, log_sums, other, other_sums, *strides, count, size, _block(count), _block(size))


@triton.jit(do_not_specialize=["head_stride", "other_head_stride"])
def _join_attention(
    output: tl.tensor,
    log_sums: tl.tensor,
    other: tl.tensor,
    other_sums: tl.tensor,
    token_stride: int,
    head_stride: int,
    other_token_stride: int,
    other_head_stride: int,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    log_sums += _row() * token_stride + head * head_stride
    first_sum = _load(log_sums, head < COUNT)
    other_sum = _load(other_sums + _row() * other_token_stride + head * other_head_stride, head < COUNT)
    places, mask = (_row() * COUNT + head) * SIZE + column, (head < COUNT) & (column < SIZE)
    first = _load(output + places, mask)
    tl.store(output + places, first + (_load(other + places, mask) - first) * tl.sigmoid(other_sum - first_sum), mask)
    tl.debug_barrier()  # other warps read the log-sums too
    tl.store(
        log_sums, tl.maximum(first_sum, other_sum) + tl.log(1 + tl.exp(-tl.abs(other_sum - first_sum))), head < COUNT
    )


def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    (tokens, count), width = places.shape, rows.shape[1]
    sums, block = rows.new_empty(tokens, width), _block(width)
    _sum_rows[tokens, math.ceil(width / block)](rows.contiguous(), places.contiguous(), sums, count, width, block)
    return sums


@triton.jit
def _sum_rows(
    rows: tl.tensor, places: tl.tensor, sums: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column, total = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
    for index in tl.static_range(COUNT):
        place = tl.load(places + _row() * COUNT + index).to(tl.int64)
        total += _load(rows + place * WIDTH + column, column < WIDTH)
    tl.store(sums + _row() * WIDTH + column, total, column < WIDTH)


def activate(inner: Tensor, weights: Tensor, kind: Activation) -> Tensor:
    width = inner.shape[1] // inputs_of(kind)
    outputs = inner.new_empty(len(inner), width)
    _activate[(len(inner),)](inner.contiguous(), weights.contiguous(), outputs, kind, width, _block(width), num_warps=2)
    return outputs


@triton.jit
def _activation(inner: tl.tensor, column: tl.tensor, KIND: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A row's activations at these columns, and their slopes by the gate and by the up. A ReLU has only an up."""
    mask = column < WIDTH
    if KIND == "squared relu":
        up = tl.maximum(_load(inner + _row() * WIDTH + column, mask), 0, tl.PropagateNan.ALL)
        value, by_gate, by_up = up * up, up, 2 * up
    else:
        places = _row() * 2 * WIDTH + column
        gate, up = _load(inner + places, mask), _load(inner + places + WIDTH, mask)
        if KIND == "clamped swiglu":
            gate_is_free, up_is_free = gate <= _LIMIT, tl.abs(up) <= _LIMIT
            gate = tl.where(gate > _LIMIT, _LIMIT, gate)
            up = tl.where(up > _LIMIT, _LIMIT, tl.where(up < -_LIMIT, -_LIMIT, up)) + 1
            sigmoid = tl.sigmoid(gate * _SLOPE)
            by_gate = tl.where(gate_is_free, up * sigmoid * (1 + gate * _SLOPE * (1 - sigmoid)), 0)
            by_up = tl.where(up_is_free, gate * sigmoid, 0)
        else:
            sigmoid = tl.sigmoid(gate)
            by_gate, by_up = up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid
        value = gate * sigmoid * up
    return value, by_gate, by_up


@triton.jit
def _activate(
    inner: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    weight = tl.load(weights + _row()).to(tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        value, _by_gate, _by_up = _activation(inner, column, KIND, WIDTH)
        tl.store(outputs + _row() * WIDTH + column, value * weight, column < WIDTH)


def activate_backward(grad: Tensor, inner: Tensor, weights: Tensor, kind: Activation) -> tuple[Tensor, Tensor]:
    (rows, width), inputs = grad.shape, (grad.contiguous(), inner.contiguous(), weights.contiguous())
    grads = inner.new_empty(inner.shape), weights.new_empty(rows)
    _activate_backward[(rows,)](*inputs, *grads, kind, width, _block(width), num_warps=2)
    return grads


@triton.jit
def _activate_backward(
    grad_outputs: tl.tensor,
    inner: tl.tensor,
    weights: tl.tensor,
    grad_inner: tl.tensor,
    grad_weights: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    weight, grad_weight = tl.load(weights + _row()).to(tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        value, by_gate, by_up = _activation(inner, column, KIND, WIDTH)
        mask = column < WIDTH
        grad = _load(grad_outputs + _row() * WIDTH + column, mask)
        if KIND == "squared relu":
            tl.store(grad_inner + _row() * WIDTH + column, grad * weight * by_up, mask)
        else:
            tl.store(grad_inner + _row() * 2 * WIDTH + column, grad * weight * by_gate, mask)
            tl.store(grad_inner + _row() * 2 * WIDTH + WIDTH + column, grad * weight * by_up, mask)
        grad_weight += grad * value
    tl.store(grad_weights + _row(), tl.sum(grad_weight))


def summarise_logits(logits: Tensor, scale: float, places: Tensor, picked: Tensor, summary: Tensor) -> None:
    assert picked.is_contiguous() and summary.stride(1) == 1
    (rows, width), count = logits.shape, places.shape[1]
    tensors = logits.contiguous(), places.contiguous(), picked, *summary
    _summarise_logits[(rows,)](*tensors, scale, width, count, _block(width))


@triton.jit(do_not_specialize_on_alignment=["log_sums", "entropies"])
def _summarise_logits(
    logits: tl.tensor,
    places: tl.tensor,
    picked: tl.tensor,
    log_sums: tl.tensor,
    entropies: tl.tensor,
    scale: float,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    logits += _row() * WIDTH
    # Running sums of exp(x) and of x exp(x), where x is a logit less the highest so far.
    peak, total, moment = tl.load(logits) * scale, 0.0, 0.0
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        scaled = tl.where(column < WIDTH, _load(logits + column, column < WIDTH) * scale, peak)
        higher = tl.maximum(peak, tl.max(scaled))
        powers, shrink = tl.where(column < WIDTH, tl.exp(scaled - higher), 0), tl.exp(peak - higher)
        moment = (moment + (peak - higher) * total) * shrink + tl.sum(powers * (scaled - higher))
        peak, total = higher, total * shrink + tl.sum(powers)
    tl.store(log_sums + _row(), peak + tl.log(total))
    tl.store(entropies + _row(), tl.log(total) - moment / total)
    for index in range(COUNT):
        place = tl.load(places + _row() * COUNT + index)
        if (place >= 0) & (place < WIDTH):
            tl.store(picked + _row() * COUNT + index, tl.load(logits + place) * scale)


def logits_backward(
    logits: Tensor,
    scale: float,
    places: Tensor,
    summary: Tensor,
    grad_logprobs: Tensor,
    grad_entropy: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    (rows, width), grad = logits.shape, logits.new_empty(logits.shape, dtype=dtype)
    inputs = logits, places, *summary, grad_logprobs, grad_entropy
    tensors = (None if tensor is None else tensor.contiguous() for tensor in inputs)
    grid = rows, math.ceil(width / _block(width))
    _logits_backward[grid](*tensors, grad, scale, width, places.shape[1], _block(width))
    return grad


@triton.jit(do_not_specialize_on_alignment=["entropies"])
def _logits_backward(
    logits: tl.tensor,
    places: tl.tensor,
    log_sums: tl.tensor,
    entropies: tl.tensor,
    grad_logprobs: tl.tensor,
    grad_entropy: tl.tensor,
    grad_logits: tl.tensor,
    scale: float,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    log_p = _load(logits + _row() * WIDTH + column, column < WIDTH) * scale - tl.load(log_sums + _row())
    p, grad = tl.exp(log_p), tl.zeros([BLOCK], tl.float32)
    for index in range(COUNT):
        is_target = column == tl.load(places + _row() * COUNT + index)
        grad += tl.load(grad_logprobs + _row() * COUNT + index) * (is_target.to(tl.float32) - p)
    if grad_entropy is not None:
        grad -= tl.load(grad_entropy + _row()) * p * (log_p + tl.load(entropies + _row()))
    tl.store(grad_logits + _row() * WIDTH + column, grad * scale, column < WIDTH)


def adamw(values: Tensor, gradient: Tensor, master: Tensor, mean: Tensor, square: Tensor, step: AdamStep) -> None:
    rate, correction = step.lr / (1 - step.beta1**step.number), (1 - step.beta2**step.number) ** -0.5
    numbers = step.clipping, 1 - step.beta1, 1 - step.beta2, rate, correction, step.eps, step.lr * step.weight_decay
    tensors = values, gradient, master, mean, square
    blocks = math.ceil(len(master) / _WIDEST_BLOCK)
    _adamw[(blocks,)](*tensors, len(master), *map(float, numbers), _WIDEST_BLOCK, num_warps=8)


@triton.jit
def _adamw(
    values: tl.tensor,
    gradients: tl.tensor,
    masters: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    count: tl.int64,
    clipping: float,
    mean_share: float,
    square_share: float,
    rate: float,
    correction: float,
    eps: float,
    decay: float,
    BLOCK: tl.constexpr,
) -> None:
    places = _row() * BLOCK + tl.arange(0, BLOCK)
    mask = places < count
    gradient, master = _load(gradients + places, mask) * clipping, _load(masters + places, mask)
    mean, square = _load(means + places, mask), _load(squares + places, mask)
    mean += (gradient - mean) * mean_share
    square += (gradient * gradient - square) * square_share
    master -= master * decay + rate * mean / (tl.sqrt_rn(square) * correction + eps)
    tl.store(means + places, mean, mask)
    tl.store(squares + places, square, mask)
    tl.store(masters + places, master, mask)
    tl.store(values + places, master, mask)
