"""What an exported model takes over from its base: the description, the licence, and layers that were not trained."""

import json
import logging
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import yaml
from huggingface_hub import metadata_load, metadata_save
from torch import Tensor

from moerl.models import hf_folder
from moerl.models.hf_folder import MODEL_CARD, TensorFiles
from moerl.models.spec import PREDICTION_KEYS, ModelSpec

log = logging.getLogger(__name__)


def write_export(
    folder: Path, spec: ModelSpec, trained: Iterable[dict[str, Tensor]], dtype: torch.dtype, base: TensorFiles | None
) -> None:
    """A whole Hugging Face folder. Multi-token-prediction layers come unchanged from `base`, a tensor at a time."""
    layers = spec.prediction_layers(base.shapes) if base else []
    hf_folder.write_weights(folder, chain(trained, base.each(chain(*layers)) if base else ()))
    copy_description(spec, folder, dtype)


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


def copy_description(spec: ModelSpec, folder: Path, dtype: torch.dtype | None = None) -> None:
    """The base's config, tokenizer and licence, declaring every token that the model has been trained to stop at."""
    hf_folder.copy_description(spec.folder, folder, dtype)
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
