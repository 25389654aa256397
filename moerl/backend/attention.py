"""Attention over packed sequences, with rope, shared prompts and multi-head latent attention (MLA).

Queries, keys and values are [tokens, heads, head_dim]. Log-sums, the log-sum-exp of each softmax, are [tokens, heads],
and let two attention calls be joined. PyTorch's public functions give no gradient through a log-sum, so `flash_forward`
and `flash_backward` call the fused operators beneath them.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from moerl.backend import ops
from moerl.backend.layers import RMSNorm, column_linear, row_linear
from moerl.models.architecture import Architecture

if TYPE_CHECKING:
    from moerl.backend.packed import Packed  # which imports `Spans` from here

_aten = torch.ops.aten
_LATENT_EPS = 1e-6  # transformers and DeepSeek's own code use it, whatever rms_norm_eps is


@dataclass(frozen=True)
class Spans:
    """The runs of queries and of keys, end to end, in one attention call.

    Each run of queries attends to the run of keys with the same number. No run is empty.
    """

    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    is_causal: bool
    device: torch.device

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor, int, int]:
        """The variable-length kernel's `cu_seqlens` of the queries and of the keys, and then their `max_seqlen`."""
        queries, keys = (
            torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(self.device, non_blocking=True)
            for lengths in (self.query_lengths, self.key_lengths)
        )
        # Told that the longest span has one query, the GPU's kernel regroups the heads, and the log-sums with them.
        return queries, keys, max(2, *self.query_lengths), max(self.key_lengths)

    @cached_property
    def by_shape(self) -> tuple["_Batches", "_Batches"]:
        """The queries' and the keys' spans, batched by shape for a CPU, which has no variable-length kernel."""
        shapes = sorted(Counter(zip(self.query_lengths, self.key_lengths, strict=True)).items())
        order = np.lexsort((self.key_lengths, self.query_lengths))
        queries, keys = (
            _Batches.of(np.array(lengths), order, [(count, shape[side]) for shape, count in shapes])
            for side, lengths in enumerate((self.query_lengths, self.key_lengths))
        )
        return queries, keys


class PackedAttention(torch.nn.Module):
    """Causal attention within each packed sequence.

    It applies rope itself, because Megatron's packed rope ignores explicit positions.
    """

    def __init__(self, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self.scale = softmax_scale

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, *, packed_seq_params: "Packed", **_: Any
    ) -> Tensor:
        packed = packed_seq_params
        return _Attend.apply(rotate(query, packed), rotate(key, packed), value.contiguous(), packed, self.scale)


class LatentAttention(torch.nn.Module):
    """Multi-head latent attention (MLA), expanded to ordinary heads.

    Megatron's own MLA needs Transformer Engine, and applies its own rope.
    """

    def __init__(
        self, config: Any, layer_number: int, arch: Architecture, core: Callable[..., torch.nn.Module], **others: Any
    ) -> None:
        super().__init__()
        assert arch.latent is not None
        self._arch, self._latent = arch, arch.latent
        query_rank, kv_rank = arch.latent.query_rank, arch.latent.key_value_rank
        value_width = arch.heads * arch.latent.value_dim

        def down_projection(outputs: int) -> torch.nn.Linear:
            return torch.nn.Linear(arch.hidden, outputs, bias=False, dtype=config.params_dtype)

        self.q_down = down_projection(query_rank) if query_rank else torch.nn.Identity()
        self.q_norm = RMSNorm(config, query_rank, _LATENT_EPS) if query_rank else torch.nn.Identity()
        self.q_up = column_linear(query_rank or arch.hidden, arch.heads * arch.head_dim, config)
        self.kv_down = down_projection(kv_rank + arch.rope_dim)
        self.kv_norm = RMSNorm(config, kv_rank, _LATENT_EPS)
        self.kv_up = column_linear(kv_rank, arch.heads * (arch.head_dim - arch.rope_dim) + value_width, config)
        self.core_attention = core(
            config=config,
            layer_number=layer_number,
            attn_mask_type=AttnMaskType.causal,
            attention_type="self",
            softmax_scale=arch.attention_scale,
            pg_collection=others["pg_collection"],
        )
        self.linear_proj = row_linear(value_width, arch.hidden, config)

    def forward(self, hidden: Tensor, *, packed_seq_params: "Packed", **_: Any) -> Any:
        head_dim, rope_dim, value_dim = self._arch.head_dim, self._arch.rope_dim, self._latent.value_dim
        query = rearrange(self.q_up(self.q_norm(self.q_down(hidden)))[0], "t 1 (h d) -> t h d", d=head_dim)
        latent, shared_key = self.kv_down(hidden).split([self._latent.key_value_rank, rope_dim], dim=-1)
        expanded = rearrange(self.kv_up(self.kv_norm(latent))[0], "t 1 (h d) -> t h d", h=query.shape[1])
        key, value = expanded.split([head_dim - rope_dim, value_dim], dim=-1)
        shared_key = gather_from_sequence_parallel_region(shared_key.contiguous()).expand(-1, key.shape[1], -1)

        attended = self.core_attention(
            _rope_dims_first(*query.split([head_dim - rope_dim, rope_dim], dim=-1)),
            _rope_dims_first(key, shared_key),
            F.pad(value, (0, head_dim - value_dim)),  # the fused kernels take one head size
            None,
            attn_mask_type=AttnMaskType.causal,
            packed_seq_params=packed_seq_params,
        )
        return self.linear_proj(rearrange(attended.view(query.shape)[..., :value_dim], "t h d -> t 1 (h d)"))


def rotate(heads: Tensor, packed: "Packed") -> Tensor:
    """Apply rope to queries or keys, at the micro-batch's positions."""
    return _Rotate.apply(heads, packed.cos, packed.sin)


def flash_forward(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Run fused attention over `spans`, and return its output and log-sums."""
    if query.is_cpu:
        kernel = partial(_aten._scaled_dot_product_flash_attention_for_cpu, is_causal=spans.is_causal, scale=scale)
        queries, keys = spans.by_shape
        output, log_sums = _run_batches(kernel, queries.split(query), keys.split(key), keys.split(value))
        return queries.join(output), queries.join(log_sums)
    output, log_sums, *_ = _aten._flash_attention_forward(
        query, key, value, *spans.bounds, 0.0, spans.is_causal, False, scale=scale
    )
    return output, log_sums.T


def flash_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sums: Tensor,
    spans: Spans,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """These keys' part of the gradients of `query`, `key` and `value`.

    `output` and `log_sums` are over all keys that the queries see.
    """
    if query.is_cpu:
        kernel = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        queries, keys = spans.by_shape
        by_query, by_key, by_value = _run_batches(
            partial(kernel, dropout_p=0.0, is_causal=spans.is_causal, scale=scale),
            *map(queries.split, (grad, query)),
            *map(keys.split, (key, value)),
            *map(queries.split, (output, log_sums)),
        )
        return queries.join(by_query), keys.join(by_key), keys.join(by_value)
    dropout_state = torch.zeros(2, dtype=torch.uint64, device=query.device), query.new_empty(0)
    tensors = grad.contiguous(), query, key, value, output, log_sums.T.contiguous()
    return _aten._flash_attention_backward(*tensors, *spans.bounds, 0.0, spans.is_causal, *dropout_state, scale=scale)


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
    softmaxes are joined by their log-sums, so a prompt's keys and values are never copied for its responses.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, packed: "Packed", scale: float | None) -> Tensor:
        output, log_sums = flash_forward(query, key, value, packed.spans, scale)
        if shared := packed.shared:
            spans, rows, prompts = shared
            others = flash_forward(query[rows], key[prompts], value[prompts], spans, scale)
            ops.active.join_attention(output[rows], log_sums[rows], *others)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.spans, ctx.shared, ctx.scale = packed.spans, packed.shared, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        grads = flash_backward(grad, query, key, value, output, log_sums, ctx.spans, ctx.scale)
        if ctx.shared:
            spans, rows, prompts = ctx.shared
            inputs = query[rows], key[prompts], value[prompts]
            others = flash_backward(grad[rows], *inputs, output[rows], log_sums[rows], spans, ctx.scale)
            for total, place, other in zip(grads, (rows, prompts, prompts), others, strict=True):
                total[place].add_(other)
        return *grads, None, None


@dataclass(frozen=True)
class _Batches:
    """Spans grouped by shape, so that each group makes one batched call of the CPU's kernel."""

    rows: Tensor
    """The tokens' indices, in the batches' order."""
    shapes: list[tuple[int, int]]
    """For each batch, the number of its spans and their length."""

    @classmethod
    def of(cls, lengths: np.ndarray, order: np.ndarray, shapes: list[tuple[int, int]]) -> "_Batches":
        shifts = lengths.cumsum()[order] - lengths[order].cumsum()
        return cls(torch.from_numpy(np.arange(lengths.sum()) + shifts.repeat(lengths[order])), shapes)

    def split(self, tokens: Tensor) -> list[Tensor]:
        """Split packed tokens into one [spans, heads, length, ...] tensor for each batch."""
        parts = tokens.index_select(0, self.rows).split([count * length for count, length in self.shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, parts: tuple[Tensor, ...]) -> Tensor:
        """Put what `split` made back into packed order."""
        joined = torch.cat([part.transpose(1, 2).flatten(0, 1) for part in parts])
        return torch.empty_like(joined).index_copy_(0, self.rows, joined)


def _run_batches(kernel: Callable[..., Any], *batches: list[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Call `kernel` on each batch, and group the results by the kernel's output."""
    return zip(*map(kernel, *batches), strict=True)


def _rope_dims_first(still: Tensor, rotating: Tensor) -> Tensor:
    """Reorder a head for `rotate`, which takes two halves at its start. MLA rotates neighbouring pairs at its end."""
    return torch.cat([rotating[..., 0::2], rotating[..., 1::2], still], dim=-1)
