"""The operators under recurrent layers, over packed spans: a short convolution, the delta rule and Mamba-2's scan.

Each has a memory, which stops at a span's edge. A response to a shared prompt starts from that prompt's memory instead.
So a scan runs in two waves: the prompts, and then the responses. `ops.plain_recurrence` says what each pass computes.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moerl.backend.ops import plain_recurrence
from moerl.backend.ops.plain_recurrence import CHUNK


@dataclass(frozen=True)
class Wave:
    """Spans that one call of a scan takes, because none of them continues another."""

    lengths: tuple[int, ...]
    device: torch.device

    @cached_property
    def bounds(self) -> Tensor:
        """[spans + 1], the kernels' `cu_seqlens`."""
        return _sent([0, *itertools.accumulate(self.lengths)], self.device)

    @cached_property
    def chunks(self) -> Tensor:
        """[chunks, 2], each chunk's span and its number there. fla would wait for the GPU to work these out."""
        return _sent(np.stack(_chunks_of(self.lengths), 1), self.device)


@dataclass(frozen=True)
class Lineage:
    """A micro-batch's spans, end to end, and which shared prompt each continues. No span is empty.

    The responses come after all prompts, in their prompts' order, and only padding follows them. Make one for each
    micro-batch: it keeps the indices that every layer's kernels read.
    """

    lengths: tuple[int, ...]
    parents: tuple[int, ...]
    """For each span, the index of the shared prompt that it continues, or -1."""
    device: torch.device

    def __post_init__(self) -> None:
        assert len(self.lengths) == len(self.parents) and min(self.lengths) > 0
        assert max(self.parents) < self._prompts and self._sources == sorted(self._sources), "spans out of order"

    @cached_property
    def waves(self) -> tuple[Wave, ...]:
        """The spans before the first response, and then any others."""
        parts = self.lengths[: self._prompts], self.lengths[self._prompts :]
        return tuple(Wave(lengths, self.device) for lengths in parts if lengths)

    @cached_property
    def sources(self) -> Tensor:
        """For each span of the second wave, its prompt. Padding has the number after the last prompt's."""
        return _sent(self._sources, self.device)

    @cached_property
    def families(self) -> Tensor:
        """[prompts + 1], where each prompt's responses begin among the spans of the second wave."""
        return _sent(np.searchsorted(self._sources, np.arange(self._prompts + 1)), self.device)

    @cached_property
    def blocks(self) -> Tensor:
        """[chunks, 5], each chunk's first token, its span's start and end, and its prompt's, which are 0 if none."""
        ends, parents = np.cumsum(self.lengths), np.array(self.parents)
        edges, (spans, numbers) = np.stack([ends - self.lengths, ends], 1), _chunks_of(self.lengths)
        of_prompts = np.where(parents[:, None] < 0, 0, edges[parents])
        return _sent(np.column_stack([edges[spans, 0] + numbers * CHUNK, edges[spans], of_prompts[spans]]), self.device)

    @cached_property
    def _prompts(self) -> int:
        return next((span for span, parent in enumerate(self.parents) if parent >= 0), len(self.parents))

    @cached_property
    def _sources(self) -> list[int]:
        return [self._prompts if parent < 0 else parent for parent in self.parents[self._prompts :]]


@cache
def kernels() -> ModuleType:
    """The passes for this machine. A GPU's are imported at first use, since fla takes seconds to import."""
    if not torch.cuda.is_available():
        return plain_recurrence
    from moerl.backend.ops import fused_recurrence

    return fused_recurrence


def convolve(x: Tensor, taps: Tensor, bias: Tensor | None, lineage: Lineage) -> Tensor:
    """The SiLU of a causal depthwise convolution of the [T, C] `x` by the [C, W] `taps`, plus a [C] `bias`."""
    return _Convolve.apply(x, taps, bias, lineage)


def delta_rule(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, lineage: Lineage) -> Tensor:
    """The gated delta rule: S = exp(log_decay) S, then S += k (beta (v - S'k))', and the output is S'q / sqrt(K).

    `query` and `key` are [T, Hk, K], and are brought to unit length here. `value` is [T, H, V], where H is a multiple
    of Hk. `log_decay`, in float32, and `beta` are [T, H].
    """
    passes = kernels().delta_rule, kernels().delta_rule_backward
    return _Scan.apply(*passes, lineage, _Normalise.apply(query), _Normalise.apply(key), value, log_decay, beta)


def selective_scan(x: Tensor, b: Tensor, c: Tensor, log_decay: Tensor, lineage: Lineage) -> Tensor:
    """Mamba-2's scan: S = exp(log_decay) S + b x', and the output is S'c.

    `x` is [T, H, P]. `b` and `c` are [T, G, N], where H is a multiple of G. `log_decay` is [T, H], in float32.
    """
    return _Scan.apply(kernels().selective_scan, kernels().selective_scan_backward, lineage, c, b, x, log_decay)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, bias: Tensor | None, lineage: Lineage) -> Tensor:
        ctx.save_for_backward(x, taps, bias)
        ctx.lineage = lineage
        return kernels().convolve(x, taps, bias, lineage)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *kernels().convolve_backward(grad, *ctx.saved_tensors, ctx.lineage), None


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor) -> Tensor:
        units, inverse_lengths = kernels().normalise(heads)
        ctx.save_for_backward(units, inverse_lengths)
        return units

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return kernels().normalise_backward(grad, *ctx.saved_tensors)


class _Scan(torch.autograd.Function):
    """A scan in waves. It saves each prompt's last state once, and not the copy that each response starts from."""

    @staticmethod
    def forward(
        ctx: Any, scan: Callable[..., Any], scan_backward: Callable[..., Any], lineage: Lineage, *inputs: Tensor
    ) -> Tensor:
        inputs = tuple(tensor.contiguous() for tensor in inputs)
        (prompts, *responses), parts = lineage.waves, _by_wave(inputs, lineage)
        output, finals, kept = scan(parts[0], None, prompts, bool(responses))
        if responses:
            others, _, more = scan(parts[1], _starts(finals, lineage), responses[0], False)
            output, kept = torch.cat([output, others]), (*kept, *more)
        ctx.save_for_backward(finals, *inputs, *kept)
        ctx.scan_backward, ctx.lineage, ctx.count = scan_backward, lineage, len(inputs)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        lineage, (finals, *saved) = ctx.lineage, ctx.saved_tensors
        parts, kept = _by_wave([grad.contiguous(), *saved[: ctx.count]], lineage), saved[ctx.count :]

        def of_wave(number: int, starts: Tensor | None, grad_finals: Tensor | None) -> Any:
            (wave_grad, *inputs), each = parts[number], len(kept) // len(parts)
            wave_kept = kept[number * each : (number + 1) * each]
            return ctx.scan_backward(wave_grad, grad_finals, inputs, starts, lineage.waves[number], wave_kept)

        if finals is None:
            return None, None, None, *of_wave(0, None, None)[0]
        of_responses, of_states = of_wave(1, _starts(finals, lineage), None)
        # In a fixed order, which `index_add` would not keep on a GPU. Checking the offsets would wait for it.
        of_states = torch.segment_reduce(of_states, "sum", offsets=lineage.families, unsafe=True, initial=0)
        of_prompts, _ = of_wave(0, None, of_states)
        return None, None, None, *map(torch.cat, zip(of_prompts, of_responses, strict=True))


def _by_wave(tensors: Sequence[Tensor], lineage: Lineage) -> list[tuple[Tensor, ...]]:
    """For each wave, views of its tokens in all the `tensors`."""
    sizes = [sum(wave.lengths) for wave in lineage.waves]
    return list(zip(*(tensor.split(sizes) for tensor in tensors), strict=True))


def _starts(finals: Tensor, lineage: Lineage) -> Tensor:
    """The second wave's first states, from the first wave's last. Padding starts from zero."""
    if lineage.parents[-1] < 0:
        finals = F.pad(finals, (0, 0, 0, 0, 0, 0, 0, 1))
    return finals.index_select(0, lineage.sources)


def _chunks_of(lengths: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each chunk's span, and its number within that span."""
    counts = -(-np.array(lengths) // CHUNK)
    spans = np.arange(len(counts)).repeat(counts)
    return spans, np.arange(len(spans)) - (counts.cumsum() - counts)[spans]


def _sent(indices: Any, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(indices, dtype=np.int64)).to(device, non_blocking=True)
