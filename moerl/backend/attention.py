"""Causal attention within each packed sequence. Tensors are [tokens, heads, head_dim]."""

from typing import Any

import torch
from torch import Tensor

from moerl.backend import flash, ops
from moerl.backend.packed import Packed


class PackedAttention(torch.nn.Module):
    """It applies rope itself, because Megatron's packed rope ignores explicit positions."""

    def __init__(self, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self.scale = softmax_scale

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, *, packed_seq_params: Packed, **_: Any
    ) -> Tensor:
        packed = packed_seq_params
        return _Attend.apply(rotate(query, packed), rotate(key, packed), value.contiguous(), packed, self.scale)


def rotate(heads: Tensor, packed: Packed) -> Tensor:
    return _Rotate.apply(heads, packed.cos, packed.sin)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return ops.active.rotate(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return ops.active.rotate(grad, cos, sin, -1), None, None


class _Attend(torch.autograd.Function):
    """Every span attends to itself. Then all responses to a shared prompt attend to it together, as one span.

    The two softmaxes are joined by their log-sums, so a prompt's keys and values are never copied for its responses.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, packed: Packed, scale: float | None) -> Tensor:
        output, log_sums = flash.forward(query, key, value, packed.spans, scale)
        if shared := packed.shared:
            spans, rows, prompts = shared
            others = flash.forward(query[rows], key[prompts], value[prompts], spans, scale)
            ops.active.join_attention(output[rows], log_sums[rows], *others)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.spans, ctx.shared, ctx.scale = packed.spans, packed.shared, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        grads = flash.backward(grad, query, key, value, output, log_sums, ctx.spans, ctx.scale)
        if ctx.shared:
            spans, rows, prompts = ctx.shared
            inputs = query[rows], key[prompts], value[prompts]
            others = flash.backward(grad[rows], *inputs, output[rows], log_sums[rows], spans, ctx.scale)
            for own, place, other in zip(grads, (rows, prompts, prompts), others, strict=True):
                own[place].add_(other)
        return *grads, None, None
