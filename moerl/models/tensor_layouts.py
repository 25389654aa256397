"""The ways in which Hugging Face tensors hold one trainer parameter, each with its conversion in both directions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from einops import rearrange
from torch import Tensor

from moerl.errors import InputError

Shape = tuple[int, ...]


class Rows(Protocol):
    """A tensor that may be memory-mapped or quantised. Only the rows that are taken leave the disk."""

    def __getitem__(self, rows: slice, /) -> Tensor: ...


Read = Callable[[str], Rows]
"""A function that returns a Hugging Face tensor by name."""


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
        real = read(self.names[0])[rows]
        for name in self.names[1:]:
            if not torch.equal(real, read(name)[rows]):
                raise InputError(
                    f"{name} differs from {self.names[0]}. Set tie_word_embeddings to false in config.json."
                )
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
    sections: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For a tensor that is itself several matrices end to end, the rows of each."""

    def join(self, read: Read, rows: slice) -> Tensor:
        group_rows = sum(shape[0] for shape in self.shapes.values()) // self.groups
        wanted = range(self.groups * group_rows)[rows]
        first, end = wanted.start // group_rows, -(-wanted.stop // group_rows)
        parts = []
        for name in self.shapes:
            tensor, start = read(name), 0
            for section in self._sections(name):
                size = section // self.groups
                parts.append(tensor[start + first * size : start + end * size].unflatten(0, (end - first, size)))
                start += section
        skipped = wanted.start - first * group_rows
        return torch.cat(parts, dim=1).flatten(0, 1)[skipped : skipped + len(wanted)]

    def split(self, parameter: Tensor) -> dict[str, Tensor]:
        sizes = [rows // self.groups for name in self.shapes for rows in self._sections(name)]
        parts = iter(parameter.unflatten(0, (self.groups, -1)).split(sizes, dim=1))
        by_name = {name: [next(parts).flatten(0, 1) for _ in self._sections(name)] for name in self.shapes}
        return {name: torch.cat(pieces) if len(pieces) > 1 else pieces[0] for name, pieces in by_name.items()}

    def _sections(self, name: str) -> list[int]:
        return list(self.sections.get(name, self.shapes[name][:1]))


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
        parts = [read(template.format(expert))[:] for expert in experts for template in self.templates]
        return rearrange(torch.cat(parts), "(e r) c -> e r c", e=len(experts))

    def split(self, parameter: Tensor) -> dict[str, Tensor]:
        parts = rearrange(parameter, "e (p r) c -> (e p) r c", p=len(self.templates))
        return dict(zip(self.shapes, parts, strict=True))


@dataclass(frozen=True)
class Rearranged:
    """The layout in which one tensor is the parameter with its axes reordered. The first axis stays as it is."""

    name: str
    shape: Shape
    """The Hugging Face tensor's shape."""
    theirs: str
    """Its axes, as einops writes them."""
    ours: str
    sizes: dict[str, int] = field(default_factory=dict)
    """The sizes of axes that the shapes leave open."""

    @property
    def shapes(self) -> dict[str, Shape]:
        return {self.name: self.shape}

    def join(self, read: Read, rows: slice) -> Tensor:
        return rearrange(read(self.name)[rows], f"{self.theirs} -> {self.ours}", **self.sizes).contiguous()

    def split(self, parameter: Tensor) -> dict[str, Tensor]:
        return {self.name: rearrange(parameter, f"{self.ours} -> {self.theirs}", **self.sizes).contiguous()}


@dataclass(frozen=True)
class Unstacked:
    """A layout of all experts' tensor, with each expert's part as a tensor of its own, as in `experts.3.down_proj`."""

    layout: Rearranged

    @property
    def shapes(self) -> dict[str, Shape]:
        (experts, *shape), (module, _, tensor) = self.layout.shape, self.layout.name.rpartition(".")
        return {f"{module}.{expert}.{tensor}": tuple(shape) for expert in range(experts)}

    def join(self, read: Read, rows: slice) -> Tensor:
        stacked = torch.stack([read(name)[:] for name in list(self.shapes)[rows]])
        return self.layout.join(lambda _: stacked, slice(None))

    def split(self, parameter: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.shapes, self.layout.split(parameter)[self.layout.name], strict=True))


@dataclass(frozen=True)
class Renamed:
    """Another layout, with `root` in place of the `model.` that begins its names."""

    layout: TensorLayout
    root: str

    @property
    def shapes(self) -> dict[str, Shape]:
        return {self._renamed(name): shape for name, shape in self.layout.shapes.items()}

    def join(self, read: Read, rows: slice) -> Tensor:
        return self.layout.join(lambda name: read(self._renamed(name)), rows)

    def split(self, parameter: Tensor) -> dict[str, Tensor]:
        return {self._renamed(name): tensor for name, tensor in self.layout.split(parameter).items()}

    def _renamed(self, name: str) -> str:
        return self.root + name.removeprefix("model.") if name.startswith("model.") else name
