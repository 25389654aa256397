"""Fused attention over spans of packed tokens, on a GPU and on a CPU.

Queries, keys and values are [tokens, heads, head_dim]. Log-sums, the log-sum-exp of each softmax, are [tokens, heads],
and let two attention calls be joined. PyTorch's public functions give no gradient through a log-sum, so these call the
fused operators beneath them.
"""

import importlib.util
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import attention

from moerl.errors import InputError

_aten = torch.ops.aten


@dataclass(frozen=True)
class Spans:
    """The runs of queries and of keys, end to end, in one attention call.

    Each run of queries attends to the run of keys with the same number. No run is empty.
    """

    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    is_causal: bool
    device: torch.device
    window: int | None = None
    """How many keys a query sees, up to its own. A run of keys may then begin before its queries."""

    @property
    def window_options(self) -> dict[str, int]:
        """The GPU kernel's arguments for the window."""
        return {"window_size_left": self.window - 1, "window_size_right": 0} if self.window else {}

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


def choose_kernel() -> str:
    """Put the fastest kernel that is installed for this GPU behind PyTorch's operators, and return its name."""
    is_hopper = torch.cuda.get_device_capability()[0] == 9
    if not (is_hopper and importlib.util.find_spec("flash_attn_interface")):
        return "FlashAttention-2, from PyTorch"
    try:
        attention.activate_flash_attention_impl("FA3")
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(
            f"FlashAttention-3 is installed but does not load ({error}). Reinstall it for this torch, or uninstall it."
        ) from None
    return "FlashAttention-3"


def flash_forward(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Run fused attention over `spans`, and return its output and log-sums."""
    if query.is_cpu:
        kernel = _aten._scaled_dot_product_flash_attention_for_cpu
        queries, keys = spans.by_shape
        output, log_sums = _on_cpu(
            kernel, spans, scale, query=queries.split(query), key=keys.split(key), value=keys.split(value)
        )
        return queries.join(output), queries.join(log_sums)
    output, log_sums, *_ = _aten._flash_attention_forward(
        query, key, value, *spans.bounds, 0.0, spans.is_causal, False, scale=scale, **spans.window_options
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
        by_query, by_key, by_value = _on_cpu(
            kernel,
            spans,
            scale,
            grad_out=queries.split(grad),
            query=queries.split(query),
            key=keys.split(key),
            value=keys.split(value),
            out=queries.split(output),
            logsumexp=queries.split(log_sums),
        )
        return queries.join(by_query), keys.join(by_key), keys.join(by_value)
    dropout_state = query.new_empty(2, dtype=torch.uint64), query.new_empty(0)  # there is no dropout to read it
    tensors = grad.contiguous(), query, key, value, output, log_sums.T.contiguous()
    return _aten._flash_attention_backward(
        *tensors, *spans.bounds, 0.0, spans.is_causal, *dropout_state, scale=scale, **spans.window_options
    )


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


def _on_cpu(kernel: Callable[..., Any], spans: Spans, scale: float | None, **inputs: list[Tensor]) -> Iterator[Any]:
    """Call a CPU's `kernel` on each batch of the `inputs`, and group the results by the kernel's output."""

    def call(*batch: Tensor) -> Any:
        given = dict(zip(inputs, batch, strict=True))
        mask = _window_mask(given["query"], given["key"], spans.window) if spans.window else None
        return kernel(**given, dropout_p=0.0, is_causal=spans.is_causal and mask is None, attn_mask=mask, scale=scale)

    return zip(*map(call, *inputs.values()), strict=True)


def _window_mask(query: Tensor, key: Tensor, window: int) -> Tensor:
    """What to add to a batch's scores for a window. The last query stands at the last key, as in the GPU's kernel."""
    queries, keys = query.shape[2], key.shape[2]
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return query.new_zeros(queries, keys).masked_fill_((behind < 0) | (behind >= window), -torch.inf)
