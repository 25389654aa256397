"""Reading and writing a Hugging Face model folder, a tensor or a shard at a time.

An export takes over from its base model the config, the tokenizer, the licence, and any layers that are not trained.
"""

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
from moerl.models.tensor_layouts import Shape
from moerl.models.weight_map import Weight, in_chunks

log = logging.getLogger(__name__)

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
"""The files that a model needs beside its weights: its config and its tokenizer."""
LICENCE_FILES = tuple(
    re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)
    for pattern in ("*license*", "*licence*", "notice*", "copying*", "*use_policy*")
)
"""Patterns for licence files in any letter case, such as LICENSE-MODEL, MODEL_LICENSE.md and Notice.txt."""
MODEL_CARD = "README.md"
_SHARD_BYTES = 2**29
_SINGLE, _INDEX = "{}.safetensors", "{}.safetensors.index.json"
_DIGEST_SAMPLES, _SAMPLE_BYTES = 1024, 4096
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class TensorFiles:
    """A reader of a folder's safetensors files. Opening it reads only their headers."""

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
        """Read `rows` of a trainer weight. The files are mapped for this call only, so their pages do not pile up."""
        opened = {path: safe_open(path, "pt") for path in {self._paths[name] for name in entry.stored.shapes}}
        return entry.stored.join(lambda name: opened[self._paths[name]].get_tensor(name), rows)

    def each(self, names: Iterable[str]) -> Iterator[dict[str, Tensor]]:
        """Yield the named tensors one at a time, as they are stored, in the form that `write_weights` takes."""
        for name in names:
            yield {name: safe_open(self._paths[name], "pt").get_tensor(name)}

    def digest(self) -> str:
        """A hash of samples of each file: quick at any size, and enough to tell one run's weights from another's."""
        hashed = hashlib.sha256()
        for path in sorted(set(self._paths.values())):
            size = path.stat().st_size
            with path.open("rb") as stream:
                for offset in range(0, size, max(size // _DIGEST_SAMPLES, _SAMPLE_BYTES)):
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
    """The paths of a folder's safetensors files: the single one, or those that its index lists."""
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


def write_export(
    folder: Path, spec: ModelSpec, trained: Iterable[dict[str, Tensor]], dtype: torch.dtype, base: TensorFiles | None
) -> None:
    """Write a whole model folder. Multi-token-prediction (MTP) layers are copied from `base`, a tensor at a time."""
    untrained = base.each(chain(*spec.prediction_layers(base.shapes))) if base else ()
    write_weights(folder, chain(trained, untrained))
    copy_base_description(spec, folder, dtype)


def write_weights(
    folder: Path, groups: Iterable[dict[str, Tensor]], shard_bytes: float = _SHARD_BYTES, stem: str = "model"
) -> None:
    """Write tensors as safetensors shards of about `shard_bytes`, with an index if there are several."""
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
        _write_json(folder / _INDEX.format(stem), index)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata={"format": "pt"})


def copy_base_description(spec: ModelSpec, folder: Path, dtype: torch.dtype | None = None) -> None:
    """Copy the base model's config, tokenizer and licence, and declare every stop token that was used in training."""
    copy_description(spec.folder, folder, dtype)
    _copy_licence_of_card(spec.folder / MODEL_CARD, folder / MODEL_CARD)
    path = folder / "generation_config.json"
    if path.is_file():
        settings = _read_json(path)
    else:
        settings = {
            key: value for key, value in _read_json(folder / "config.json").items() if key.endswith("_token_id")
        }
    eos = settings.get("eos_token_id")
    declared = [eos] if isinstance(eos, int) else list(eos or [])
    if missing := [token for token in spec.stop_ids if token not in declared]:
        _write_json(path, settings | {"eos_token_id": [*declared, *missing]})


def copy_description(source: Path, destination: Path, dtype: torch.dtype | None = None) -> None:
    """Copy the config, tokenizer and licence files verbatim, changing only the recorded `dtype`."""
    for pattern in DESCRIPTION_FILES + LICENCE_FILES:
        for found in filter(Path.is_file, source.glob(pattern)):
            shutil.copyfile(found, destination / found.name)
    if dtype is not None:
        path = destination / "config.json"
        config = _read_json(path)
        keys = [key for key in ("torch_dtype", "dtype") if key in config] or ["dtype"]
        _write_json(path, config | dict.fromkeys(keys, str(dtype).removeprefix("torch.")))


def correct_export_config(spec: ModelSpec, folder: Path) -> None:
    """Remove from an export's config any MTP layers that its source lacked, and model code, which is never copied."""
    claimed = _read_json(folder / "config.json")
    # With `auto_map`, whoever sets trust_remote_code for the tokenizer would be sent to look for the model's code.
    config = {key: value for key, value in claimed.items() if key != "auto_map"}
    layers = spec.prediction_layers(TensorFiles(folder).shapes) if spec.claimed_prediction_layers else []
    if len(layers) < spec.claimed_prediction_layers:
        keys = [key for key in PREDICTION_KEYS if key in config] or PREDICTION_KEYS[:1]
        config |= dict.fromkeys(keys, len(layers))
        log.info(f"The export's config says {keys[0]}={len(layers)}, as its source has no tensors for more.")
    if config != claimed:
        _write_json(folder / "config.json", config)


def _copy_licence_of_card(source: Path, destination: Path) -> None:
    """Copy the licence from a model card's metadata, which is the only place where many models name it.

    The rest of the card is left out, because it describes the base model.
    """
    try:
        metadata = metadata_load(source) if source.is_file() else None
    except (ValueError, yaml.YAMLError):
        log.warning(f"The metadata of {source} cannot be read, so any licence that it names is not copied.")
        return
    if licence := {key: value for key, value in (metadata or {}).items() if str(key).startswith("license")}:
        metadata_save(destination, licence)


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _write_json(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n")
