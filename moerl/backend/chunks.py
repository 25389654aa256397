"""Writing and reading a checkpoint's tensors where they lie, a chunk at a time.

Each rank writes the parts of whole tensors that it holds, and reads the parts that it is to hold, so no state passes
between ranks and any layout reads what another wrote. The files are `torch.distributed.checkpoint`'s.
"""

import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from moerl import heartbeat
from moerl.backend import parallel
from moerl.backend.offload import pinned_empty
from moerl.errors import InputError
from moerl.models.tensor_layouts import Shape
from moerl.runs.directory import CHECKPOINT_BUCKET_BYTES


class Chunk(NamedTuple):
    """A view of a rank's memory that is a box of the whole tensor named `key`."""

    key: str
    whole: Shape
    offsets: Shape
    """Where in the whole tensor it begins."""
    values: Tensor

    @property
    def box(self) -> dcp.ChunkStorageMetadata:
        return dcp.ChunkStorageMetadata(torch.Size(self.offsets), self.values.shape)


def chunks_of_run(key: str, whole: Shape, offsets: Shape, shape: Shape, start: int, run: Tensor) -> Iterator[Chunk]:
    """The chunks of `run`, which has the elements from `start` on of a flattened box of that `shape`.

    A run may begin and end in the middle of a row, so it takes up to two chunks for each axis.
    """
    for corner, values in _boxes(shape, start, run, len(run)):
        yield Chunk(key, whole, _add(offsets, corner), values)


def write(chunks: Iterable[Chunk], objects: dict[str, Any], folder: Path) -> None:
    """Write every rank's `chunks`, and rank 0's `objects`. It is a collective, which any thread may call."""
    # Copying ahead would have torch hold several buckets, and they are all one buffer.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    planner = _SavePlanner([bucket for chunk in chunks for bucket in _buckets(chunk)])
    dcp.save(objects, storage_writer=writer, planner=planner, process_group=parallel.writing_group())


def read(chunks: list[Chunk], folder: Path) -> None:
    """Fill `chunks` from a checkpoint, whose metadata must be known to be safe."""
    dcp.load({}, storage_reader=dcp.FileSystemReader(folder), planner=_LoadPlanner(chunks), no_dist=True)


def require_stored(chunks: Iterable[Chunk], metadata: dcp.Metadata, folder: Path) -> None:
    """Refuse a checkpoint that lacks a tensor of `chunks`, or has it in another shape."""
    for chunk in chunks:
        stored = metadata.state_dict_metadata.get(chunk.key)
        if not isinstance(stored, dcp.TensorStorageMetadata) or tuple(stored.size) != chunk.whole:
            raise InputError(f"{folder} has no {chunk.key} of shape {chunk.whole}: it is another model's or recipe's.")


class _SavePlanner(dcp.DefaultSavePlanner):
    """A save planner that hands torch's writer each chunk from where it is, or from a GPU through one buffer.

    Left to itself, the writer copies every tensor that is a view or is on a GPU, and keeps all the copies.
    """

    def __init__(self, chunks: list[Chunk]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False, dedup_save_to_lowest_rank=True)
        self._chunks = {MetadataIndex(chunk.key, chunk.offsets): chunk for chunk in chunks}

    def create_local_plan(self) -> dcp.SavePlan:
        # Allocated here, where torch passes an error on to the other ranks. They would wait for ever.
        largest = max((chunk.values.nbytes for chunk in self._chunks.values() if not chunk.values.is_cpu), default=0)
        self._buffer = pinned_empty([largest], torch.uint8)
        plan, items = super().create_local_plan(), []
        for index, chunk in self._chunks.items():
            data = TensorWriteData(chunk.box, TensorProperties(chunk.values.dtype), torch.Size(chunk.whole))
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return replace(plan, items=plan.items + items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor | io.BytesIO:
        if write_item.index not in self._chunks:
            return super().resolve_data(write_item)
        heartbeat.beat()
        values = self._chunks[write_item.index].values
        if not values.is_cpu:
            values = self._buffer[: values.nbytes].view(values.dtype).view(values.shape).copy_(values)
        return torch.from_dlpack(values)  # a storage of just its own bytes


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """A load planner that has what is stored copied straight into the chunks that it overlaps."""

    def __init__(self, chunks: list[Chunk]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._chunks = chunks

    def create_local_plan(self) -> dcp.LoadPlan:
        stored: Any = self.metadata
        return dcp.LoadPlan(
            [
                replace(item, dest_index=replace(item.dest_index, index=number))
                for number, chunk in enumerate(self._chunks)
                for item in create_read_items_for_chunk_list(
                    chunk.key, stored.state_dict_metadata[chunk.key], [chunk.box]
                )
            ]
        )

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        heartbeat.beat()
        assert index.index is not None
        return self._chunks[index.index].values


def _buckets(chunk: Chunk) -> Iterator[Chunk]:
    """Cut `chunk` into ones of at most `CHECKPOINT_BUCKET_BYTES`."""
    most = CHECKPOINT_BUCKET_BYTES // chunk.values.itemsize
    for corner, values in _boxes(chunk.values.shape, 0, chunk.values.view(-1), most):
        yield chunk._replace(offsets=_add(chunk.offsets, corner), values=values)


def _boxes(shape: Shape, start: int, run: Tensor, most: int) -> Iterator[tuple[Shape, Tensor]]:
    """Cut a run of a flattened tensor into boxes of at most `most` elements, and yield each with its first index."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while room := min(len(run), most):
        corner = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(axis for axis, stride in enumerate(strides) if start % stride == 0 and stride <= room)
        count = min(shape[axis] - corner[axis], room // strides[axis])
        size = count * strides[axis]
        yield corner, run[:size].view(*[1] * axis, count, *shape[axis + 1 :])
        start, run = start + size, run[size:]


def _add(first: Shape, second: Shape) -> Shape:
    return tuple(a + b for a, b in zip(first, second, strict=True))
