"""The ways in which Hugging Face tensors can spell one trainer parameter. Each reads in both directions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from einops import rearrange
from torch import Tensor

from moerl.errors import InputError

Shape = tuple[int, ...]
Read = Callable[[str], Tensor]
"""A tensor by name, memory-mapped: only the parts that are then copied leave the disk."""


class Spelling(Protocol):
    @property
    def shapes(self) -> dict[str, Shape]: ...

    def join(self, read: Read, rows: slice) -> Tensor:
        """`rows` of the trainer's parameter."""

    def split(self, parameter: Tensor) -> dict[str, Tensor]:
        """The whole parameter as Hugging Face tensors."""


@dataclass(frozen=True)
class Same:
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
    """Zero rows follow the real ones. Several names are copies of a tied matrix, as some checkpoints store it."""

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
    """Rows that work together lie together, such as a KV group's queries, key and value, so ranks can divide them."""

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
    """One tensor for each expert and projection. `templates` hold `{}` for the expert's number."""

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
