"""LoRA adapters, described as weights of their own so that they are sharded and saved like any other."""

import math

import torch
from torch import Tensor

from moerl.config.resources import LoraConfig
from moerl.errors import InputError
from moerl.models.weight_map import LORA_TARGETS, Role, Weight, weight
from moerl.runtime.seeds import derive_seed

DOWN, UP = ".lora_down", ".lora_up"
"""What an adapter's two matrices (LoRA's A and B) add to the name of the weight that they adapt."""


def adapters_of(weights: list[Weight], config: LoraConfig) -> dict[str, tuple[Weight, Weight]]:
    """Each adapted matrix's (down, up) pair, by the matrix's name.

    Their shapes are [..., rank, in] and [..., out, rank]: each expert has a pair of its own.
    """
    if not config.rank:
        return {}
    present = {LORA_TARGETS[entry.role] for entry in weights if entry.is_projection}
    targets = present if config.targets == "all" else set(config.targets)
    if missing := targets - present:
        raise InputError(f"lora.targets names {min(missing)}, but this model has only {' and '.join(sorted(present))}.")
    return {entry.name: _pair(entry, config.rank) for entry in weights if LORA_TARGETS.get(entry.role) in targets}


def initial_values(entry: Weight, rows: slice, seed: int) -> Tensor:
    """The initial `rows` of an adapter matrix: random for down and zero for up, so that the product starts at zero.

    Each expert has its own seed, so every parallel layout starts alike.
    """
    if entry.name.endswith(UP):
        return torch.zeros(entry.shape)[rows]

    bound = 1 / math.sqrt(entry.shape[-1])

    def draw(*key: int) -> Tensor:
        generator = torch.Generator().manual_seed(derive_seed(seed, entry.name, *key))
        return torch.empty(entry.shape[-2:]).uniform_(-bound, bound, generator=generator)

    return torch.stack([draw(expert) for expert in range(entry.shape[0])[rows]]) if entry.by_expert else draw()[rows]


def merged(base: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """`base + scale * up @ down`, rounded to `base`'s dtype."""
    add_product = torch.baddbmm if base.ndim == 3 else torch.addmm
    return add_product(base, up, down, alpha=scale)


def _pair(entry: Weight, rank: int) -> tuple[Weight, Weight]:
    """A weight's (down, up) adapter. Under TP, only the matrix that has the divided axis is divided."""
    *experts, rows, columns = entry.shape
    down_name, up_name = entry.name + DOWN, entry.name + UP
    down_split = None if entry.split == "rows" else entry.split
    up_split = None if entry.split == "columns" else entry.split
    down = weight(down_name, Role.ADAPTER, (*experts, rank, columns), down_name, split=down_split, layer=entry.layer)
    up = weight(up_name, Role.ADAPTER, (*experts, rows, rank), up_name, split=up_split, layer=entry.layer)
    return down, up
