"""Hugging Face folders to Megatron checkpoints and back, one tensor at a time and without building a model."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedObject, check_is_distributed_checkpoint
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from torch import Tensor

from moerl.errors import InputError
from moerl.models import hf_folder
from moerl.models.hf_folder import TensorFiles
from moerl.models.spec import ModelSpec
from moerl.runs import files

_STORED_TENSORS = "hf_tensors.json"


def describe_model(spec: ModelSpec, checkpoint: Path) -> None:
    """Add what turning the checkpoint back into the source's own layout needs."""
    hf_folder.copy_description(spec.folder, checkpoint)
    files.write_json(checkpoint / _STORED_TENSORS, spec.stored_shapes())


def convert(source: Path, destination: Path) -> str:
    """Returns the name of the format that was written."""
    from_megatron = check_is_distributed_checkpoint(str(source))
    with files.building_folder(destination) as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        (_to_hugging_face if from_megatron else _to_megatron)(source, folder)
    return "Hugging Face" if from_megatron else "Megatron"


class _ReadingOnDemand(dcp.DefaultSavePlanner):
    """Plans from empty tensors, and reads each real one just before it is written."""

    def __init__(self, spec: ModelSpec, tensors: TensorFiles) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._weights = {entry.name: entry for entry in spec.weights}
        self._tensors = tensors

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        if entry := self._weights.get(write_item.index.fqn):
            return self._tensors.read(entry, slice(None))
        return super().resolve_data(write_item)


def _to_megatron(source: Path, folder: Path) -> None:
    spec = ModelSpec.read(source)
    tensors = TensorFiles(source)
    spec = spec.stored_as(tensors.shapes)
    # Megatron's loader wants these objects beside the tensors, although they are empty.
    linears = [
        "output_layer",
        *(entry.name.removesuffix(".weight") for entry in spec.weights if ".linear_" in entry.name),
    ]
    objects: dict[str, Any] = {"common_state": {}} | dict.fromkeys(f"{linear}._extra_state" for linear in linears)
    outline: dict[str, Any] = {
        ShardedObject(key, None, (1,), (0,)).unique_key: [value] for key, value in objects.items()
    }
    for entry in spec.weights:
        dtypes = {tensors.dtypes[name] for name in entry.stored.shapes}
        if len(dtypes) > 1:
            raise InputError(f"{source}: the tensors that make up {entry.name} differ in dtype. Save them in one.")
        outline[entry.name] = torch.empty(entry.shape, dtype=dtypes.pop(), device="meta")
    # A file for each tensor, because the writer holds on to everything in the file that it is writing.
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=False, per_thread_copy_ahead=0)
    dcp.save(outline, storage_writer=writer, planner=_ReadingOnDemand(spec, tensors), no_dist=True)
    save_config(CheckpointingConfig("torch_dist"), str(folder))
    describe_model(spec, folder)


def _to_hugging_face(source: Path, folder: Path) -> None:
    if not (source / _STORED_TENSORS).is_file():
        raise InputError(f"{source} has no {_STORED_TENSORS}: only checkpoints that moerl wrote can be converted.")
    shapes = json.loads((source / _STORED_TENSORS).read_text())
    spec = ModelSpec.read(source).stored_as({name: tuple(shape) for name, shape in shapes.items()})
    saved: dict[str, Any] = dcp.FileSystemReader(source).read_metadata().state_dict_metadata

    def tensors() -> Iterator[dict[str, Tensor]]:
        for entry in spec.weights:
            state = {entry.name: torch.empty(entry.shape, dtype=saved[entry.name].properties.dtype)}
            try:
                dcp.load(state, storage_reader=dcp.FileSystemReader(source), no_dist=True)
            except dcp.CheckpointException:
                raise InputError(f"{source} is damaged: {entry.name} cannot be read.") from None
            yield entry.stored.split(state[entry.name])

    hf_folder.write_weights(folder, tensors())
    hf_folder.copy_description(source, folder, saved[spec.weights[0].name].properties.dtype)
