"""Reading and writing a Hugging Face model folder, a tensor or a shard at a time."""

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import yaml
from huggingface_hub import metadata_load, metadata_save
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from moerl.errors import InputError
from moerl.models.spec import PREDICTION_KEYS, ModelSpec
from moerl.models.weight_map import Shape, Weight, in_chunks

log = logging.getLogger(__name__)

SHARD_BYTES = 2**29
# What a model needs beside its weights.
DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tiktoken.model",
    "tokenization_*.py",
    "chat_template.jinja",
    "chat_template.json",
)
# In any letter case, such as LICENSE-MODEL, MODEL_LICENSE.md and Notice.txt.
LICENCE_FILES = tuple(
    re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)
    for pattern in ("*license*", "*licence*", "notice*", "copying*", "*use_policy*")
)
MODEL_CARD = "README.md"
_SINGLE, _INDEX = "{}.safetensors", "{}.safetensors.index.json"
_SAMPLES, _SAMPLE_BYTES = 1024, 4096
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class TensorFiles:
    """The safetensors files of a folder. Opening it reads only their headers."""

    def __init__(self, folder: Path, stem: str = "model") -> None:
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._paths: dict[str, Path] = {}
        for path in weight_files(folder, stem):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (it is not a dict)
                        self._add(name, file.get_slice(name), path)
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path} is missing or damaged ({error}). Download or copy it again.") from None

    def read(self, entry: Weight, rows: slice) -> Tensor:
        """`rows` of a trainer parameter. The files are mapped for this call only, so their pages do not pile up."""
        opened = {path: safe_open(path, "pt") for path in {self._paths[name] for name in entry.stored.shapes}}
        return entry.stored.join(lambda name: opened[self._paths[name]].get_tensor(name), rows)

    def each(self, names: Iterable[str]) -> Iterator[dict[str, Tensor]]:
        """Those tensors as they are stored, for `write_weights`."""
        for name in names:
            yield {name: safe_open(self._paths[name], "pt").get_tensor(name)}

    def digest(self) -> str:
        """Of a sample of each file: quick at any size, and enough to tell one training run's weights from another's."""
        hashed = hashlib.sha256()
        for path in sorted(set(self._paths.values())):
            size = path.stat().st_size
            with path.open("rb") as stream:
                for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    stream.seek(offset)
                    hashed.update(stream.read(_SAMPLE_BYTES))
        return hashed.hexdigest()

    def _add(self, name: str, header: Any, path: Path) -> None:
        if name in self._paths:
            raise InputError(f"{name} is in both {self._paths[name]} and {path}.")
        if header.get_dtype() not in _DTYPES:
            raise InputError(f"{path}: {name} is {header.get_dtype()}; moerl reads {', '.join(_DTYPES)}.")
        self.shapes[name], self.dtypes[name] = tuple(header.get_shape()), _DTYPES[header.get_dtype()]
        self._paths[name] = path


def has_weights(folder: Path, stem: str = "model") -> bool:
    return (folder / _SINGLE.format(stem)).exists() or (folder / _INDEX.format(stem)).exists()


def weight_files(folder: Path, stem: str = "model") -> list[Path]:
    single, index = folder / _SINGLE.format(stem), folder / _INDEX.format(stem)
    if not has_weights(folder, stem):
        raise InputError(
            f"{folder} has no {single.name} or {index.name}. Turn a Megatron checkpoint into one with `moerl convert`, "
            "or set model.init=random to start from the config alone."
        )
    if single.exists():
        return [single]
    try:
        return sorted({folder / name for name in json.loads(index.read_text())["weight_map"].values()})
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{index} is damaged ({error!r}).") from None


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata={"format": "pt"})


def write_weights(
    folder: Path, groups: Iterable[dict[str, Tensor]], shard_bytes: float = SHARD_BYTES, stem: str = "model"
) -> None:
    shards: list[list[str]] = []
    total_bytes = 0
    for shard in in_chunks(groups, shard_bytes):
        save_tensors(shard, folder / f"shard-{len(shards)}")
        shards.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
    count = len(shards)
    stems = [f"{stem}-{number + 1:05d}-of-{count:05d}" for number in range(count)] if count > 1 else [stem]
    names = list(map(_SINGLE.format, stems))
    for number, name in enumerate(names):
        (folder / f"shard-{number}").rename(folder / name)
    if count > 1:
        weight_map = {tensor: name for name, tensors in zip(names, shards, strict=True) for tensor in tensors}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / _INDEX.format(stem)).write_text(json.dumps(index, indent=2) + "\n")


def copy_description(source: Path, destination: Path, dtype: torch.dtype | None = None) -> None:
    """Copy the config, tokenizer and licence files as they are spelled, changing only the recorded `dtype`."""
    patterns = *DESCRIPTION_FILES, *LICENCE_FILES
    for found in (found for pattern in patterns for found in source.glob(pattern) if found.is_file()):
        shutil.copyfile(found, destination / found.name)
    if dtype is not None:
        path = destination / "config.json"
        config = json.loads(path.read_text())
        keys = [key for key in ("torch_dtype", "dtype") if key in config] or ["dtype"]
        path.write_text(json.dumps(config | dict.fromkeys(keys, str(dtype).removeprefix("torch.")), indent=2) + "\n")


# FOLD: What an exported model takes over from its base: the description, the licence, and layers that were not
# trained.
def write_export(
    folder: Path, spec: ModelSpec, trained: Iterable[dict[str, Tensor]], dtype: torch.dtype, base: TensorFiles | None
) -> None:
    """A whole Hugging Face folder. Multi-token-prediction layers come unchanged from `base`, a tensor at a time."""
    layers = spec.prediction_layers(base.shapes) if base else []
    write_weights(folder, chain(trained, base.each(chain(*layers)) if base else ()))
    copy_base_description(spec, folder, dtype)


def drop_false_claims(spec: ModelSpec, folder: Path) -> None:
    """From an export's config: prediction layers that its source lacked, and model code, which is never copied."""
    claimed = _read(folder / "config.json")
    # Whoever trusts the tokenizer's code would be sent to look for the model's.
    config = {key: value for key, value in claimed.items() if key != "auto_map"}
    layers = spec.prediction_layers(TensorFiles(folder).shapes) if spec.claimed_prediction_layers else []
    if len(layers) < spec.claimed_prediction_layers:
        keys = [key for key in PREDICTION_KEYS if key in config] or PREDICTION_KEYS[:1]
        config |= dict.fromkeys(keys, len(layers))
        log.info(f"The export's config says {keys[0]}={len(layers)}, as its source has no tensors for more.")
    if config != claimed:
        _write(folder / "config.json", config)


def copy_base_description(spec: ModelSpec, folder: Path, dtype: torch.dtype | None = None) -> None:
    """The base's config, tokenizer and licence, declaring every token that the model has been trained to stop at."""
    copy_description(spec.folder, folder, dtype)
    _copy_licence_of_card(spec.folder / MODEL_CARD, folder / MODEL_CARD)
    path = folder / "generation_config.json"
    if path.is_file():
        settings = _read(path)
    else:
        settings = {key: value for key, value in _read(folder / "config.json").items() if key.endswith("_token_id")}
    declared = settings.get("eos_token_id")
    declared = [declared] if isinstance(declared, int) else declared or []
    if missing := [token for token in spec.stop_ids if token not in declared]:
        _write(path, settings | {"eos_token_id": [*declared, *missing]})


def _copy_licence_of_card(source: Path, destination: Path) -> None:
    """Many models name their licence only in their card's metadata. The rest of the card describes another model."""
    try:
        metadata = metadata_load(source) if source.is_file() else None
    except (ValueError, yaml.YAMLError):
        log.warning(f"The metadata of {source} cannot be read, so any licence that it names is not copied.")
        return
    if licence := {key: value for key, value in (metadata or {}).items() if str(key).startswith("license")}:
        metadata_save(destination, licence)


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _write(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n")
