"""This rank's routed experts, as two grouped matmuls."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moerl.backend import cpu_matmul, lora, ops, parallel
from moerl.backend.layers import Place
from moerl.models import blocks
from moerl.models.blocks.feed_forward import inputs_of

_ALIGNMENT = 8  # a grouped matmul takes rows of whole 16 bytes


class GroupedExperts(torch.nn.Module):
    """The experts of the `torch` back end."""

    def __init__(self, block: blocks.Moe, place: Place) -> None:
        super().__init__()
        count, outer = block.experts // parallel.expert_group().size(), block.latent or place.arch.hidden
        self._block, inner = block, inputs_of(block.activation) * block.width
        self.gate_up_proj = place.parameter(count, inner, outer)
        self.down_proj = place.parameter(count, outer, block.width)
        if block.biases:
            self.gate_up_proj_bias, self.down_proj_bias = place.parameter(count, inner), place.parameter(count, outer)

    def forward(self, rows: Tensor, ends: Tensor, gates: Tensor, blank: bool) -> Tensor:
        """Apply the experts, whose `rows` lie together up to their `ends`, and weight each row by its gate.

        A `blank` result has a gradient but no values, which spares the second matmul.
        """
        inner = self._multiply("gate_up_proj", rows, ends, None)
        if self._block.biases:
            # Each row's expert, one-hot. As a product, a bias's gradient is summed in float32 and in a fixed order.
            numbers = torch.arange(len(rows), device=rows.device)[:, None]
            owners = ((F.pad(ends[:-1], (1, 0)) <= numbers) & (numbers < ends)).to(rows.dtype)
            inner.addmm_(owners, self.gate_up_proj_bias)
        activated = _Activate.apply(inner, gates, self._block.activation)
        output = self._multiply("down_proj", activated, ends, rows.shape[1] if blank else None)
        if self._block.biases:
            output.addmm_(owners * gates[:, None].to(rows.dtype), self.down_proj_bias)
        return output

    def _multiply(self, name: str, rows: Tensor, ends: Tensor, blank_width: int | None) -> Tensor:
        def read() -> Tensor:
            return getattr(self, name)

        if adapter := lora.adapter_of(self, name):
            return _AdaptedProduct.apply(rows, ends, read, blank_width, adapter.down, adapter.up, adapter.scale)
        return _Product.apply(rows, ends, read(), blank_width)


def _times(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Each of the [N, a] `rows` times its expert's matrix among the [experts, a, b]."""
    if cpu_matmul.suits(rows, len(matrices)):
        return cpu_matmul.multiply(rows, matrices, ends.tolist())
    return F.grouped_mm(rows, matrices, offs=ends) if len(rows) else rows.new_empty(0, matrices.shape[2])


def _outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """The [experts, a, b] sums of the outer products of each expert's rows, [N, a] and [N, b]."""
    if not len(left):  # no kernel to launch, but other ranks wait to reduce this gradient
        return left.new_zeros(len(ends), left.shape[1], right.shape[1])
    return F.grouped_mm(left.T, right, offs=ends)


class _Product(torch.autograd.Function):
    """Rows times their experts' [experts, outputs, inputs] `matrices`, or only an empty result of `blank_width`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, ends: Tensor, matrices: Tensor, blank_width: int | None) -> Tensor:
        ctx.save_for_backward(rows if matrices.requires_grad else None, ends, matrices)
        return rows.new_empty(len(rows), blank_width) if blank_width else _times(rows, matrices.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, ends, matrices), grad = ctx.saved_tensors, grad.contiguous()
        return _times(grad, matrices, ends), None, None if rows is None else _outer(grad, rows, ends), None


class _AdaptedProduct(torch.autograd.Function):
    """The same under LoRA, with the merged matrices that `read` gives. Neither they nor their gradient are kept."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        ends: Tensor,
        read: Callable[[], Tensor],
        blank_width: int | None,
        down: Tensor,
        up: Tensor,
        scale: float,
    ) -> Tensor:
        ctx.save_for_backward(rows, ends, down, up)
        ctx.read, ctx.scale = read, scale
        return rows.new_empty(len(rows), blank_width) if blank_width else _times(rows, read().mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, ends, down, up), grad = ctx.saved_tensors, grad.contiguous()
        rank = down.shape[1]
        if padding := -rank % _ALIGNMENT:
            down, up = F.pad(down, (0, 0, 0, padding)), F.pad(up, (0, padding))
        grad_down = _outer(_times(grad, up, ends), rows, ends)[:, :rank] * ctx.scale
        grad_up = _outer(grad, _times(rows, down.mT, ends), ends)[..., :rank] * ctx.scale
        return _times(grad, ctx.read(), ends), None, None, None, grad_down, grad_up, None


class _Activate(torch.autograd.Function):
    """The activation times each row's gate, saving only its inputs. Autograd would keep two more such large tensors."""

    @staticmethod
    def forward(ctx: Any, inner: Tensor, weights: Tensor, kind: blocks.Activation) -> Tensor:
        ctx.save_for_backward(inner, weights)
        ctx.kind = kind
        return ops.active.activate(inner, weights, kind)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        inner, weights = ctx.saved_tensors
        return *ops.active.activate_backward(grad, inner, weights, ctx.kind), None
