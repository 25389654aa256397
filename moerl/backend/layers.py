"""The tensor-parallel (TP) linear layers, the norms and the dense MLP."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from moerl.backend import parallel


def column_linear(inputs: int, outputs: int, config: Any) -> ColumnParallelLinear:
    """A column-parallel layer: from this rank's tokens to its share of the outputs of all tokens."""
    return ColumnParallelLinear(inputs, outputs, config=config, init_method=config.init_method, bias=False)


def row_linear(inputs: int, outputs: int, config: Any) -> RowParallelLinear:
    """A row-parallel layer: from this rank's share of the inputs of all tokens to the outputs of its own tokens."""
    options = {"bias": False, "input_is_parallel": True, "skip_bias_add": True}
    return RowParallelLinear(inputs, outputs, config=config, init_method=config.init_method, **options)


class RMSNorm(torch.nn.RMSNorm):
    """PyTorch's RMSNorm, with the constructor that Megatron calls."""

    returns_residual = False

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)


class RMSNormOverHeads(RMSNorm):
    """One RMSNorm over all heads of a query or key, across TP ranks.

    Megatron passes it this rank's [..., heads, head_dim], and gives the size of one head as `hidden_size`.
    """

    def __init__(self, heads: int, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(config, heads * hidden_size, eps)

    def forward(self, x: Tensor) -> Tensor:
        group = parallel.tensor_group()
        if group.size() == 1:
            return super().forward(x.flatten(-2)).view(x.shape)
        local = x.flatten(-2).float()
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(local.square().sum(-1, keepdim=True))
        mean = tensor_parallel.copy_to_tensor_model_parallel_region(squares) / len(self.weight)
        weight = self.weight.chunk(group.size())[group.rank()]
        return (local * (mean + self.eps).rsqrt() * weight).to(x.dtype).view(x.shape)


class GatedMlp(torch.nn.Module):
    """A SwiGLU MLP. Gate and up rows alternate, so a TP rank's share of the rows holds whole pairs."""

    def __init__(self, width: int, config: Any, **_: Any) -> None:
        super().__init__()
        self.gate_up = column_linear(config.hidden_size, 2 * width, config)
        self.down = row_linear(width, config.hidden_size, config)

    def forward(self, hidden: Tensor, **_: Any) -> Any:
        gate, up = self.gate_up(hidden)[0].unflatten(-1, (-1, 2)).unbind(-1)
        return self.down(F.silu(gate) * up)


class SharedExpert(GatedMlp):
    """The MLP that every token of an MoE layer goes through. It returns its output alone, without a bias."""

    def forward(self, hidden: Tensor, **_: Any) -> Tensor:
        return super().forward(hidden)[0]
