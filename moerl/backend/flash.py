"""PyTorch's fused attention over packed spans, with the log-sums that let two calls be joined.

Its public functions give no gradient through a log-sum, so these call the operators beneath them.
Heads are [tokens, heads, head_dim], and log-sums [tokens, heads].
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

_aten = torch.ops.aten


@dataclass(frozen=True)
class Spans:
    """Runs of queries, end to end. Each attends to the run of keys with the same number. None is empty."""

    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    is_causal: bool
    device: torch.device

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor, int, int]:
        queries, keys = (
            torch.tensor([0, *itertools.accumulate(own)], dtype=torch.int32).to(self.device, non_blocking=True)
            for own in (self.query_lengths, self.key_lengths)
        )
        # Told that the longest span has one query, the GPU's kernel regroups the heads, and the log-sums with them.
        return queries, keys, max(2, *self.query_lengths), max(self.key_lengths)

    @cached_property
    def by_shape(self) -> tuple["_Batches", "_Batches"]:
        """A CPU has no variable-length kernel, so spans of one shape make one batched call."""
        shapes = sorted(Counter(zip(self.query_lengths, self.key_lengths, strict=True)).items())
        order = np.lexsort((self.key_lengths, self.query_lengths))
        queries, keys = (
            _Batches.of(np.array(lengths), order, [(count, shape[side]) for shape, count in shapes])
            for side, lengths in enumerate((self.query_lengths, self.key_lengths))
        )
        return queries, keys


def forward(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float | None) -> tuple[Tensor, Tensor]:
    """The output and its log-sums."""
    if query.is_cpu:
        kernel = partial(_aten._scaled_dot_product_flash_attention_for_cpu, is_causal=spans.is_causal, scale=scale)
        queries, keys = spans.by_shape
        output, log_sums = _each(kernel, queries.split(query), keys.split(key), keys.split(value))
        return queries.join(output), queries.join(log_sums)
    output, log_sums, *_ = _aten._flash_attention_forward(
        query, key, value, *spans.bounds, 0.0, spans.is_causal, False, scale=scale
    )
    return output, log_sums.T


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sums: Tensor,
    spans: Spans,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """These keys' part of the gradients. `output` and `log_sums` are over all keys that the queries see."""
    if query.is_cpu:
        kernel = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        queries, keys = spans.by_shape
        by_query, by_key, by_value = _each(
            partial(kernel, dropout_p=0.0, is_causal=spans.is_causal, scale=scale),
            *map(queries.split, (grad, query)),
            *map(keys.split, (key, value)),
            *map(queries.split, (output, log_sums)),
        )
        return queries.join(by_query), keys.join(by_key), keys.join(by_value)
    dropout_state = torch.zeros(2, dtype=torch.uint64, device=query.device), query.new_empty(0)
    tensors = grad.contiguous(), query, key, value, output, log_sums.T.contiguous()
    return _aten._flash_attention_backward(*tensors, *spans.bounds, 0.0, spans.is_causal, *dropout_state, scale=scale)


@dataclass(frozen=True)
class _Batches:
    rows: Tensor
    """The tokens, in the batches' order."""
    shapes: list[tuple[int, int]]
    """Spans in each batch, and their length."""

    @classmethod
    def of(cls, lengths: np.ndarray, order: np.ndarray, shapes: list[tuple[int, int]]) -> "_Batches":
        shifts = lengths.cumsum()[order] - lengths[order].cumsum()
        return cls(torch.from_numpy(np.arange(lengths.sum()) + shifts.repeat(lengths[order])), shapes)

    def split(self, tokens: Tensor) -> list[Tensor]:
        """Each [spans, heads, length, ...]"""
        parts = tokens.index_select(0, self.rows).split([count * length for count, length in self.shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, parts: tuple[Tensor, ...]) -> Tensor:
        joined = torch.cat([part.transpose(1, 2).flatten(0, 1) for part in parts])
        return torch.empty_like(joined).index_copy_(0, self.rows, joined)


def _each(kernel: Callable[..., Any], *batches: list[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    return zip(*map(kernel, *batches), strict=True)
