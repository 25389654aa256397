"""One rank's weights, and which part of which whole weight each of its parameters is.

Loading, gathering and saving all go by that map. LoRA's adapters are attached here too.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moerl import heartbeat
from moerl.backend import parallel
from moerl.backend.chunks import Chunk, chunks_of_run
from moerl.backend.lora import Adapter
from moerl.backend.offload import pinned_copy
from moerl.config.resources import LoraConfig
from moerl.config.schema import Recipe
from moerl.models.adapters import adapters_of, initial_values, merged, targeted_tensors, trained_rows
from moerl.models.decoder import EMBEDDING, HEAD
from moerl.models.sources import WeightSource, require_finite
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Role, Weight

# Transformer Engine has a parameter for each expert.
_ONE_EXPERT = re.compile(r"(.*\.experts\.)linear_(fc[12])\.weight(\d+)")
_FUSED = {"fc1": "gate_up_proj", "fc2": "down_proj"}


class Part(NamedTuple):
    """A part of a whole weight: the `position`th of `parts` equal parts along `axis`."""

    axis: int
    position: int
    parts: int

    @classmethod
    def local(cls, entry: Weight) -> "Part":
        """The part of `entry` that this rank holds under expert parallelism (EP) or tensor parallelism (TP)."""
        if entry.split is None:
            return cls(0, 0, 1)
        group = parallel.expert_group() if entry.by_expert else parallel.tensor_group()
        return cls(1 if entry.split == "columns" else 0, group.rank(), group.size())

    def shape(self, entry: Weight) -> tuple[int, ...]:
        return tuple(size // self.parts if axis == self.axis else size for axis, size in enumerate(entry.shape))

    def of(self, whole: Tensor) -> Tensor:
        return whole.chunk(self.parts, self.axis)[self.position]


@dataclass(frozen=True)
class Shard:
    """One of this rank's parameters, with the weight that it belongs to and the part of it that it holds."""

    entry: Weight
    part: Part
    values: torch.nn.Parameter

    def read(self, source: WeightSource) -> Tensor:
        """Read this shard's values from `source`, asking only for the rows that it needs."""
        if self.part.axis:
            return self.part.of(source(self.entry, slice(None)))
        rows = self.entry.shape[0] // self.part.parts
        start = self.part.position * rows
        return source(self.entry, slice(start, start + rows)).view_as(self.values)

    def chunks(self, values: Tensor, start: int = 0, prefix: str = "") -> Iterator[Chunk]:
        """Describe for a checkpoint `values` that stand for this shard's flattened elements from `start` on."""
        shape = self.part.shape(self.entry)
        offsets = tuple(size * self.part.position if axis == self.part.axis else 0 for axis, size in enumerate(shape))
        return chunks_of_run(prefix + self.entry.name, self.entry.shape, offsets, shape, start, values.view(-1))


class Holders:
    """The ranks that hold each part of each weight. Creating it is a collective."""

    def __init__(self, shards: Iterable[Shard]) -> None:
        self._ranks: dict[str, dict[Part, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, held in enumerate(parallel.all_gather_objects([(shard.entry.name, shard.part) for shard in shards])):
            for name, part in held:
                self._ranks[name][part].append(rank)
        assert all(len(parts) == next(iter(parts)).parts for parts in self._ranks.values())

    def names(self) -> set[str]:
        return set(self._ranks)

    def of(self, shard: Shard) -> list[int]:
        return self._ranks[shard.entry.name][shard.part]

    def gather(self, entry: Weight, dtype: torch.dtype, read_part: Callable[[Part], Tensor]) -> Tensor | None:
        """Return the whole weight on rank 0, and None elsewhere. Each part's first holder gives it by `read_part`."""
        senders, rank = {part: ranks[0] for part, ranks in self._ranks[entry.name].items()}, parallel.rank()
        if rank != 0:
            for part, sender in senders.items():
                if sender == rank:
                    dist.send(read_part(part), dst=0)
            return None
        if list(senders.values()) == [0]:
            return read_part(next(iter(senders)))
        whole = torch.empty(entry.shape, dtype=dtype, device=parallel.device())
        for part, sender in senders.items():
            place = part.of(whole)
            values = read_part(part) if sender == 0 else place.contiguous()
            if sender != 0:
                dist.recv(values, src=sender)
            place.copy_(values)
        return whole


class Weights:
    """One rank's shards of the model's weights. It loads them, and gathers whole weights from all ranks."""

    def __init__(self, model: Any, spec: ModelSpec, recipe: Recipe, dtype: torch.dtype) -> None:
        """Attach any adapters to `model`, and freeze what is not trained.

        This is a collective. Afterwards wrap the model in DDP, and then call `load`.
        """
        self._recipe, self._dtype = recipe, dtype
        trained = {entry.name for entry in spec.trained(recipe)}
        adapters = adapters_of(spec.weights, recipe.lora)
        self._adapters = {name: (down, up) for name, (down, up) in adapters.items() if down.name in trained}
        """LoRA's two matrices for each weight that is adapted, by that weight's name."""
        self.shards = _find_shards(model, spec)
        if self._adapters:
            self.shards |= _attach_adapters(model, self.shards, self._adapters, spec, recipe.lora)
        self.holders = Holders(self.shards.values())
        assert self.holders.names() == trained | {entry.name for entry in spec.weights}, "the map must cover the model"
        self._by_part = {(shard.entry.name, shard.part): shard.values for shard in self.shards.values()}
        self.has_rounded = any(entry.is_rounded_in(dtype) for entry in spec.weights)
        """Whether any rank has `unrounded` values."""
        self.unrounded: dict[Tensor, Tensor] = {}
        """The float32 values, in host memory, of each parameter that is rounded only to be computed with.

        A trained one's are its master weights as `Optimizer.update_unrounded` last saw them.
        """

        for shard in self.shards.values():
            entry, values = shard.entry, shard.values
            values.data = values.data.to(entry.dtype(dtype))
            # Freeze before wrapping: DDP and the optimizer set aside memory for whatever requires a gradient.
            values.requires_grad_(entry.name in trained)
            if values.requires_grad:  # DDP moves these into one buffer, and the GPU need not hold both
                values.data = values.new_zeros(()).expand(values.shape)
            # Megatron reads these. `allreduce=False` gives experts a separate optimizer at any EP size. The sum is for
            # a weight that all TP ranks hold, of which each sees only its tokens' or heads' gradient.
            vars(values).update(allreduce=not entry.by_expert, sum_gradients_across_tp_domain=entry.split is None)
        torch.cuda.empty_cache()

    def load(self, source: WeightSource) -> None:
        for shard in self.shards.values():
            values = self._read(shard, source)
            require_finite(shard.entry, shard.values.data.copy_(values))
            if shard.entry.is_rounded_in(self._dtype):
                self.unrounded[shard.values] = torch.empty(values.shape).copy_(values)
            del values  # before the next is read

    def changing(self) -> dict[str, Shard]:
        """The shards that training changes, whether by gradients or by moving selection biases."""
        moves_biases = self._recipe.router.bias_update > 0
        return {
            name: shard
            for name, shard in self.shards.items()
            if shard.values.requires_grad or (moves_biases and shard.entry.is_selection_bias)
        }

    def read_changing(self, source: WeightSource) -> dict[str, Tensor]:
        """Read `source`'s values for the `changing` shards into host memory.

        Adapters get their initial values, with which they add nothing.
        """
        changing = self.changing().items()
        return {name: pinned_copy(self._read(shard, source), shard.values.dtype) for name, shard in changing}

    def in_checkpoints(self) -> list[Shard]:
        """The shards that a checkpoint holds: all of them, or under LoRA only those that change."""
        return list((self.changing() if self._adapters else self.shards).values())

    def gather(
        self, entries: list[Weight], read: Callable[[Tensor], Tensor], for_export: bool = False
    ) -> Iterator[tuple[Weight, Tensor]]:
        """Yield each whole weight on rank 0, with its adapter merged. `for_export` takes the `unrounded` values.

        `read` turns a parameter, which may be offloaded, into a tensor that can be computed with.
        """

        def read_part(entry: Weight, part: Part) -> Tensor:
            parameter = self._by_part[entry.name, part]
            is_unrounded = for_export and parameter in self.unrounded
            values = self.unrounded[parameter].to(parameter.device) if is_unrounded else read(parameter)
            values = values.view(part.shape(entry))
            if entry.name not in self._adapters:
                return values
            down, up = (read(self.shards[adapter.name].values) for adapter in self._adapters[entry.name])
            return merged(values, down.to(values.dtype), up.to(values.dtype), self._recipe.lora.scale)

        for entry in entries:
            heartbeat.beat()
            dtype = entry.export_dtype(self._dtype) if for_export else entry.dtype(self._dtype)
            if (whole := self.holders.gather(entry, dtype, partial(read_part, entry))) is not None:
                yield entry, whole

    def _read(self, shard: Shard, source: WeightSource) -> Tensor:
        heartbeat.beat()
        is_adapter = shard.entry.role is Role.ADAPTER
        return shard.read(partial(initial_values, seed=self._recipe.seed) if is_adapter else source)


def _find_shards(model: Any, spec: ModelSpec) -> dict[str, Shard]:
    """The model's shards by their parameters' names, with layers counted over all pipeline stages."""
    entries = {entry.name: entry for entry in spec.weights}
    if spec.arch.tied_embeddings:
        entries[HEAD] = entries[EMBEDDING]  # the last stage's copy
    first = spec.arch.blocks_in(parallel.layout().stage_layers(parallel.stage(), spec.arch.layers)).start
    shards = {}
    for local_name, values in model.named_parameters():
        name = re.sub(r"(?<=^decoder\.layers\.)\d+", lambda number: str(int(number[0]) + first), local_name)
        if match := _ONE_EXPERT.fullmatch(name):
            entry, experts = entries[match[1] + _FUSED[match[2]]], spec.arch.experts
            local = Part.local(entry)
            expert = local.position * experts // local.parts + int(match[3])
            shards[name] = Shard(entry, Part(0, expert, experts), values)
        else:
            shards[name] = Shard(entries[name], Part.local(entries[name]), values)
    return shards


def _attach_adapters(
    model: torch.nn.Module,
    shards: dict[str, Shard],
    pairs: dict[str, tuple[Weight, Weight]],
    spec: ModelSpec,
    config: LoraConfig,
) -> dict[str, Shard]:
    """Give this rank's adapted layers their adapters, and return the adapters' shards, uninitialised."""
    owners = {
        values: (module, name) for module in model.modules() for name, values in module.named_parameters(recurse=False)
    }
    adapters, targeted = dict[str, Shard](), targeted_tensors(spec.weights, config)
    for base in (shards[name] for name in pairs if name in shards):
        down, up = (_empty_shard(entry, base.values) for entry in pairs[base.entry.name])
        if (rows := trained_rows(base.entry, targeted[base.entry.name])) is not None:
            rows = up.part.of(rows).to(up.values.device)
        Adapter(down.values, up.values, config.scale, rows).attach(*owners[base.values], base.entry)
        adapters |= {down.entry.name: down, up.entry.name: up}
    return adapters


def _empty_shard(entry: Weight, like: Tensor) -> Shard:
    part = Part.local(entry)
    return Shard(entry, part, torch.nn.Parameter(like.new_empty(part.shape(entry))))
