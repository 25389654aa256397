"""The attention blocks' modules, over packed sequences with shared prompts: grouped-query attention, and MLA.

Megatron's own need Transformer Engine for packed input, and their rope ignores explicit positions.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from moerl.backend import ops, parallel
from moerl.backend.flash import Spans, flash_backward, flash_forward
from moerl.backend.layers import Place, RMSNorm, RMSNormOverRanks, joined_heads, local_groups, local_heads, local_share
from moerl.backend.packed import Packed, SharedPrompts
from moerl.models import blocks
from moerl.models.blocks.attention import LATENT_EPS


class Attention(torch.nn.Module):
    """Grouped-query attention. If more ranks divide the heads than there are KV heads, several share one."""

    def __init__(self, block: blocks.Attention, place: Place) -> None:
        super().__init__()
        self._block, width = block, block.heads * block.head_dim
        self.linear_qkv = place.column_linear(place.arch.hidden, block.projected_rows, block.qkv_bias)
        self.q_layernorm, self.k_layernorm = (_qk_norm(block, place, heads) for heads in (block.heads, block.kv_heads))
        self.sinks = place.parameter(block.heads) if block.sinks else None
        self.core_attention = place.kernels.attention(place, block.scale, block.window)
        self.linear_proj = place.row_linear(width, place.arch.hidden, block.output_bias)

    def forward(self, hidden: Tensor, packed: Packed) -> Tensor:
        block, size = self._block, self._block.head_dim
        grouped = local_groups(self.linear_qkv(hidden)[0], block.kv_heads)
        query, key, value = grouped.split([block.query_rows // block.kv_heads, size, size], dim=-1)
        query = local_heads(query, block.kv_heads, block.query_rows // block.heads)
        if block.gated:
            query, gate = query.chunk(2, dim=-1)
        if block.qk_norm:  # its kernel copies a view anyway, and saving one would keep the whole projection
            query, key = self.q_layernorm(query.contiguous()), self.k_layernorm(key.contiguous())
        sinks = None if self.sinks is None else local_share(self.sinks)
        attended = self.core_attention(query, key, value, packed, sinks)
        if block.gated:
            attended = attended * gate.sigmoid()
        return self.linear_proj(joined_heads(attended))[0]


class LatentAttention(torch.nn.Module):
    """Multi-head latent attention (MLA), expanded to ordinary heads."""

    def __init__(self, block: blocks.LatentAttention, place: Place) -> None:
        super().__init__()
        self._block, hidden = block, place.arch.hidden
        query_rank, kv_rank, value_width = block.query_rank, block.key_value_rank, block.heads * block.value_dim
        self.q_down = place.linear(hidden, query_rank) if query_rank else torch.nn.Identity()
        self.q_norm = RMSNorm(place.config, query_rank, LATENT_EPS) if query_rank else torch.nn.Identity()
        self.q_up = place.column_linear(query_rank or hidden, block.heads * block.head_dim)
        self.kv_down = place.linear(hidden, kv_rank + block.rope_dim)
        self.kv_norm = RMSNorm(place.config, kv_rank, LATENT_EPS)
        self.kv_up = place.column_linear(kv_rank, block.heads * (block.head_dim - block.rope_dim) + value_width)
        self.core_attention = place.kernels.attention(place, block.scale, None)
        self.linear_proj = place.row_linear(value_width, hidden)

    def forward(self, hidden: Tensor, packed: Packed) -> Tensor:
        head_dim, rope_dim, value_dim = self._block.head_dim, self._block.rope_dim, self._block.value_dim
        query = local_groups(self.q_up(self.q_norm(self.q_down(hidden)))[0], self._block.heads)
        latent, shared_key = self.kv_down(hidden).split([self._block.key_value_rank, rope_dim], dim=-1)
        expanded = local_groups(self.kv_up(self.kv_norm(latent))[0], self._block.heads)
        key, value = expanded.split([head_dim - rope_dim, value_dim], dim=-1)
        shared_key = gather_from_sequence_parallel_region(shared_key.contiguous(), group=parallel.sequence_group())

        attended = self.core_attention(
            _rope_dims_first(*query.split([head_dim - rope_dim, rope_dim], dim=-1)),
            _rope_dims_first(key, shared_key.expand(-1, key.shape[1], -1)),
            F.pad(value, (0, head_dim - value_dim)),  # the fused kernels take one head size
            packed,
        )
        return self.linear_proj(joined_heads(attended[..., :value_dim]))[0]


class PackedAttention(torch.nn.Module):
    """Rope, and then causal attention within each packed sequence, on [tokens, heads, head_dim] tensors."""

    def __init__(self, scale: float | None, window: int | None = None) -> None:
        super().__init__()
        self.scale, self.window = scale, window

    def forward(self, query: Tensor, key: Tensor, value: Tensor, packed: Packed, sinks: Tensor | None = None) -> Tensor:
        query, key, spans, shared = rotate(query, packed), rotate(key, packed), packed.spans, packed.shared
        if self.window:
            (spans, rows), shared = packed.windowed(self.window), None
            if rows is not None:
                key, value = key.index_select(0, rows), value.index_select(0, rows)
        return _Attend.apply(query, key, value.contiguous(), sinks, spans, shared, self.scale)


def rotate(heads: Tensor, packed: Packed) -> Tensor:
    """Apply rope to queries or keys, at the micro-batch's positions, if the model has any."""
    return _Rotate.apply(heads, packed.cos, packed.sin) if packed.cos.shape[-1] else heads.contiguous()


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
    """Attention with shared prompts, in two calls.

    Every span attends to itself. Then all responses to a shared prompt attend to it together, as one span. The two
    softmaxes are joined by their log-sums, so a prompt's keys and values are never copied for its responses. A sink
    joins in the same way, so the kernels need not know of it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        spans: Spans,
        shared: SharedPrompts | None,
        scale: float | None,
    ) -> Tensor:
        output, log_sums = flash_forward(query, key, value, spans, scale)
        if shared:
            rows, prompts = shared.responses, shared.prompts
            others = flash_forward(query[rows], key[prompts], value[prompts], shared.spans, scale)
            ops.active.join_attention(output[rows], log_sums[rows], *others)
        if sinks is not None:
            output.mul_((log_sums - sinks).sigmoid_()[..., None])
            log_sums = log_sums.logaddexp(sinks.float())
        ctx.save_for_backward(query, key, value, sinks, output, log_sums)
        ctx.spans, ctx.shared, ctx.scale = spans, shared, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_sums = ctx.saved_tensors
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            grad_sinks = -((sinks - log_sums).exp_() * (grad * output).sum(-1, dtype=torch.float32)).sum(0)
        grads = flash_backward(grad, query, key, value, output, log_sums, ctx.spans, ctx.scale)
        if ctx.shared:
            spans, rows, prompts = ctx.shared
            inputs = query[rows], key[prompts], value[prompts]
            others = flash_backward(grad[rows], *inputs, output[rows], log_sums[rows], spans, ctx.scale)
            for total, place, other in zip(grads, (rows, prompts, prompts), others, strict=True):
                total[place].add_(other)
        return *grads, grad_sinks, None, None, None


def _qk_norm(block: blocks.Attention, place: Place, heads: int) -> torch.nn.Module:
    if block.qk_norm == "all heads":
        return RMSNormOverRanks(place.config, heads * block.head_dim, place.arch.norm_eps)
    return place.norm(block.head_dim) if block.qk_norm else torch.nn.Identity()


def _rope_dims_first(still: Tensor, rotating: Tensor) -> Tensor:
    """Reorder a head for `rotate`, which takes two halves at its start. MLA rotates neighbouring pairs at its end."""
    return torch.cat([rotating[..., 0::2], rotating[..., 1::2], still], dim=-1)
