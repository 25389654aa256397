"""The files in which a checkpoint describes its model. The supervisor can check them without Megatron.

`backend.checkpoints` writes and reads the tensors beside them.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.models.card import store_recipe
from moerl.models.hf_folder import TensorFiles, has_weights
from moerl.models.spec import ModelSpec
from moerl.runs import files
from moerl.runs.directory import MANIFEST
from moerl.runs.manifest import CHECKSUMS, read_versioned, require_whole, sha256, write_checksums

_SHAPES_FILE = "hf_tensors.json"
_ADAPTERS_FILE = "adapters.json"


@dataclass(frozen=True)
class Base:
    """The model that a LoRA checkpoint's adapters belong to."""

    folder: Path
    scale: float
    """The factor on the adapters' products."""

    @classmethod
    def of(cls, checkpoint: Path) -> Self | None:
        """A checkpoint's base, which must be as it was in training. None if the checkpoint has whole weights."""
        if not (checkpoint / _ADAPTERS_FILE).is_file():
            return None
        record = files.read_json(checkpoint / _ADAPTERS_FILE)
        if record["digest"] is None:
            raise InputError(
                f"{checkpoint} holds adapters for random weights. The finished run's model/ has them merged."
            )
        folder = Path(record["base"])
        if not has_weights(folder) or TensorFiles(folder).digest() != record["digest"]:
            raise InputError(
                f"{checkpoint} holds only adapters, and their base model is no longer in {folder}. If it has moved, "
                f"correct `base` in {checkpoint / _ADAPTERS_FILE}."
            )
        return cls(folder, record["scale"])


def describe(checkpoint: Path, spec: ModelSpec, recipe: Recipe | None) -> None:
    """Add these files to a checkpoint that has all its others, and then the checksums."""
    files.write_json(checkpoint / _SHAPES_FILE, spec.stored_shapes())
    if recipe:
        store_recipe(checkpoint, recipe)
    write_checksums(checkpoint)  # before the adapters' file, which users may have to edit
    if recipe and recipe.lora.rank:
        # The base as the run loaded it: its folder may have been written again since.
        digest = None if recipe.model.starts_random else read_versioned(checkpoint / MANIFEST)["hashes"]["base_weights"]
        record = {"base": str(spec.folder), "digest": digest, "scale": recipe.lora.scale}
        files.write_json(checkpoint / _ADAPTERS_FILE, record)


def is_checkpoint(folder: Path) -> bool:
    """Whether a folder is a checkpoint, perhaps a damaged one, and so no Hugging Face folder."""
    return any((folder / name).is_file() for name in (".metadata", _SHAPES_FILE)) and not has_weights(folder)


def read_spec(checkpoint: Path) -> ModelSpec:
    """A checkpoint's model, with its tensors named as in the files that it came from."""
    shapes = files.read_json(checkpoint / _SHAPES_FILE)
    return ModelSpec.read(checkpoint).stored_as({name: tuple(shape) for name, shape in shapes.items()})


def require_readable(checkpoint: Path) -> None:
    """Refuse a checkpoint that moerl did not write, that is damaged, or whose base model is gone."""
    if not (checkpoint / _SHAPES_FILE).is_file():
        raise InputError(
            f"{checkpoint} has no {_SHAPES_FILE}: only checkpoints that moerl wrote can be converted or evaluated."
        )
    require_whole(checkpoint)
    Base.of(checkpoint)


def require_evaluable(checkpoint: Path, recipe: Recipe) -> str:
    """Refuse a checkpoint that this recipe cannot evaluate. Returns a hash that tells its weights from any others."""
    if recipe.model.starts_random:
        raise InputError(f"model.init=random would ignore the weights in {checkpoint}. Set it to auto.")
    require_readable(checkpoint)
    return sha256((checkpoint / CHECKSUMS).read_bytes())
