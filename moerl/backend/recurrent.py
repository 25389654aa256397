"""The recurrent blocks' modules: Gated DeltaNet and Mamba-2. `recurrence` has the scans and the convolution.

Megatron's own always start from an empty state, and so could not share a prompt.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moerl.backend import recurrence
from moerl.backend.layers import Place, RMSNorm, RMSNormOverRanks, joined_heads, local_groups, local_heads, local_share
from moerl.backend.packed import Packed
from moerl.models import blocks


class DeltaNet(torch.nn.Module):
    """Gated DeltaNet. Its projections' rows are grouped by key head, which TP and CP ranks divide."""

    def __init__(self, block: blocks.DeltaNet, place: Place) -> None:
        super().__init__()
        self._block, hidden, channels = block, place.arch.hidden, sum(block.convolved)
        self.in_proj = place.column_linear(hidden, channels + block.width)
        self.rates = place.column_linear(hidden, 2 * block.value_heads)
        self.convolution = place.parameter(channels, 1, block.taps)
        self.log_rates, self.step_bias = place.parameter(block.value_heads), place.parameter(block.value_heads)
        self.norm = RMSNorm(place.config, block.value_dim, place.arch.norm_eps)  # never centred, unlike the others
        self.out_proj = place.row_linear(block.width, hidden)

    def forward(self, hidden: Tensor, packed: Packed) -> Tensor:
        block, groups = self._block, self._block.key_heads
        sizes = [size // groups for size in (*block.convolved, block.width)]
        *parts, gate = local_groups(self.in_proj(hidden)[0], groups).split(sizes, dim=-1)
        writes, steps = (part.flatten(1) for part in local_groups(self.rates(hidden)[0], groups).chunk(2, dim=-1))
        taps = _local_channels(self.convolution, block.convolved, (None, None, None))
        query, key, value = _convolve(parts, taps, None, packed)
        output = recurrence.delta_rule(
            query.unflatten(1, (-1, block.key_dim)),
            key.unflatten(1, (-1, block.key_dim)),
            value.unflatten(1, (-1, block.value_dim)),
            _log_decay(self.log_rates, _step_sizes(steps, self.step_bias)),
            writes.sigmoid(),
            packed.lineage,
        )
        gated = self.norm(output).view(gate.shape) * F.silu(gate)
        return self.out_proj(joined_heads(gated))[0]


class Mamba(torch.nn.Module):
    """Mamba-2. With more TP and CP ranks than groups, those that share a group each compute its B and C."""

    def __init__(self, block: blocks.Mamba, place: Place) -> None:
        super().__init__()
        self._block, hidden, channels = block, place.arch.hidden, sum(block.convolved)
        self.in_proj = place.column_linear(hidden, sum(block.projected))
        self.convolution = place.parameter(channels, 1, block.taps)
        self.convolution_bias = place.parameter(channels) if block.convolution_bias else None
        self.log_rates, self.step_bias, self.skip = (place.parameter(block.heads) for _ in range(3))
        self.norm = RMSNormOverRanks(place.config, block.width, place.arch.norm_eps, block.groups)
        self.out_proj = place.row_linear(block.width, hidden)

    def forward(self, hidden: Tensor, packed: Packed) -> Tensor:
        block, groups = self._block, self._block.groups
        grouped = local_groups(self.in_proj(hidden)[0], groups)
        gate, x, b, c, steps = grouped.split([size // groups for size in block.projected], dim=-1)
        taps, bias = (
            None if whole is None else _local_channels(whole, block.convolved, (None, groups, groups))
            for whole in (self.convolution, self.convolution_bias)
        )
        assert taps is not None
        x, b, c = _convolve([local_heads(x, groups, block.head_dim), b, c], taps, bias, packed)
        x, steps = (
            x.unflatten(1, (-1, block.head_dim)),
            _step_sizes(local_heads(steps, groups, 1)[..., 0], self.step_bias),
        )
        output = recurrence.selective_scan(
            (x * steps[..., None]).to(x.dtype),
            b.unflatten(1, (-1, block.state_dim)),
            c.unflatten(1, (-1, block.state_dim)),
            _log_decay(self.log_rates, steps),
            packed.lineage,
        )
        output = output.addcmul(x, local_share(self.skip)[:, None])
        normed = self.norm(output * F.silu(local_heads(gate, groups, block.head_dim)))
        return self.out_proj(joined_heads(normed))[0]


def _local_channels(whole: Tensor, sections: tuple[int, ...], groups: tuple[int | None, ...]) -> Tensor:
    """This rank's rows of a convolution's weight, whose channels are `sections` that each come in so many `groups`."""
    return torch.cat([local_share(*pair) for pair in zip(whole.split(list(sections)), groups, strict=True)])


def _convolve(parts: list[Tensor], taps: Tensor, bias: Tensor | None, packed: Packed) -> tuple[Tensor, ...]:
    """Convolve the [T, ...] `parts` in one call, and return each as [T, n]."""
    flat = [part.flatten(1) for part in parts]
    convolved = recurrence.convolve(torch.cat(flat, dim=1), taps[:, 0], bias, packed.lineage)
    return convolved.split([part.shape[1] for part in flat], dim=1)


def _step_sizes(projected: Tensor, bias: Tensor) -> Tensor:
    """Each head's [T, heads] time step, in float32."""
    return F.softplus(projected.float() + local_share(bias))


def _log_decay(log_rates: Tensor, steps: Tensor) -> Tensor:
    return -local_share(log_rates).float().exp() * steps
