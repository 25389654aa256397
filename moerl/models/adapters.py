"""LoRA adapters, described as weights of their own so that they are sharded and saved like any other."""

import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from moerl.config.resources import LoraConfig
from moerl.errors import InputError
from moerl.models.tensor_layouts import PerExpert
from moerl.models.weight_map import LORA_TARGETS, Role, Weight, weight
from moerl.runtime.seeds import derive_seed

DOWN, UP = ".lora_down", ".lora_up"
"""What an adapter's two matrices (LoRA's A and B) add to the name of the weight that they adapt."""
_EVERYTHING = {"all", "all-linear"}


def adapters_of(weights: list[Weight], config: LoraConfig) -> dict[str, tuple[Weight, Weight]]:
    """Each adapted matrix's (down, up) pair, by the matrix's name.

    Their shapes are [..., rank, in] and [..., out, rank]: each expert has a pair of its own.
    """
    if not config.rank:
        return {}
    targeted = targeted_tensors(weights, config)
    return {entry.name: _pair(entry, config.rank) for entry in weights if entry.name in targeted}


def targeted_tensors(weights: list[Weight], config: LoraConfig) -> dict[str, set[str]]:
    """For each matrix that `lora.targets` chooses, by its name, those of its tensors in transformers that are chosen.

    As in PEFT, a module's name may be given by its last parts, as `q_proj` or `layers.0.self_attn.q_proj`.
    """
    matrices = [entry for entry in weights if entry.is_projection]
    targets = set[str]([config.targets] if isinstance(config.targets, str) else config.targets)
    present = {LORA_TARGETS[entry.role] for entry in matrices}
    groups = targets & {*LORA_TARGETS.values(), *_EVERYTHING}
    if missing := groups - present - _EVERYTHING:
        raise InputError(f"lora.targets names {min(missing)}, but this model has only {' and '.join(sorted(present))}.")
    whole, names = present if groups & _EVERYTHING else groups, targets - groups
    chosen = {entry.name: set(entry.in_memory.shapes) for entry in matrices if LORA_TARGETS[entry.role] in whole}
    unmatched = set(names)
    for entry in matrices if names else ():
        parts = [(tensor, _naming(modules, names)) for tensor, modules in _parts(entry)]
        matched = {name for _, naming in parts for name in naming}
        unmatched -= matched
        if not matched or entry.name in chosen:
            continue
        if entry.by_expert and not all(naming for _, naming in parts):
            raise InputError(
                f"lora.targets names {min(matched)}, but the routed experts' gate and up projections are one matrix, "
                "here and in PEFT. Name both."
            )
        chosen[entry.name] = {tensor for tensor, naming in parts if naming}
    if unmatched:
        known = {module.rpartition(".")[2] for entry in matrices for _, modules in _parts(entry) for module in modules}
        raise InputError(
            f"lora.targets names {min(unmatched)}, which is no matrix that LoRA adapts in this model. Use the groups "
            f"{', '.join(sorted(present))}, or the modules {', '.join(sorted(known))}."
        )
    return chosen


def trained_rows(entry: Weight, tensors: Collection[str]) -> Tensor | None:
    """The [rows, 1] mask of the rows of a fused matrix that belong to these of its `tensors`. None if all do."""
    shapes = entry.in_memory.shapes
    if len(tensors) == len(shapes):
        return None
    return entry.in_memory.join(lambda name: torch.full((shapes[name][0], 1), name in tensors), slice(None))


def per_expert_layout(entry: Weight) -> PerExpert | None:
    """The layout in which each expert's projections are modules of their own, if the family has one."""
    return next((layout for layout in entry.alternatives if isinstance(layout, PerExpert)), None)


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


def _parts(entry: Weight) -> Iterator[tuple[str, set[str]]]:
    """Each projection in a matrix: the tensor that holds it in transformers, and the module names that choose it."""
    if not entry.by_expert:
        yield from ((tensor, {tensor.removesuffix(".weight")}) for tensor in entry.in_memory.shapes)
        return
    (tensor,), layout = entry.in_memory.shapes, per_expert_layout(entry)
    experts, _, fused = tensor.rpartition(".")
    for position, usual in enumerate(("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)):
        stored = layout.templates[position].split(".")[-2] if layout else usual  # such as Mixtral's w1
        yield tensor, {tensor, f"{experts}.{usual}", f"{experts}.{stored}"}


def _naming(modules: set[str], names: set[str]) -> set[str]:
    """Those of the `names` that stand for any of the `modules`."""
    return {name for name in names for module in modules if f".{module}".endswith(f".{name}")}


def _pair(entry: Weight, rank: int) -> tuple[Weight, Weight]:
    """A weight's (down, up) adapter. Under TP, only the matrix that has the divided axis is divided."""
    *experts, rows, columns = entry.shape
    down_name, up_name = entry.name + DOWN, entry.name + UP
    down_split = None if entry.split == "rows" else entry.split
    up_split = None if entry.split == "columns" else entry.split
    down = weight(down_name, Role.ADAPTER, (*experts, rank, columns), down_name, split=down_split, layer=entry.layer)
    up = weight(up_name, Role.ADAPTER, (*experts, rows, rank), up_name, split=up_split, layer=entry.layer)
    return down, up
