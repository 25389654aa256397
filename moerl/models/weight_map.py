"""The map between the trainer's parameters and Hugging Face's tensors.

A `Weight` describes one parameter, and its `TensorLayout`s convert it to and from Hugging Face tensors. Import,
export, conversion and weight sync all read this one map.
"""

import fnmatch
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch
from einops import rearrange
from torch import Tensor

from moerl.errors import InputError

SELECTION_BIAS = "selection_bias"
"""The name of a router's bias that takes part in choosing experts. No gradient reaches it."""

Shape = tuple[int, ...]
Read = Callable[[str], Tensor]
"""A function that returns a tensor by name, memory-mapped: only the parts that are then copied leave the disk."""
Split = Literal["experts", "rows", "columns"] | None


class TensorLayout(Protocol):
    """A way in which Hugging Face tensors hold one trainer parameter. It converts in both directions."""

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each Hugging Face tensor, by name."""

    def join(self, read: Read, rows: slice) -> Tensor:
        """Assemble `rows` of the trainer's parameter from the Hugging Face tensors."""

    def split(self, parameter: Tensor) -> dict[str, Tensor]:
        """Turn the whole parameter into Hugging Face tensors."""


@dataclass(frozen=True)
class SameTensor:
    """The layout in which one Hugging Face tensor is the parameter, unchanged."""

    name: str
    shape: Shape

    @property
    def shapes(self) -> dict[str, Shape]:
        return {self.name: self.shape}

    def join(self, read: Read, rows: slice) -> Tensor:
        return read(self.name)[rows]

    def split(self, parameter: Tensor) -> dict[str, Tensor]:
        return {self.name: parameter}


@dataclass(frozen=True)
class PaddedVocabulary:
    """The layout of an embedding or a head, to which the trainer appends rows of zeros.

    Several `names` are copies of a tied matrix, as some checkpoints store it.
    """

    names: tuple[str, ...]
    shape: Shape
    padded_rows: int

    @property
    def shapes(self) -> dict[str, Shape]:
        return dict.fromkeys(self.names, self.shape)

    def join(self, read: Read, rows: slice) -> Tensor:
        matrix = read(self.names[0])
        for name in self.names[1:]:
            if not torch.equal(matrix, read(name)):
                raise InputError(
                    f"{name} differs from {self.names[0]}. Set tie_word_embeddings to false in config.json."
                )
        real = matrix[rows]
        return torch.nn.functional.pad(real, (0, 0, 0, len(range(self.padded_rows)[rows]) - len(real)))

    def split(self, parameter: Tensor) -> dict[str, Tensor]:
        matrix = parameter[: self.shape[0]]
        return {self.names[0]: matrix} | {name: matrix.clone() for name in self.names[1:]}


@dataclass(frozen=True)
class Interleaved:
    """The layout of a fused parameter, which interleaves several tensors' rows in `groups`.

    Rows that work together lie together, such as a KV group's queries, key and value, so that TP can divide them.
    """

    shapes: dict[str, Shape]
    groups: int

    def join(self, read: Read, rows: slice) -> Tensor:
        parts = [rearrange(read(name), "(g r) ... -> g r ...", g=self.groups) for name in self.shapes]
        return rearrange(torch.cat(parts, dim=1), "g r ... -> (g r) ...")[rows]

    def split(self, parameter: Tensor) -> dict[str, Tensor]:
        sizes = [shape[0] // self.groups for shape in self.shapes.values()]
        parts = rearrange(parameter, "(g r) ... -> g r ...", g=self.groups).split(sizes, dim=1)
        return {name: part.flatten(0, 1) for name, part in zip(self.shapes, parts, strict=True)}


@dataclass(frozen=True)
class PerExpert:
    """The layout with one tensor for each expert and projection. `templates` hold `{}` for the expert's number."""

    templates: tuple[str, ...]
    fused_shape: Shape

    @property
    def shapes(self) -> dict[str, Shape]:
        experts, rows, columns = self.fused_shape
        names = [template.format(expert) for expert in range(experts) for template in self.templates]
        return dict.fromkeys(names, (rows // len(self.templates), columns))

    def join(self, read: Read, rows: slice) -> Tensor:
        experts = range(self.fused_shape[0])[rows]
        parts = [read(template.format(expert)) for expert in experts for template in self.templates]
        return rearrange(torch.cat(parts), "(e r) c -> e r c", e=len(experts))

    def split(self, parameter: Tensor) -> dict[str, Tensor]:
        parts = rearrange(parameter, "e (p r) c -> (e p) r c", p=len(self.templates))
        return dict(zip(self.shapes, parts, strict=True))


@dataclass(frozen=True)
class Weight:
    """The description of one trainer parameter: its name, shape, Hugging Face layouts and sharding, but no values."""

    name: str
    """Its name in the Megatron model, with layers counted over all PP stages."""
    shape: Shape
    """Its whole shape, before ranks divide it."""
    in_memory: TensorLayout
    """Its layout in transformers' modules."""
    for_vllm: TensorLayout
    """The layout that vLLM's loader takes."""
    stored: TensorLayout
    """Its layout in the model's own files, and so in an export."""
    alternatives: tuple[TensorLayout, ...]
    """The layouts other than `in_memory` that a model's files may use."""
    split: Split
    """How ranks divide it: EP by `experts`, which are its first axis, and TP by `rows` or `columns`."""
    layer: int | None
    """Its layer as Hugging Face counts them, or None for the embedding, the final norm and the head."""

    @property
    def by_expert(self) -> bool:
        """Whether the first axis runs over the experts."""
        return self.split == "experts"

    @property
    def is_router(self) -> bool:
        return self.name.endswith(".router.weight")

    @property
    def is_selection_bias(self) -> bool:
        return self.name.endswith(SELECTION_BIAS)

    def dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        """The weight's dtype: the model's, but float32 for selection biases, which bfloat16 could not tell apart."""
        return torch.float32 if self.is_selection_bias else model_dtype


def weight(
    name: str,
    shape: Shape,
    in_memory: TensorLayout | str,
    *alternatives: TensorLayout,
    for_vllm: int = 0,
    split: Split = None,
    layer: int | None = None,
) -> Weight:
    """Make a `Weight`. A string stands for a `SameTensor`, and `for_vllm` indexes the layouts as they are given."""
    layout = SameTensor(in_memory, shape) if isinstance(in_memory, str) else in_memory
    served = (layout, *alternatives)[for_vllm]  # also how a model without files is exported
    return Weight(name, shape, layout, served, served, alternatives, split, layer)


def match_stored(weights: list[Weight], found: Mapping[str, Shape], origin: str) -> list[Weight]:
    """Set each weight's `stored` to the layout in `found`. A missing, misshapen or unused tensor is an error."""
    matched, unused = [], dict(found)
    for entry in weights:
        options = entry.in_memory, *entry.alternatives
        layout = max(options, key=lambda option: sum(name in found for name in option.shapes))
        for name, shape in layout.shapes.items():
            if name not in unused:
                raise InputError(f"{origin}: the tensor {name} is missing.")
            if (actual := unused.pop(name)) != shape:
                raise InputError(f"{origin}: {name} has shape {actual}, but config.json implies {shape}.")
        matched.append(replace(entry, stored=layout))
    if unused:
        raise InputError(f"{origin}: {len(unused)} tensors belong to no part of this model, such as {min(unused)}.")
    return matched


def select(weights: list[Weight], patterns: Iterable[str]) -> set[str]:
    """The Megatron names of the weights whose transformers names match the `model.freeze` patterns."""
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
