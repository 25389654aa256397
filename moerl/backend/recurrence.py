"""The operators under recurrent layers, over packed spans: a short convolution, the gated delta rule and Mamba-2's scan.

Each has a memory, which stops at a span's edge. A response to a shared prompt starts from that prompt's memory instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


@dataclass(frozen=True)
class Lineage:
    """A micro-batch's spans, end to end, and which shared prompt each continues. No span is empty."""

    lengths: tuple[int, ...]
    parents: tuple[int, ...]
    """For each span, the index of the shared prompt that it continues, or -1."""
    device: torch.device

    @cached_property
    def previous(self) -> Tensor:
        """[T + 1], where the token before each lies. T stands for none, and leads to itself."""
        ends, parents = np.cumsum(self.lengths), np.array(self.parents)
        previous = np.arange(-1, ends[-1])
        previous[ends - self.lengths] = np.where(parents < 0, ends[-1], ends[parents] - 1)
        previous[-1] = ends[-1]
        return torch.from_numpy(previous).to(self.device)


def convolve(x: Tensor, taps: Tensor, bias: Tensor | None, lineage: Lineage) -> Tensor:
    """The SiLU of a causal depthwise convolution of the [T, C] `x` by the [C, W] `taps`."""
    padded, rows = F.pad(x, (0, 0, 0, 1)), torch.arange(len(x), device=x.device)
    total = x.new_zeros((), dtype=torch.float32) if bias is None else bias.float()
    for tap in reversed(taps.float().unbind(1)):
        total, rows = total + padded[rows] * tap, lineage.previous[rows]
    return F.silu(total).to(x.dtype)


def delta_rule(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, lineage: Lineage) -> Tensor:
    """The gated delta rule: S = exp(log_decay) S, then S += k (beta (v - S'k))', and the output is S'q."""
    query, key = (own.float() * (own.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for own in (query, key))
    return _scan(_delta_chunk, (query * query.shape[-1] ** -0.5, key, value, log_decay, beta), lineage)


def selective_scan(x: Tensor, b: Tensor, c: Tensor, log_decay: Tensor, lineage: Lineage) -> Tensor:
    """Mamba-2's scan: S = exp(log_decay) S + b x', and the output is S'c."""
    return _scan(_linear_chunk, (c, b, x, log_decay), lineage)


def _scan(step: Callable[..., tuple[Tensor, Tensor]], inputs: tuple[Tensor, ...], lineage: Lineage) -> Tensor:
    _, key, value, *_ = inputs
    lengths, parents, tokens = np.array(lineage.lengths), np.array(lineage.parents), len(value)
    starts, counts = lengths.cumsum() - lengths, -(-lengths // CHUNK)
    padded = [torch.cat([own, torch.zeros_like(own[:1])]).float() for own in inputs]
    finals = value.new_zeros(1, value.shape[1], key.shape[2], value.shape[2], dtype=torch.float32)
    places, outputs, sources = [], [], np.zeros(len(lengths) + 1, dtype=np.int64)
    for wave in filter(len, (np.flatnonzero(parents < 0), np.flatnonzero(parents >= 0))):
        spans = wave[np.argsort(-counts[wave], kind="stable")]
        depths, owners = np.nonzero(np.arange(counts[spans[0]])[:, None] < counts[spans])
        offsets = depths[:, None] * CHUNK + np.arange(CHUNK)
        rows = np.where(offsets < lengths[spans][owners, None], starts[spans][owners, None] + offsets, tokens)
        chunks = (own[torch.from_numpy(rows)].transpose(1, 2).split(np.bincount(depths).tolist()) for own in padded)
        states, ended = finals[torch.from_numpy(sources[parents[spans]])], []
        for chunk in zip(*chunks, strict=True):
            states, done = states.split([len(chunk[0]), len(states) - len(chunk[0])])
            heads = (own.repeat_interleave(value.shape[1] // key.shape[1], 1) for own in chunk[:2])
            output, states = step(*heads, *chunk[2:], states)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
            ended.append(done)
        finals, sources[spans] = torch.cat([states, *reversed(ended)]), np.arange(len(spans))
        places.append(rows.ravel())
    order = np.argsort(np.concatenate(places), kind="stable")[:tokens]
    return torch.cat(outputs)[torch.from_numpy(order)].to(value.dtype)


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    total = log_decay.cumsum(-1)
    later = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=total.device).triu(1)
    return total.exp()[..., None], (total[..., :, None] - total[..., None, :]).masked_fill(later, -torch.inf).exp()


def _linear_chunk(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    from_start, kept = _decays(log_decay)
    output = from_start * (q @ state) + (kept * (q @ k.mT)) @ v
    return output, from_start[..., -1:, :] * state + (k * kept[..., -1, :, None]).mT @ v


def _delta_chunk(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    (from_start, kept), beta = _decays(log_decay), beta[..., None]
    written = torch.linalg.solve_triangular(
        beta * kept * (k @ k.mT), beta * (v - from_start * (k @ state)), upper=False, unitriangular=True
    )
    return _linear_chunk(q, k, written, log_decay, state)
