"""What the blocks' modules are made of: linear layers, norms, and a rank's share of the heads.

A block takes this rank's [t, 1, hidden] tokens, works on its share of the heads of all T, and returns [t, 1, hidden].
Tensor-parallel (TP) ranks get their share from their part of a matrix. Context-parallel (CP) ranks project their own
tokens, and then trade tokens for heads in an all-to-all, as in DeepSpeed-Ulysses.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from moerl.backend import parallel
from moerl.models import blocks
from moerl.models.architecture import Architecture


@dataclass(frozen=True)
class Kernels:
    """The builders of the layers that differ between the two back ends, `torch` and `te` (Transformer Engine).

    Linear layers, the router, the recurrent blocks and the output head are the same under both.
    """

    norm: Callable[..., torch.nn.Module]
    attention: Callable[["Place", float | None, int | None], torch.nn.Module]
    """From the scale and the window, a module that is called as `PackedAttention` is."""
    experts: Callable[[blocks.Moe, "Place"], torch.nn.Module]


@dataclass(frozen=True)
class Place:
    """Where a block's module stands in the Megatron model. It makes the module's layers, uninitialised."""

    arch: Architecture
    layer: int
    """The layer as Hugging Face counts them."""
    layer_number: int
    """The block's number as Megatron counts them, from 1."""
    config: Any
    process_groups: Any
    kernels: Kernels

    def column_linear(self, inputs: int, outputs: int, bias: bool = False) -> ColumnParallelLinear:
        """A column-parallel layer: from this rank's tokens to its share of the outputs of all tokens."""
        return ColumnParallelLinear(inputs, outputs, config=self.config, init_method=self.config.init_method, bias=bias)

    def row_linear(self, inputs: int, outputs: int, bias: bool = False) -> RowParallelLinear:
        """A row-parallel layer: from this rank's share of the inputs of all tokens to the outputs of its own tokens."""
        options = {"bias": bias, "input_is_parallel": True, "skip_bias_add": False}
        return RowParallelLinear(inputs, outputs, config=self.config, init_method=self.config.init_method, **options)

    def linear(self, inputs: int, outputs: int) -> torch.nn.Linear:
        """A layer that every TP rank holds whole."""
        return torch.nn.Linear(inputs, outputs, bias=False, dtype=self.config.params_dtype)

    def parameter(self, *shape: int) -> torch.nn.Parameter:
        return torch.nn.Parameter(torch.empty(shape, dtype=self.config.params_dtype, device=parallel.device()))

    def norm(self, size: int) -> torch.nn.Module:
        """The model's own kind of norm."""
        return self.kernels.norm(config=self.config, hidden_size=size, eps=self.arch.norm_eps)


def local_groups(projected: Tensor, groups: int) -> Tensor:
    """The [T, this rank's groups, n] of a column-parallel layer's output, whose rows come in `groups`.

    With fewer groups than ranks, several ranks share a group, and each of those gets the whole of it.
    """
    ranks, context = parallel.tensor_group(), parallel.context_group()
    if groups >= ranks.size():
        grouped = projected.view(len(projected), groups // ranks.size(), -1)
    else:
        whole = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(projected)
        grouped = whole.view(len(whole), groups, -1)[:, ranks.rank() * groups // ranks.size(), None]
    if context is None:
        return grouped
    copies = grouped.unsqueeze(2).expand(-1, -1, max(1, context.size() // grouped.shape[1]), -1).flatten(1, 2)
    return tensor_parallel.all_to_all(context, rearrange(copies, "t (c g) n -> (c t) g n", c=context.size()))


def joined_heads(heads: Tensor) -> Tensor:
    """A row-parallel layer's input, from the [T, ...] results of this rank's heads."""
    if (context := parallel.context_group()) is None:
        return heads.reshape(len(heads), 1, -1)
    return rearrange(tensor_parallel.all_to_all(context, heads.flatten(1)), "(c t) n -> t 1 (c n)", c=context.size())


def local_heads(grouped: Tensor, groups: int, size: int) -> Tensor:
    """This rank's [T, heads, size] from a part of `local_groups`. Ranks that share a group divide its heads."""
    place, ranks = parallel.head_share()
    if (sharers := ranks // groups) > 1:
        grouped = grouped.chunk(sharers, dim=-1)[place % sharers]
    return grouped.reshape(len(grouped), -1, size)


def local_share(whole: Tensor, groups: int | None = None) -> Tensor:
    """The rows for this rank's heads, of a weight that all hold. If they come in `groups`, it gets only whole ones."""
    place, ranks = parallel.head_share()
    parts = min(ranks, groups or ranks)
    return whole.chunk(parts)[place * parts // ranks] if parts > 1 else whole


class RMSNorm(torch.nn.RMSNorm):
    """PyTorch's RMSNorm, with the constructor that Megatron calls."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)


class CentredRMSNorm(RMSNorm):
    """An RMSNorm that multiplies by 1 + weight. It never forms that sum, in which bfloat16 loses small weights."""

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x, self.normalized_shape, None, self.eps)
        return normed.addcmul(normed, self.weight)


class RMSNormOverRanks(RMSNorm):
    """An RMSNorm over each of `groups` equal runs of all heads. It takes this rank's [T, heads, head_dim]."""

    def __init__(self, config: Any, hidden_size: int, eps: float, groups: int = 1) -> None:
        super().__init__(config, hidden_size, eps)
        self._groups = groups

    def forward(self, x: Tensor) -> Tensor:
        (place, ranks), groups, weight = parallel.head_share(), self._groups, local_share(self.weight)
        size = len(self.weight) // groups
        if groups == ranks:
            return F.rms_norm(x.flatten(1), [size], weight, self.eps).view(x.shape)
        if groups > ranks:
            normed = F.rms_norm(x.reshape(len(x), -1, size), [size], None, self.eps)
            return (normed.flatten(1) * weight).view(x.shape)
        local, group = x.flatten(1).float(), place * groups // ranks
        by_group = F.pad(local.square().sum(-1, keepdim=True), (group, groups - 1 - group))
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(by_group, parallel.sequence_group())
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares, parallel.sequence_group())
        mean = squares[:, group, None] / size
        return (local * (mean + self.eps).rsqrt() * weight).to(x.dtype).view(x.shape)


class Mlp(torch.nn.Module):
    """A dense MLP or a shared expert. Gate and up rows alternate, so a TP rank's share holds whole pairs."""

    def __init__(self, block: blocks.Mlp, place: Place) -> None:
        super().__init__()
        self._is_gated = block.activation == "swiglu"
        self.gate_up = place.column_linear(place.arch.hidden, block.width * (2 if self._is_gated else 1))
        self.down = place.row_linear(block.width, place.arch.hidden)

    def forward(self, hidden: Tensor, packed: Any) -> Tensor:
        inner = self.gate_up(hidden)[0]
        if self._is_gated:
            gate, up = inner.unflatten(-1, (-1, 2)).unbind(-1)
            return self.down(F.silu(gate) * up)[0]
        return self.down(inner.relu().square())[0]
