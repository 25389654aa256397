"""Activation checkpointing: a block keeps only its input, perhaps in host memory, and runs again for its gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from moerl.backend import parallel
from moerl.backend.offload import pinned_empty
from moerl.backend.packed import Packed


@dataclass
class _Input:
    """One block's input, while it waits for the backward pass."""

    values: Tensor | None
    """The tensor on the GPU, if it is there or on its way."""
    buffer: Tensor
    shape: torch.Size
    earlier: "_Input | None"
    """The input of the recomputed block before, in the same micro-batch."""

    @property
    def on_host(self) -> Tensor:
        return self.buffer[: self.shape.numel()].view(self.shape)


class OffloadedInputs:
    """The recomputed blocks' inputs in pinned host memory. A second stream copies each while its neighbour computes.

    The streams wait for each other once in a block, and the host never does. `record_stream` would instead keep every
    input allocated for as long as the host runs ahead of the GPU.
    """

    def __init__(self, elements: int) -> None:
        """Each buffer gets at least this many `elements`, so that it serves every micro-batch of the run."""
        self._elements, self._spare = elements, list[Tensor]()
        self._runtime = torch.get_device_module(parallel.device())
        self._stream = self._runtime.Stream()
        self._leaving: _Input | None = None

    def put(self, hidden: Tensor, earlier: _Input | None) -> _Input:
        """Start copying `hidden` to the host, and let go of the input before it."""
        self._meet()
        if self._leaving is not None:
            self._leaving.values = None
        buffer = self._spare.pop() if self._spare else None
        if buffer is None or len(buffer) < hidden.numel():
            buffer = pinned_empty([max(self._elements, hidden.numel())], hidden.dtype)
        self._leaving = kept = _Input(hidden.detach(), buffer, hidden.shape, earlier)
        with self._runtime.stream(self._stream):
            kept.on_host.copy_(hidden, non_blocking=True)
        return kept

    def take(self, kept: _Input) -> Tensor:
        """Return the input, and start fetching the one that the backward pass needs next."""
        self._fetch(kept)
        self._meet()
        if kept.earlier is not None:
            self._fetch(kept.earlier)
        if kept is self._leaving:
            self._leaving = None
        self._spare.append(kept.buffer)
        hidden, kept.values = kept.values, None
        assert hidden is not None
        return hidden

    def _fetch(self, kept: _Input) -> None:
        if kept.values is None:
            kept.values = torch.empty(kept.shape, dtype=kept.buffer.dtype, device=parallel.device())
            self._stream.wait_stream(self._runtime.current_stream())  # which may still be using that memory
            with self._runtime.stream(self._stream):
                kept.values.copy_(kept.on_host, non_blocking=True)

    def _meet(self) -> None:
        computing = self._runtime.current_stream()
        computing.wait_stream(self._stream)
        self._stream.wait_stream(computing)


def recomputed(
    block: Callable[[Tensor, Packed], Tensor], hidden: Tensor, packed: Packed, offloaded: OffloadedInputs | None
) -> Tensor:
    """`block(hidden, packed)`, which saves no activations. With `offloaded`, its input leaves the GPU too."""
    return _Recompute.apply(hidden, block, packed, offloaded)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, block: Callable[..., Tensor], packed: Packed, offloaded: OffloadedInputs | None
    ) -> Tensor:
        ctx.block, ctx.packed, ctx.offloaded = block, packed, offloaded
        if offloaded is None:
            ctx.save_for_backward(hidden)
        else:
            ctx.kept = packed.last_offloaded = offloaded.put(hidden, packed.last_offloaded)
        return block(hidden, packed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden = ctx.saved_tensors[0] if ctx.offloaded is None else ctx.offloaded.take(ctx.kept)
        hidden, packed = hidden.detach().requires_grad_(), ctx.packed
        packed.is_recomputing = True
        with torch.enable_grad(), parametrize.cached():  # one merge with LoRA serves both passes
            ctx.block(hidden, packed).backward(grad)
        packed.is_recomputing = False
        return hidden.grad, None, None, None
