"""A teacher for distillation. vLLM loads it, so it may be of any family, but it must read text as the student does."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from transformers import AutoConfig

from moerl.data.rendering import load_tokenizer
from moerl.errors import InputError
from moerl.models.spec import ModelSpec


@dataclass(frozen=True)
class TeacherSpec:
    folder: Path
    cached_values: int
    """Keys and values for one token."""

    @classmethod
    def read(cls, folder: Path, student: ModelSpec, top_k: int, max_length: int) -> Self:
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
        except (OSError, ValueError) as error:
            raise InputError(f"distill.teacher: {folder} has no config that transformers can read ({error}).") from None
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
        heads = config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return cls(folder, 2 * config.num_hidden_layers * getattr(config, "num_key_value_heads", heads) * head_size)


def _conventions(tokenizer: Any) -> dict[str, Any]:
    stored = json.loads(tokenizer.backend_tokenizer.to_str())
    splitting = [stored["normalizer"], stored["pre_tokenizer"], stored["model"].get("merges")]
    return {
        "tokenizer": [tokenizer.get_vocab(), splitting, tokenizer.encode("a")],
        "chat template": tokenizer.chat_template,
    }
