"""A teacher for distillation. vLLM loads it, so it may be of any family, but it must read text as the student does."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from moerl.data.rendering import load_tokenizer
from moerl.errors import InputError
from moerl.models.architecture import head_size
from moerl.models.spec import ModelSpec


@dataclass(frozen=True)
class TeacherSize:
    parameters: int
    cached_values: int
    """Keys and values for one token."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = _config(folder)
        with torch.device("meta"):
            parameters = AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters()
        kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        return cls(parameters, 2 * config.num_hidden_layers * kv_heads * head_size(config))


@dataclass(frozen=True)
class TeacherSpec:
    folder: Path
    size: TeacherSize

    @classmethod
    def read(cls, folder: Path, student: ModelSpec, top_k: int, max_length: int) -> Self:
        config = _config(folder)
        theirs, ours = (_conventions(load_tokenizer(own)) for own in (folder, student.folder))
        if differing := [name for name in ours if ours[name] != theirs[name]]:
            raise InputError(
                f"distill.teacher has another {' and '.join(differing)} than model.path, so the student's tokens "
                "would mean something else to it. Choose a teacher from the same series."
            )
        if config.vocab_size < student.arch.vocab:
            raise InputError(
                f"distill.teacher has {config.vocab_size} token ids, but the student can sample {student.arch.vocab}."
            )
        if top_k > student.arch.vocab:
            raise InputError(f"distill.top_k={top_k} is more than the {student.arch.vocab} tokens that there are.")
        if config.max_position_embeddings <= max_length:
            raise InputError(
                f"distill.teacher has {config.max_position_embeddings} positions, too few for sequences of "
                f"{max_length} tokens. Lower rollout.max_new_tokens."
            )
        return cls(folder, TeacherSize.read(folder))


def _config(folder: Path) -> Any:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    except (OSError, ValueError) as error:
        raise InputError(f"distill.teacher: {folder} has no config that transformers can read ({error}).") from None


def _conventions(tokenizer: Any) -> dict[str, Any]:
    stored = json.loads(tokenizer.backend_tokenizer.to_str())
    splitting = [stored["normalizer"], stored["pre_tokenizer"], stored["model"].get("merges")]
    return {
        "tokenizer": [tokenizer.get_vocab(), splitting, tokenizer.encode("a")],
        "chat template": tokenizer.chat_template,
    }
