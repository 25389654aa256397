"""LoRA in the model: an adapted layer computes with the very matrix, merged and rounded, that the sampler is sent."""

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from moerl.backend.shards import Part, Shard
from moerl.models.adapters import merged
from moerl.models.weight_map import Weight


class _Merge(torch.nn.Module):
    def __init__(self, down: torch.nn.Parameter, up: torch.nn.Parameter, scale: float) -> None:
        super().__init__()
        self.down, self.up, self._scale = down, up, scale

    def forward(self, base: Tensor) -> Tensor:
        return merged(base, self.down, self.up, self._scale)


def attach_adapters(
    model: torch.nn.Module, shards: dict[str, Shard], pairs: dict[str, tuple[Weight, Weight]], scale: float
) -> dict[str, Shard]:
    """Returns the adapters' shards, uninitialised."""
    owners = {
        values: (module, name) for module in model.modules() for name, values in module.named_parameters(recurse=False)
    }
    adapters: dict[str, Shard] = {}
    for base in (shards[name] for name in pairs if name in shards):
        down, up = (_blank(entry, base.values) for entry in pairs[base.entry.name])
        parametrize.register_parametrization(*owners[base.values], _Merge(down.values, up.values, scale), unsafe=True)
        adapters |= {down.entry.name: down, up.entry.name: up}
    return adapters


def _blank(entry: Weight, like: Tensor) -> Shard:
    part = Part.own(entry)
    return Shard(entry, part, torch.nn.Parameter(like.new_empty(part.shape(entry))))
