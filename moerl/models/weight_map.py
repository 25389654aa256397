"""The map between the trainer's parameters and Hugging Face's tensors.

Import, export, conversion and live sync all read it.
"""

import fnmatch
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from moerl.errors import InputError
from moerl.models.spellings import Same, Shape, Spelling

SELECTION_BIAS = "selection_bias"

Split = Literal["experts", "rows", "columns"] | None


@dataclass(frozen=True)
class Weight:
    name: str
    """In the Megatron model, with layers counted over all pipeline stages."""
    shape: Shape
    """Over all ranks."""
    in_memory: Spelling
    """As transformers' modules name it."""
    for_vllm: Spelling
    """As vLLM's loader takes it."""
    stored: Spelling
    """As the model's own files name it."""
    alternatives: tuple[Spelling, ...]
    split: Split
    """Expert-parallel ranks divide the first axis by `experts`; tensor-parallel ones divide `rows` or `columns`."""
    layer: int | None

    @property
    def by_expert(self) -> bool:
        return self.split == "experts"

    @property
    def is_router(self) -> bool:
        return self.name.endswith(".router.weight")

    @property
    def is_selection_bias(self) -> bool:
        return self.name.endswith(SELECTION_BIAS)

    def dtype(self, models: torch.dtype) -> torch.dtype:
        """Selection biases differ from each other by less than bfloat16 can tell."""
        return torch.float32 if self.is_selection_bias else models


def weight(
    name: str,
    shape: Shape,
    in_memory: Spelling | str,
    *others: Spelling,
    for_vllm: int = 0,
    split: Split = None,
    layer: int | None = None,
) -> Weight:
    spelling = Same(in_memory, shape) if isinstance(in_memory, str) else in_memory
    served = (spelling, *others)[for_vllm]  # also how a model without files is exported
    return Weight(name, shape, spelling, served, served, others, split, layer)


def match_stored(weights: list[Weight], found: Mapping[str, Shape], origin: str) -> list[Weight]:
    """Set each weight's `stored` to the spelling in `found`. A missing, misshapen or unused tensor is an error."""
    matched, unused = [], dict(found)
    for entry in weights:
        spelling = max((entry.in_memory, *entry.alternatives), key=lambda s: sum(name in found for name in s.shapes))
        for name, shape in spelling.shapes.items():
            if name not in unused:
                raise InputError(f"{origin}: the tensor {name} is missing.")
            if (actual := unused.pop(name)) != shape:
                raise InputError(f"{origin}: {name} has shape {actual}, but config.json implies {shape}.")
        matched.append(replace(entry, stored=spelling))
    if unused:
        raise InputError(f"{origin}: {len(unused)} tensors belong to no part of this model, such as {min(unused)}.")
    return matched


def select(weights: list[Weight], patterns: Iterable[str]) -> set[str]:
    """Megatron names of the weights whose transformers names match."""
    names = [name for entry in weights for name in entry.in_memory.shapes]
    matches: set[str] = set()
    for pattern in patterns:
        if not (found := fnmatch.filter(names, pattern)):
            examples = ", ".join(name for name in names if ".layers." not in name or ".layers.0." in name)
            raise InputError(f"model.freeze: '{pattern}' matches no parameter. Names look like: {examples}.")
        matches.update(found)
    chosen = [entry for entry in weights if matches & entry.in_memory.shapes.keys()]
    for entry in chosen:
        if not matches.issuperset(entry.in_memory.shapes):
            raise InputError(f"model.freeze: {', '.join(entry.in_memory.shapes)} are one matrix. Freeze all or none.")
    return {entry.name for entry in chosen}


def in_chunks(groups: Iterable[dict[str, Tensor]], max_bytes: float) -> Iterator[dict[str, Tensor]]:
    """Merge tensors into chunks of at most `max_bytes`. A larger tensor travels alone.

    A chunk is emptied when the next one is asked for, or the caller's loop variable would keep it in memory.
    """
    chunk: dict[str, Tensor] = {}
    size = 0
    for group in groups:
        for name, tensor in group.items():
            if chunk and size + tensor.nbytes > max_bytes:
                yield chunk
                chunk.clear()
                size = 0
            chunk[name] = tensor
            size += tensor.nbytes
    if chunk:
        yield chunk
