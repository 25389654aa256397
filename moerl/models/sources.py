"""Where a model and its first weights come from: the hub, a folder, or a seed."""

import difflib
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig

from moerl.config.schema import Recipe
from moerl.config.section import BUILTIN
from moerl.errors import InputError
from moerl.models.hf_folder import DESCRIPTION_FILES, LICENCE_FILES, MODEL_CARD, TensorFiles, has_weights, weight_files
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight
from moerl.runs.directory import RunDirectory
from moerl.runtime.seeds import derive_seed

log = logging.getLogger(__name__)

WeightSource = Callable[[Weight, slice], Tensor]
"""Given a weight and rows of its first axis, their values."""


@dataclass(frozen=True)
class Located:
    folder: Path
    revision: str | None = None
    """The hub commit, if the model came from there."""


def locate(path: str, with_weights: bool, revision: str | None = None) -> Located:
    """A local folder with the model's config and tokenizer, downloading what is asked for."""
    if (folder := Path(path).expanduser()).is_dir():
        if (run := RunDirectory(folder)).config.is_file() and run.manifest.is_file():
            raise InputError(f"{path} is a run directory. Name {run.model}, or one of its checkpoints to convert.")
        return Located(folder.resolve())
    if folder.is_file():
        raise InputError(f"The model '{path}' is a file. Name the model's folder, such as {folder.parent}.")
    beside = [str(other) for other in folder.parent.glob("*") if other.is_dir()]
    hint = "".join(f" Did you mean the folder {match}?" for match in difflib.get_close_matches(path, beside, 1, 0.8))
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", path):
        raise InputError(f"The model '{path}' is neither a folder nor a hub name such as owner/model.{hint}")
    patterns = [*DESCRIPTION_FILES, *(["model*.safetensors", "model.safetensors.index.json"] if with_weights else [])]
    try:
        folder = Path(snapshot_download(path, revision=revision, allow_patterns=patterns))
        named = weight_files(folder) if with_weights and has_weights(folder) else []
        if absent := [file.name for file in named if not file.exists()]:  # such as GLM's mtp.safetensors
            snapshot_download(path, revision=folder.name, allow_patterns=absent)
    except Exception as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"The model '{path}' is not a folder, and the hub did not supply it ({reason}).{hint} "
            "Without the hub, give a local copy's folder; `moerl plan` needs only its config.json."
        ) from None
    if with_weights:
        _download_licence(path, folder.name)
    return Located(folder, revision=folder.name)


def _download_licence(name: str, revision: str) -> None:
    """Apart from the rest, so that a machine without the hub can still use a cache that lacks it."""
    try:
        snapshot_download(name, revision=revision, allow_patterns=[*LICENCE_FILES, MODEL_CARD])
    except OSError:
        log.warning(f"The hub did not supply the licence of {name}. Copy it into any export that you pass on.")


def locate_description(path: str, scratch: Path, revision: str | None = None) -> Located:
    """The config and the tokenizer, without the weights."""
    if path.startswith(BUILTIN):
        return create_builtin(path, scratch / "model")
    return locate(path, with_weights=False, revision=revision)


def create_builtin(name: str, folder: Path) -> Located:
    if name != f"{BUILTIN}tiny-moe":
        raise InputError(f"There is no model '{name}'. The built-in model is {BUILTIN}tiny-moe.")
    describe_tiny_moe(folder)
    return Located(folder)


def open_model(folder: Path, recipe: Recipe) -> tuple[ModelSpec, WeightSource]:
    spec = ModelSpec.read(folder)
    if recipe.model.starts_random:
        return spec, partial(_draw, seed=recipe.seed, std=spec.config.initializer_range)
    files = TensorFiles(folder)
    return spec.stored_as(files.shapes), files.read


def require_finite(entry: Weight, values: Tensor) -> None:
    if not torch.stack(values.aminmax()).isfinite().all():
        raise InputError(f"model.path: {' or '.join(entry.in_memory.shapes)} holds NaN or infinite values.")


def _draw(entry: Weight, rows: slice, seed: int, std: float) -> Tensor:
    """Each tensor and expert has its own seed, so every layout starts from the same model."""

    def normal(shape: tuple[int, ...], *key: str | int) -> Tensor:
        return torch.empty(shape).normal_(0, std, generator=torch.Generator().manual_seed(derive_seed(seed, *key)))

    if len(entry.shape) == 1:
        return torch.full(entry.shape, 0.0 if entry.name.endswith("bias") else 1.0)[rows]
    if entry.by_expert:
        return torch.stack([normal(entry.shape[1:], entry.name, expert) for expert in range(entry.shape[0])[rows]])
    return entry.in_memory.join(lambda name: normal(entry.in_memory.shapes[name], name), rows)


# FOLD: The quickstart's model: a 0.5M-parameter Qwen3-MoE that reads bytes.
def byte_tokenizer() -> PreTrainedTokenizerFast:
    symbols = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", pad_token="<eos>")


def describe_tiny_moe(folder: Path) -> None:
    """Write its config and tokenizer. It has no stored weights."""
    byte_tokenizer().save_pretrained(folder)
    tiny_moe_config().save_pretrained(folder)


def tiny_moe_config() -> Qwen3MoeConfig:
    tokenizer = byte_tokenizer()
    return Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        vocab_size=len(tokenizer),
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        norm_topk_prob=True,
        max_position_embeddings=2048,
        eos_token_id=tokenizer.eos_token_id,
    )
