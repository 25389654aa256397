"""One rank's weights: loading them, and giving out whole ones."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moerl.backend import pinned
from moerl.backend.lora import attach_adapters
from moerl.backend.shards import Holders, Part, Shard, find_shards
from moerl.config.schema import Recipe
from moerl.models.adapters import DOWN, UP, adapters_of, initial_values, merged
from moerl.models.sources import WeightSource, require_finite
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight


class Weights:
    def __init__(self, model: Any, spec: ModelSpec, recipe: Recipe, dtype: torch.dtype) -> None:
        """Gives `model` any adapters, and marks what is trained. A collective. Wrap the model, then `load` it."""
        self._recipe, self._dtype = recipe, dtype
        trained = {entry.name for entry in spec.trained(recipe)}
        self._pairs = {name: p for name, p in adapters_of(spec.weights, recipe.lora).items() if p[0].name in trained}
        self.shards = find_shards(model, spec)
        if self._pairs:
            self.shards |= attach_adapters(model, self.shards, self._pairs, recipe.lora.scale)
        self.holders = Holders(self.shards.values())
        assert self.holders.names() == trained | {entry.name for entry in spec.weights}, "the map must cover the model"
        self._by_part = {(shard.entry.name, shard.part): shard.values for shard in self.shards.values()}

        for shard in self.shards.values():
            entry, values = shard.entry, shard.values
            # Freeze before wrapping: DDP and the optimizer set aside memory for whatever requires a gradient.
            values.requires_grad_(entry.name in trained)
            if values.requires_grad:  # DDP moves these into one buffer, and the GPU need not hold both
                values.data = values.new_zeros(()).expand(values.shape)
            # What Megatron reads. Experts have an optimizer of their own at any expert-parallel size, and a
            # tensor-parallel rank sees only its own tokens' or heads' gradient of a weight that all of them hold.
            vars(values).update(allreduce=not entry.by_expert, sum_gradients_across_tp_domain=entry.split is None)
        torch.cuda.empty_cache()

    def load(self, source: WeightSource) -> None:
        for shard in self.shards.values():
            require_finite(shard.entry, shard.values.data.copy_(self._read(shard, source)))

    def changing(self) -> dict[str, Shard]:
        moves_biases = self._recipe.router.bias_update > 0
        return {
            name: shard
            for name, shard in self.shards.items()
            if shard.values.requires_grad or (moves_biases and shard.entry.is_selection_bias)
        }

    def read_changing(self, source: WeightSource) -> dict[str, Tensor]:
        """In host memory, `source`'s values for the `changing` shards. Adapters are as they began, and add nothing."""
        changing = self.changing().items()
        return {name: pinned.copy_of(self._read(shard, source), shard.values.dtype) for name, shard in changing}

    def for_checkpoint(self) -> dict[str, Any]:
        kept = self.changing() if self._pairs else self.shards
        return {name: self.holders.for_checkpoint(shard) for name, shard in kept.items()}

    def gather(self, entries: list[Weight], read: Callable[[Tensor], Tensor]) -> Iterator[tuple[Weight, Tensor]]:
        """`read` turns a parameter into a tensor that can be computed with."""

        def own(entry: Weight, part: Part) -> Tensor:
            values = read(self._by_part[entry.name, part]).view(part.shape(entry))
            if entry.name not in self._pairs:
                return values
            down, up = (read(self.shards[adapter.name].values) for adapter in self._pairs[entry.name])
            return merged(values, down, up, self._recipe.lora.scale)

        for entry in entries:
            if (whole := self.holders.gather(entry, entry.dtype(self._dtype), partial(own, entry))) is not None:
                yield entry, whole

    def _read(self, shard: Shard, source: WeightSource) -> Tensor:
        is_adapter = shard.entry.name.endswith((DOWN, UP))
        return shard.read(partial(initial_values, seed=self._recipe.seed) if is_adapter else source)
