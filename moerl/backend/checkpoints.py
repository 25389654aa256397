"""Megatron's distributed checkpoints: saving, loading, and converting to and from Hugging Face folders.

Megatron's own save and load have the same files, but they gather a second copy of Adam's state. `chunks` needs none.

Loading runs no code from the files, although they are pickles. Converting and evaluating go one tensor at a time,
through `StoredModel`, without building a model.
"""

import os
import pickle
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedObject, check_is_distributed_checkpoint
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.safe_globals import SafeDCPUnpickler
from torch import Tensor

from moerl.backend import chunks, parallel
from moerl.backend.chunks import Chunk
from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.models import checkpoint_folder, hf_folder
from moerl.models.adapters import DOWN, UP, merged
from moerl.models.card import Origin, write_card
from moerl.models.checkpoint_folder import Base
from moerl.models.hf_folder import TensorFiles, copy_base_description, correct_export_config, write_export
from moerl.models.peft_adapter import write_adapter
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight
from moerl.runs import files
from moerl.runs.directory import MANIFEST

# torch reads a checkpoint's byte objects with `weights_only=False`, unless forced not to. Many training images set
# TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD, which would undo its safe default for a `common.pt`.
_WEIGHTS_ONLY = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}

_COMMON_KEY = ShardedObject("common_state", None, (1,), (0,)).unique_key
_UNTRAINED_STEM = "untrained"
"""Names the files of the tensors that moerl carries along but does not train.

Each full checkpoint has its own copy, which adds a percent or two. With hard links, one damaged file would spoil the
earlier checkpoints too, which are there to fall back on.
"""


def save(tensors: list[Chunk], common: dict[str, Any], folder: Path) -> None:
    """Write each rank's `tensors`, and the plain values that all have in `common`. It returns once all have written."""
    chunks.write(tensors, {_COMMON_KEY: [common]}, folder)
    if parallel.rank() == 0:
        save_config(CheckpointingConfig("torch_dist"), str(folder))


def finish_checkpoint(spec: ModelSpec, checkpoint: Path, recipe: Recipe | None = None) -> None:
    """Add what converting a checkpoint to Hugging Face's layout needs, and the checksums. Call it last."""
    copy_base_description(spec, checkpoint)
    if spec.has_carried_tensors and not (recipe and recipe.lora.rank):  # adapters need their base in any case
        base = TensorFiles(spec.folder)
        hf_folder.write_weights(checkpoint, base.each(spec.carried.among(base.shapes)), stem=_UNTRAINED_STEM)
    checkpoint_folder.describe(checkpoint, spec, recipe)


def load(tensors: list[Chunk], folder: Path) -> dict[str, Any]:
    """Fill `tensors` from the checkpoint in `folder`, and return its plain values."""
    metadata = read_metadata(folder)  # refuses unsafe metadata, which torch would unpickle unchecked
    chunks.require_stored(tensors, metadata, folder)
    with _loading_only_data(folder), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        common = dist_checkpointing.load_common_state_dict(str(folder))
        chunks.read(tensors, folder)
    return common


def read_metadata(folder: Path) -> dcp.Metadata:
    """Read a checkpoint's index of tensors, and refuse one that could run code."""
    with _loading_only_data(folder), (folder / ".metadata").open("rb") as stream:
        return _MetadataUnpickler(stream).load()


def convert(source: Path, destination: Path) -> str:
    """Convert a Hugging Face folder to a Megatron checkpoint or back, and return the name of the written format."""
    from_megatron = check_is_distributed_checkpoint(str(source))
    with files.filling_folder(destination) as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        if from_megatron:
            _to_hugging_face(source, folder)
        else:
            _to_megatron(source, folder)
    return "Hugging Face" if from_megatron else "Megatron"


def convert_to_adapter(source: Path, destination: Path) -> None:
    """Write a LoRA checkpoint's adapters as PEFT and vLLM load them."""
    checkpoint_folder.require_readable(source)
    model = StoredModel(source)
    matrices, origin = model.adapters(), Origin.of_checkpoint(source)
    assert model.base is not None, "any other checkpoint holds whole weights"
    with files.filling_folder(destination) as folder:
        write_adapter(folder, model.spec, matrices, model.base.scale, origin, model.base.folder)


@contextmanager
def _loading_only_data(folder: Path) -> Iterator[None]:
    """Make torch unpickle only tensors and plain values. Anything else in `folder` raises `InputError`."""
    before = {name: os.environ[name] for name in _WEIGHTS_ONLY if name in os.environ}
    os.environ.update(_WEIGHTS_ONLY)
    try:
        yield
    except (pickle.UnpicklingError, dcp.CheckpointException) as error:
        failures = error.failures.values() if isinstance(error, dcp.CheckpointException) else [(error, None)]
        if not any(isinstance(cause, pickle.UnpicklingError) for cause, _ in failures):
            raise
        raise InputError(
            f"{folder} holds something other than tensors and plain values, which could run code, so it was not "
            "loaded. moerl did not write it that way: restore it, or use another checkpoint."
        ) from None
    finally:
        for name in _WEIGHTS_ONLY:
            del os.environ[name]
        os.environ.update(before)


class _MetadataUnpickler(SafeDCPUnpickler):
    """Megatron's safe unpickler, without NumPy's and torch's builders of arrays, which no checkpoint's index needs."""

    _SAFE_CLASSES = frozenset(
        (module, name)
        for module, name in SafeDCPUnpickler._SAFE_CLASSES
        if module in ("pathlib", "torch", "torch.serialization") or module.startswith("torch.distributed.checkpoint.")
    )


def _to_megatron(source: Path, folder: Path) -> None:
    spec = ModelSpec.read(source)
    tensors = TensorFiles(source)
    spec = spec.stored_as(tensors.shapes)
    tensors.report_dequantisation()
    # Megatron's loader wants this beside the tensors, although it is empty.
    placeholders: dict[str, Any] = {_COMMON_KEY: [{}]}
    for entry in spec.weights:
        dtypes = {tensors.dtypes[name] for name in entry.stored.shapes}
        if len(dtypes) > 1:
            raise InputError(f"{source}: the tensors that make up {entry.name} differ in dtype. Save them in one.")
        placeholders[entry.name] = torch.empty(entry.shape, dtype=dtypes.pop(), device="meta")
    # A file for each tensor, because the writer holds on to everything in the file that it is writing.
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=False, per_thread_copy_ahead=0)
    dcp.save(placeholders, storage_writer=writer, planner=_OnDemandPlanner(spec, tensors), no_dist=True)
    save_config(CheckpointingConfig("torch_dist"), str(folder))
    finish_checkpoint(spec, folder)


class _OnDemandPlanner(dcp.DefaultSavePlanner):
    """A save planner that plans from empty tensors, and reads each real one just before it is written."""

    def __init__(self, spec: ModelSpec, tensors: TensorFiles) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._weights = {entry.name: entry for entry in spec.weights}
        self._tensors = tensors

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        if entry := self._weights.get(write_item.index.fqn):
            return self._tensors.read(entry, slice(None))
        return super().resolve_data(write_item)


class StoredModel:
    """The model in a checkpoint, read a weight at a time. A LoRA checkpoint's is its base with the adapters merged."""

    def __init__(self, folder: Path) -> None:
        """This trusts the files. `checkpoint_folder.require_readable` checks them."""
        self._folder, self.base = folder, Base.of(folder)
        listed = read_metadata(folder).state_dict_metadata
        self._saved = {name: each for name, each in listed.items() if isinstance(each, dcp.TensorStorageMetadata)}
        self.spec = checkpoint_folder.read_spec(folder)
        sizes: Counter[torch.dtype] = Counter()
        for name in self._saved.keys() & {entry.name + (UP if self.base else "") for entry in self.spec.weights}:
            sizes[self._saved[name].properties.dtype] += self._saved[name].size.numel()
        self.dtype = sizes.most_common(1)[0][0]
        """The model's dtype, beside which some weights may be in float32."""
        self._frozen = TensorFiles(self.base.folder, dtype=self.dtype) if self.base else None  # as the trainer had it
        if self._frozen:
            self.spec = self.spec.stored_as(self._frozen.shapes, self._frozen.float32)
        elif self.dtype != torch.float32:
            precise = (
                entry for entry in self.spec.weights if self._saved[entry.name].properties.dtype == torch.float32
            )
            names = {name for entry in precise for name in entry.stored.shapes}
            self.spec = self.spec.stored_as(self.spec.stored_shapes(), names)

    def whole(self, entry: Weight) -> Tensor:
        """A weight's values, as an export has them."""
        if self.base is None or self._frozen is None or entry.name in self._saved:
            return self._read(entry.name)
        values = self._frozen.read(entry, slice(None)).to(entry.export_dtype(self.dtype))
        if entry.name + UP not in self._saved:
            return values
        down, up = (self._read(entry.name + matrix).to(values.dtype) for matrix in (DOWN, UP))
        return merged(values, down, up, self.base.scale)

    def adapters(self) -> dict[str, Tensor]:
        """The adapters' matrices by name, if they are all that sets the model apart from its base."""
        if any(entry.name in self._saved for entry in self.spec.weights):
            what = "routers' biases that router.bias_update has moved" if self.base else "whole weights"
            raise InputError(f"{self._folder} holds {what}, so no adapter gives its model. Leave out --adapter.")
        names = (entry.name + matrix for entry in self.spec.weights for matrix in (DOWN, UP))
        return {name: self._read(name) for name in names if name in self._saved}

    def _read(self, name: str) -> Tensor:
        state = {name: torch.empty(self._saved[name].size, dtype=self._saved[name].properties.dtype)}
        with _loading_only_data(self._folder), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(state, storage_reader=dcp.FileSystemReader(self._folder), no_dist=True)
        return state[name]


def _to_hugging_face(source: Path, folder: Path) -> None:
    checkpoint_folder.require_readable(source)
    model = StoredModel(source)
    spec, untrained = model.spec, TensorFiles(model.base.folder) if model.base else None
    if untrained:
        untrained.report_dequantisation()
    elif hf_folder.has_weights(source, _UNTRAINED_STEM):
        untrained = TensorFiles(source, _UNTRAINED_STEM)
    write_export(
        folder, spec, (entry.stored.split(model.whole(entry)) for entry in spec.weights), model.dtype, untrained
    )
    if (source / MANIFEST).is_file():  # a run's checkpoint. A model that was only converted comes back as it was
        correct_export_config(spec, folder)
        write_card(folder, Origin.of_checkpoint(source))
