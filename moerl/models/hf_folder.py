"""Reading and writing a Hugging Face model folder, a tensor or a shard at a time.

An export takes over from its base model the config, the tokenizer, the licence, and the parts that are not trained.
Quantised tensors are dequantised as they are read, and nothing that is written is quantised.
"""

import hashlib
import json
import logging
import math
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
from moerl.models.carried import PREDICTION_KEYS
from moerl.models.families import deepseek_v3
from moerl.models.quantised import CONFIG_KEY, Dequantised, Header, declared_quantisation
from moerl.models.spec import ModelSpec
from moerl.models.tensor_layouts import Rows, Shape
from moerl.models.weight_map import Weight, in_chunks
from moerl.runs.files import read_json

log = logging.getLogger(__name__)

PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
"""The files that say how a multimodal wrapper's images and videos are prepared."""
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
    *PROCESSOR_FILES,
)
"""The files that a model needs beside its weights: its config, its tokenizer and any processors."""
LICENCE_FILES = tuple(
    re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)
    for pattern in ("*license*", "*licence*", "notice*", "copying*", "*use_policy*", "usage_policy*")
)
"""Patterns for licence files in any letter case, such as LICENSE-MODEL, MODEL_LICENSE.md and Notice.txt."""
MODEL_CARD = "README.md"
ADAPTER_STEM, ADAPTER_CONFIG = "adapter_model", "adapter_config.json"
"""What PEFT calls an adapter's safetensors file, and its config."""
_SHARD_BYTES = 2**29
_SINGLE, _INDEX = "{}.safetensors", "{}.safetensors.index.json"
_DIGEST_SAMPLES, _SAMPLE_BYTES = 1024, 4096
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_GENERATION_CONFIG = "generation_config.json"
_DTYPE_KEYS = ("torch_dtype", "dtype")


class TensorFiles:
    """A reader of a folder's safetensors files. Opening it reads only their headers.

    A quantised tensor appears as the plain one that it stands for, in `dtype`. By default that is the dtype of the
    largest plain tensor, which is the model's own.
    """

    def __init__(self, folder: Path, stem: str = "model", dtype: torch.dtype | None = None) -> None:
        self._stored, config = _read_headers(weight_files(folder, stem)), folder / "config.json"
        self._quantisation = declared_quantisation(read_json(config), folder) if config.is_file() else None
        self._parts = self._quantisation.parts(self._stored) if self._quantisation else {}
        """The names of each quantised tensor's codes and scales."""
        parts = set(chain(*self._parts.values()))
        plain = {name: header for name, header in self._stored.items() if name not in parts}
        quantised = {name: self._plain_shape(name) for name in self._parts}
        for name, header in plain.items():
            if header.dtype not in _DTYPES:
                raise InputError(
                    f"{header.path}: {name} is {header.dtype}; moerl reads {', '.join(_DTYPES)}, and the MXFP4 or "
                    f"block FP8 that a {CONFIG_KEY} in config.json declares."
                )
            if name in quantised:
                raise InputError(f"{folder} holds {name} both plain and quantised.")
        self.shapes: dict[str, Shape] = {name: header.shape for name, header in plain.items()} | quantised
        self.dtypes = {name: _DTYPES[header.dtype] for name, header in plain.items()}
        self.float32 = {name for name, dtype in self.dtypes.items() if dtype == torch.float32}
        """The names of the tensors that are stored in float32."""
        largest = max(plain, key=lambda name: math.prod(self.shapes[name]), default="")
        self.dtypes |= dict.fromkeys(quantised, dtype or self.dtypes.get(largest, torch.bfloat16))

    def read(self, entry: Weight, rows: slice) -> Tensor:
        """Read `rows` of a trainer weight. The files are mapped for this call only, so their pages do not pile up."""
        opened: dict[Path, Any] = {}
        return entry.stored.join(lambda name: self._mapped(name, opened), rows)

    def each(self, names: Iterable[str]) -> Iterator[dict[str, Tensor]]:
        """Yield the named tensors one at a time, each in its own dtype, in the form that `write_weights` takes."""
        for name in names:
            tensor = self._mapped(name, {})
            yield {name: tensor if isinstance(tensor, Tensor) else tensor[:]}

    def report_dequantisation(self) -> None:
        """Log that tensors are dequantised, if any are. A command calls this once, and its ranks do not."""
        if self._quantisation and self._parts:
            values = sum(math.prod(self.shapes[name]) for name in self._parts)
            log.info(
                f"The model's files hold {values:,} values in {self._quantisation.name}. They are dequantised on "
                "loading, and checkpoints and exports hold them unquantised."
            )

    def digest(self) -> str:
        """A hash of samples of each file: quick at any size, and enough to tell one run's weights from another's."""
        hashed = hashlib.sha256()
        for path in sorted({header.path for header in self._stored.values()}):
            size = path.stat().st_size
            with path.open("rb") as stream:
                for offset in range(0, size, max(size // _DIGEST_SAMPLES, _SAMPLE_BYTES)):
                    stream.seek(offset)
                    hashed.update(stream.read(_SAMPLE_BYTES))
        return hashed.hexdigest()

    def _plain_shape(self, name: str) -> Shape:
        assert self._quantisation
        codes, scales = self._parts[name]
        path, kind = self._stored[codes].path, self._quantisation.name
        if scales not in self._stored:
            raise InputError(f"{path}: {codes} is in {kind}, but its scales, {scales}, are missing.")
        if shape := self._quantisation.plain_shape(self._stored[codes], self._stored[scales]):
            return shape
        found = (f"{part} ({self._stored[part].dtype}, shape {self._stored[part].shape})" for part in (codes, scales))
        raise InputError(f"{path}: {' and '.join(found)} are not the {kind} that config.json declares.")

    def _mapped(self, name: str, opened: dict[Path, Any]) -> Rows:
        """A tensor that has not yet left the disk. `opened` gathers the files that have been opened."""
        tensors = []
        for part in self._parts.get(name, (name,)):
            if (path := self._stored[part].path) not in opened:
                opened[path] = safe_open(path, "pt")
            tensors.append(opened[path].get_tensor(part))
        if self._quantisation and name in self._parts:
            return Dequantised(self._quantisation, tensors[0], tensors[1], self.dtypes[name])
        return tensors[0]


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
    """Write a whole model folder. The carried tensors are copied from `base`, one at a time."""
    write_weights(folder, chain(trained, base.each(spec.carried.among(base.shapes)) if base else ()))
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
    declared = declared_stop_ids(folder)
    if missing := [token for token in spec.stop_ids if token not in declared]:
        _write_json(folder / _GENERATION_CONFIG, _generation_settings(folder) | {"eos_token_id": [*declared, *missing]})


def declared_stop_ids(folder: Path) -> list[int]:
    """The tokens at which transformers and vLLM stop a folder's model."""
    eos = _generation_settings(folder).get("eos_token_id")
    return [eos] if isinstance(eos, int) else list(eos or [])


def _generation_settings(folder: Path) -> dict[str, Any]:
    if (folder / _GENERATION_CONFIG).is_file():
        return _read_json(folder / _GENERATION_CONFIG)
    config, keys = _read_json(folder / "config.json"), ("bos_token_id", "eos_token_id", "pad_token_id")
    return {key: level[key] for level in _levels(config) for key in keys if level.get(key) is not None}


def copy_description(source: Path, destination: Path, dtype: torch.dtype | None = None) -> None:
    """Copy the config, tokenizer and licence files verbatim, but for the config's `dtype` and its quantisation."""
    for pattern in DESCRIPTION_FILES + LICENCE_FILES:
        for found in filter(Path.is_file, source.glob(pattern)):
            shutil.copyfile(found, destination / found.name)
    with _editing_config(destination) as config:
        for level in [config, *(inner for inner in config.values() if isinstance(inner, dict))]:
            level.pop(CONFIG_KEY, None)
        if dtype is not None:
            name = str(dtype).removeprefix("torch.")
            for level in _levels(config):
                level.update({key: name for key in _DTYPE_KEYS if key in level})
            if config.keys().isdisjoint(_DTYPE_KEYS):
                config["dtype"] = name


def correct_export_config(spec: ModelSpec, folder: Path) -> None:
    """Make an export's config claim only what the export holds, which may lack MTP layers or a vision tower."""
    names = TensorFiles(folder).shapes
    with _editing_config(folder) as config:
        # With `auto_map`, whoever sets trust_remote_code for the tokenizer would be sent to look for the model's code.
        config.pop("auto_map", None)
        if spec.config.model_type == "deepseek_v3":
            config |= deepseek_v3.ROUTING
        if (held := len(spec.carried.held_layers(names))) < len(spec.carried.claimed_layers):
            places = [(level, key) for level in _levels(config) for key in PREDICTION_KEYS if key in level]
            for level, key in places or [(config, PREDICTION_KEYS[0])]:  # without a key, transformers may assume one
                level[key] = held
            log.info(f"The export's config says {key}={held}, as its source has no tensors for more.")
        if "text_config" in config and not spec.carried.holds_vision(names):
            _unwrap(config, spec)
            for name in PROCESSOR_FILES:
                (folder / name).unlink(missing_ok=True)
            log.info(f"The export is a text model, {spec.config.model_type}, as its source has no vision tower.")


def _unwrap(config: dict[str, Any], spec: ModelSpec) -> None:
    """Turn a multimodal wrapper's config into its text model's, whose classes load the wrapper's tensor names too."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    kind, shared = spec.config.model_type, (*_DTYPE_KEYS, "tie_word_embeddings", "transformers_version")
    text = {key: config[key] for key in shared if key in config} | config["text_config"]
    config.clear()
    config.update(text, model_type=kind, architectures=[MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]])


def _levels(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The parts of a config that describe the text model: a wrapper's `text_config`, and the config itself."""
    return [level for level in (config.get("text_config"), config) if isinstance(level, dict)]


@contextmanager
def _editing_config(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield a folder's config.json to be changed in place. The file stays as it is if nothing changes."""
    path = folder / "config.json"
    yield (config := _read_json(path))
    if config != _read_json(path):
        _write_json(path, config)


def _read_headers(paths: list[Path]) -> dict[str, Header]:
    headers: dict[str, Header] = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (it is not a dict)
                    if name in headers:
                        raise InputError(f"{name} is in both {headers[name].path} and {path}.")
                    tensor = file.get_slice(name)
                    headers[name] = Header(tuple(tensor.get_shape()), tensor.get_dtype(), path)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} is missing or damaged ({error}). Download or copy it again.") from None
    return headers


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
