"""Which part of which weight each of this rank's parameters is. Loading, gathering and saving all go by that."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor

from moerl.backend import parallel
from moerl.models.decoder import EMBEDDING, HEAD
from moerl.models.sources import WeightSource
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight

# Transformer Engine has a parameter for each expert.
_ONE_EXPERT = re.compile(r"(.*\.experts\.)linear_(fc[12])\.weight(\d+)")
_FUSED = {"fc1": "gate_up_proj", "fc2": "down_proj"}


class Part(NamedTuple):
    """The `position`th of `parts` equal parts along `axis`."""

    axis: int
    position: int
    parts: int

    @classmethod
    def own(cls, entry: Weight) -> "Part":
        if entry.split is None:
            return cls(0, 0, 1)
        group = parallel.expert_group() if entry.by_expert else parallel.tensor_group()
        return cls(int(entry.split == "columns"), group.rank(), group.size())

    def shape(self, entry: Weight) -> tuple[int, ...]:
        return tuple(size // self.parts if axis == self.axis else size for axis, size in enumerate(entry.shape))

    def of(self, whole: Tensor) -> Tensor:
        return whole.chunk(self.parts, self.axis)[self.position]


@dataclass(frozen=True)
class Shard:
    entry: Weight
    part: Part
    values: torch.nn.Parameter

    def read(self, source: WeightSource) -> Tensor:
        """Only this shard's rows are asked for."""
        if self.part.axis:
            return self.part.of(source(self.entry, slice(None)))
        rows = self.entry.shape[0] // self.part.parts
        return source(self.entry, slice(self.part.position * rows, (self.part.position + 1) * rows)).view_as(
            self.values
        )


def find_shards(model: Any, spec: ModelSpec) -> dict[str, Shard]:
    """By the parameters' names, with layers counted over all stages."""
    entries = {entry.name: entry for entry in spec.weights}
    if spec.arch.tied_embeddings:
        entries[HEAD] = entries[EMBEDDING]  # the last stage's copy
    first = 2 * parallel.layout().stage_layers(parallel.stage(), spec.arch.layers).start
    shards = {}
    for local_name, values in model.named_parameters():
        name = re.sub(r"(?<=^decoder\.layers\.)\d+", lambda number: str(int(number[0]) + first), local_name)
        if match := _ONE_EXPERT.fullmatch(name):
            entry, experts = entries[match[1] + _FUSED[match[2]]], spec.arch.experts
            own = Part.own(entry)
            shards[name] = Shard(entry, Part(0, own.position * experts // own.parts + int(match[3]), experts), values)
        else:
            shards[name] = Shard(entries[name], Part.own(entries[name]), values)
    return shards


class Holders:
    """The ranks that hold each part of each weight. Creating it is a collective."""

    def __init__(self, shards: Iterable[Shard]) -> None:
        self._ranks: dict[str, dict[Part, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, held in enumerate(parallel.from_all([(shard.entry.name, shard.part) for shard in shards])):
            for name, part in held:
                self._ranks[name][part].append(rank)
        assert all(len(parts) == next(iter(parts)).parts for parts in self._ranks.values())

    def names(self) -> set[str]:
        return set(self._ranks)

    def of(self, shard: Shard) -> list[int]:
        return self._ranks[shard.entry.name][shard.part]

    def gather(self, entry: Weight, dtype: torch.dtype, own: Callable[[Part], Tensor]) -> Tensor | None:
        """The whole weight on rank 0, and None elsewhere. Each part comes from its first holder's `own`."""
        senders, rank = {part: ranks[0] for part, ranks in self._ranks[entry.name].items()}, parallel.rank()
        if rank != 0:
            for part in (part for part, sender in senders.items() if sender == rank):
                dist.send(own(part), dst=0)
            return None
        if list(senders.values()) == [0]:
            return own(next(iter(senders)))
        whole = torch.empty(entry.shape, dtype=dtype, device=parallel.device())
        for part, sender in senders.items():
            place = part.of(whole)
            values = own(part) if sender == 0 else place.contiguous()
            if sender != 0:
                dist.recv(values, src=sender)
            place.copy_(values)
        return whole

    def for_checkpoint(self, shard: Shard) -> ShardedTensor:
        return ShardedTensor.from_rank_offsets(
            shard.entry.name,
            shard.values,
            shard.part,
            replica_id=self.of(shard).index(parallel.rank()),
            prepend_axis_num=len(shard.entry.shape) - shard.values.ndim,
        )
