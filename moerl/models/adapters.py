"""LoRA's low-rank pairs as weights of their own, so that they are divided and saved like any other."""

import math

import torch
from torch import Tensor

from moerl.config.resources import LoraConfig
from moerl.errors import InputError
from moerl.models.weight_map import Weight, weight
from moerl.runtime.seeds import derive_seed

DOWN, UP = ".lora_down", ".lora_up"


def adapters_of(weights: list[Weight], config: LoraConfig) -> dict[str, tuple[Weight, Weight]]:
    """By the adapted matrix's name: [..., rank, in] and [..., out, rank]. Each expert has a pair of its own."""
    if not config.rank:
        return {}
    present = set(filter(None, map(_target, weights)))
    targets = present if config.targets == "all" else set(config.targets)
    if missing := targets - present:
        raise InputError(f"lora.targets names {min(missing)}, but this model has only {' and '.join(sorted(present))}.")
    return {entry.name: _pair(entry, config.rank) for entry in weights if _target(entry) in targets}


def initial_values(entry: Weight, rows: slice, seed: int) -> Tensor:
    """The product starts at zero. Each expert has its own seed, so every layout starts alike."""
    if entry.name.endswith(UP):
        return torch.zeros(entry.shape)[rows]

    bound = 1 / math.sqrt(entry.shape[-1])

    def draw(*key: int) -> Tensor:
        generator = torch.Generator().manual_seed(derive_seed(seed, entry.name, *key))
        return torch.empty(entry.shape[-2:]).uniform_(-bound, bound, generator=generator)

    return torch.stack([draw(expert) for expert in range(entry.shape[0])[rows]]) if entry.by_expert else draw()[rows]


def merged(base: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Rounded to `base`'s dtype. The gradient passes straight through that rounding."""
    return (torch.baddbmm if base.ndim == 3 else torch.addmm)(base, up, down, alpha=scale)


def _target(entry: Weight) -> str | None:
    if entry.layer is None or len(entry.shape) == 1 or entry.is_router:
        return None
    return "experts" if entry.by_expert else "attention" if ".self_attention." in entry.name else "mlp"


def _pair(entry: Weight, rank: int) -> tuple[Weight, Weight]:
    *experts, rows, columns = entry.shape
    down, up = (
        weight(name, shape, name, split=None if entry.split == other_axis else entry.split, layer=entry.layer)
        for name, shape, other_axis in (
            (entry.name + DOWN, (*experts, rank, columns), "rows"),
            (entry.name + UP, (*experts, rows, rank), "columns"),
        )
    )
    return down, up
