"""LoRA's adapters on a model's layers.

A layer computes with the very matrix, merged and rounded, that the sampler gets. That matrix has no gradient: an
adapter's comes from the layer's input and its output's gradient, through products no wider than its rank.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from torch import Tensor
from torch.nn.utils import parametrize

from moerl.models.adapters import merged
from moerl.models.weight_map import Weight


class Adapter(torch.nn.Module):
    """An adapter as the parametrization of its layer's matrix."""

    def __init__(self, down: torch.nn.Parameter, up: torch.nn.Parameter, scale: float, rows: Tensor | None) -> None:
        """If only some of a fused matrix's projections are adapted, `rows` is the mask of theirs."""
        super().__init__()
        self.down, self.up, self.scale, self._rows = down, up, scale, rows

    @torch.no_grad()
    def forward(self, base: Tensor) -> Tensor:
        return merged(base, self.down, self.up, self.scale)

    def attach(self, layer: torch.nn.Module, name: str, base: Weight) -> None:
        """Adapt the matrix `base`, which `layer` has under `name`. The experts work out their adapters' gradients."""
        parametrize.register_parametrization(layer, name, self, unsafe=True)
        if not base.by_expert:
            layer.register_forward_hook(partial(self._with_gradient, base.split))

    def _with_gradient(self, split: str | None, layer: Any, inputs: tuple[Tensor], output: Any) -> Any:
        """A linear layer's `output`, from which a gradient now reaches the adapter."""
        if not torch.is_grad_enabled():
            return output
        low_rank = F.linear(inputs[0].detach(), self.down)
        up = self.up if self._rows is None else self.up * self._rows  # with no gradient, the others stay at zero
        if split is None:
            return _Product.apply(output, low_rank, up, self.scale)
        # As the tensor-parallel layer itself does. It also returns its bias.
        move = gather_from_sequence_parallel_region if split == "rows" else reduce_scatter_to_sequence_parallel_region
        return _Product.apply(output[0], move(low_rank), up, self.scale), output[1]


def adapter_of(layer: Any, name: str) -> Adapter | None:
    """The adapter of the layer's matrix of this name, if it has one."""
    return layer.parametrizations[name][0] if parametrize.is_parametrized(layer, name) else None


class _Product(torch.autograd.Function):
    """Returns `output`, which already holds `scale * low_rank @ up.T`, and gives those two their gradients."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, low_rank: Tensor, up: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(low_rank, up)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (low_rank, up), rows = ctx.saved_tensors, grad.flatten(0, -2)
        grad_up = (rows.T @ low_rank.flatten(0, -2)).mul_(ctx.scale)
        return grad, (rows @ up).mul_(ctx.scale).view(low_rank.shape), grad_up, None
