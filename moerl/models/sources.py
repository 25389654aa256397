"""Where a model and its initial weights come from: the hub, a folder, or a seed.

The built-in models, tiny-moe and tiny-moe-chat, are defined here too.
"""

import difflib
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig

from moerl.config.schema import Recipe
from moerl.config.section import BUILTIN
from moerl.errors import InputError
from moerl.models.hf_folder import (
    ADAPTER_CONFIG,
    DESCRIPTION_FILES,
    LICENCE_FILES,
    MODEL_CARD,
    TensorFiles,
    has_weights,
    weight_files,
)
from moerl.models.quantised import MODELOPT_FILE
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Role, Weight
from moerl.runs.directory import RunDirectory
from moerl.runtime.seeds import derive_seed

log = logging.getLogger(__name__)

WeightSource = Callable[[Weight, slice], Tensor]
"""A function that returns the initial values of a weight, for the given rows of its first axis."""
_QUIET_SECONDS = 2.0
# Calls are in GLM's format, whose tags take the fewest tokens.
_CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}<|tools|>{{ tool.function.name }}"
    "({{ (tool.function.parameters or {}).get('properties', {}) | join(', ') }}) {{ tool.function.description }}<eos>"
    "{% endfor %}{% for message in messages if message.role in ('system', 'user', 'assistant', 'tool') %}"
    "<|{{ message.role }}|>{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %}"
    "<arg_key>{{ key }}</arg_key><arg_value>{{ value if value is string else value | tojson }}</arg_value>"
    "{% endfor %}</tool_call>{% endfor %}<eos>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@dataclass(frozen=True)
class ModelLocation:
    """The local folder that holds a model's files."""

    folder: Path
    revision: str | None = None
    """The hub commit, if the model came from there."""


def locate(path: str, with_weights: bool, revision: str | None = None) -> ModelLocation:
    """Find the model that `path` names: a folder, or a hub repository, which is then downloaded."""
    if (folder := Path(path).expanduser()).is_dir():
        if (run := RunDirectory(folder)).config.is_file() and run.manifest.is_file():
            model = "" if run.exports() == [run.adapter] else f"{run.model}, or "
            raise InputError(f"{path} is a run directory. Name {model}one of its checkpoints to evaluate or convert.")
        if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
            raise InputError(
                f"{path} is an adapter, not a whole model. `moerl eval` takes its run's last checkpoint, and "
                "`moerl convert` makes a whole model of that."
            )
        return ModelLocation(folder.resolve())
    if folder.is_file():
        raise InputError(f"The model '{path}' is a file. Name the model's folder, such as {folder.parent}.")
    siblings = [str(other) for other in folder.parent.glob("*") if other.is_dir()]
    similar = difflib.get_close_matches(path, siblings, n=1, cutoff=0.8)
    hint = f" Did you mean the folder {similar[0]}?" if similar else ""
    if (run := RunDirectory(folder.parent)).model == folder and run.adapter.is_dir():
        raise InputError(
            f"{run.path} has no merged weights. `moerl eval` takes its last checkpoint, and `moerl convert` makes a "
            "whole model of that."
        )
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", path):
        raise InputError(f"The model '{path}' is neither a folder nor a hub name such as owner/model.{hint}")
    patterns = [*DESCRIPTION_FILES, MODELOPT_FILE]
    if with_weights:  # these match no other copy in a subfolder, such as gpt-oss's original/
        patterns += ["model*.safetensors", "model.safetensors.index.json"]
    try:
        folder = _download(path, revision, patterns)
        listed = weight_files(folder) if with_weights and has_weights(folder) else []
        if absent := [file.name for file in listed if not file.exists()]:  # such as GLM's mtp.safetensors
            _download(path, folder.name, absent)
    except Exception as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"The model '{path}' is not a folder, and the hub did not supply it ({reason}).{hint} "
            "Without the hub, give a local copy's folder; `moerl plan` needs only its config.json."
        ) from None
    if with_weights:
        _download_licence(path, folder.name)
    return ModelLocation(folder, revision=folder.name)


def locate_description(path: str, scratch: Path, revision: str | None = None) -> ModelLocation:
    """Find a model's config and tokenizer, without its weights. A built-in model's are written to `scratch`."""
    if not path.startswith(BUILTIN):
        return locate(path, with_weights=False, revision=revision)
    if path not in (names := (f"{BUILTIN}tiny-moe", f"{BUILTIN}tiny-moe-chat")):
        raise InputError(f"There is no model '{path}'. The built-in models are {' and '.join(names)}.")
    write_tiny_moe(scratch / "model", is_chat=path.endswith("-chat"))
    return ModelLocation(scratch / "model")


def open_model(folder: Path, recipe: Recipe, dtype: torch.dtype = torch.float32) -> tuple[ModelSpec, WeightSource]:
    """Return a model's spec and the source of its initial weights: its files, or the recipe's seed.

    Quantised weights come in `dtype`, which saves memory and gives what rounding float32 would. Others come as stored.
    """
    spec = ModelSpec.read(folder)
    if recipe.model.starts_random:
        return spec, partial(_random_values, seed=recipe.seed, std=spec.config.initializer_range)
    files = TensorFiles(folder, dtype=dtype)
    return spec.stored_as(files.shapes, files.float32), files.read


def require_finite(entry: Weight, values: Tensor) -> None:
    if not torch.stack(values.aminmax()).isfinite().all():
        raise InputError(f"model.path: {' or '.join(entry.in_memory.shapes)} holds NaN or infinite values.")


def write_tiny_moe(folder: Path, is_chat: bool = False) -> None:
    """Write a built-in model's config and tokenizer. It has no stored weights."""
    tokenizer = _chat_tokenizer() if is_chat else byte_tokenizer()
    tokenizer.save_pretrained(folder)
    config = tiny_moe_config()
    config.vocab_size = len(tokenizer)
    config.save_pretrained(folder)


def tiny_moe_config() -> Qwen3MoeConfig:
    """The built-in model's config: a 0.5M-parameter Qwen3-MoE that reads bytes."""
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


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """The built-in model's tokenizer, which has a token for each byte and `<eos>`."""
    symbols = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", pad_token="<eos>")


def _chat_tokenizer() -> PreTrainedTokenizerFast:
    """The byte tokenizer with a chat template that has tools, and a token for each of its roles and tags."""
    tokenizer = byte_tokenizer()
    roles = [f"<|{role}|>" for role in ("tools", "system", "user", "assistant", "tool")]
    tags = [f"<{slash}{tag}>" for tag in ("tool_call", "arg_key", "arg_value") for slash in ("", "/")]
    tokenizer.add_tokens([AddedToken(text, special=text in roles, normalized=False) for text in roles + tags])
    tokenizer.chat_template = _CHAT_TEMPLATE
    return tokenizer


class _PatientBar(tqdm):
    """A progress bar that shows only once a download has taken a while, and so not when everything is cached."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._shown_from = monotonic() + _QUIET_SECONDS
        super().__init__(*arguments, **options | {"delay": _QUIET_SECONDS})

    def display(self, *arguments: Any, **options: Any) -> Any:  # the hub redraws its bars whatever their `delay` is
        return monotonic() >= self._shown_from and super().display(*arguments, **options)


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=_PatientBar))


def _download_licence(name: str, revision: str) -> None:
    """Download the licence and model card in a call of their own, so that a cache that lacks them works offline."""
    try:
        _download(name, revision, [*LICENCE_FILES, MODEL_CARD])
    except OSError:
        log.warning(f"The hub did not supply the licence of {name}. Copy it into any export that you pass on.")


def _random_values(entry: Weight, rows: slice, seed: int, std: float) -> Tensor:
    """Random initial `rows` of a weight. Each tensor and expert has its own seed, so every layout starts alike."""

    def normal(shape: tuple[int, ...], *key: str | int) -> Tensor:
        return torch.empty(shape).normal_(0, std, generator=torch.Generator().manual_seed(derive_seed(seed, *key)))

    if not entry.is_matrix:
        return torch.full(entry.shape, 1.0 if entry.role is Role.SCALE else 0.0)[rows]
    if entry.by_expert:
        return torch.stack([normal(entry.shape[1:], entry.name, expert) for expert in range(entry.shape[0])[rows]])
    return entry.in_memory.join(lambda name: normal(entry.in_memory.shapes[name], name), rows)
