"""The one place where text becomes token ids. Rollouts, evaluation and the warm start all use it."""

import re
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer, GenerationConfig

from moerl.config.schema import DataConfig
from moerl.data.problem import Problem
from moerl.errors import InputError


class Renderer:
    def __init__(self, model_folder: Path, data: DataConfig, today: datetime) -> None:
        """`today` is the date that templates print. A run fixes it, so that its prompts do not change overnight."""
        self.tokenizer = _load_tokenizer(model_folder)
        self.stop_ids = _stop_ids(model_folder, self.tokenizer)
        self.template: str | None = self.tokenizer.get_chat_template() if self.tokenizer.chat_template else None
        self._system_prompt = data.system_prompt
        self._variables = data.chat_template_kwargs | {"chat_template": _with_date(self.template or "", today)}
        if data.system_prompt and self.template is None:
            raise InputError("data.system_prompt needs a chat template, and this tokenizer has none. Remove the key.")
        for name in data.chat_template_kwargs:
            if not re.search(rf"\b{re.escape(name)}\b", self.template or ""):
                raise InputError(f"data.chat_template_kwargs: no chat template of this model reads '{name}'.")

    def encode_prompt(self, problem: Problem) -> list[int]:
        prompt = problem.prompt
        if self.template is None:
            if not isinstance(prompt, str):
                raise InputError(f"{problem.id}: a list of messages needs a chat template; this tokenizer has none.")
            return self.tokenizer.encode(prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        try:
            text = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, **self._variables
            )
        except jinja2.TemplateError as error:
            raise InputError(f"{problem.id}: the chat template refuses this prompt: {error}") from None
        return self.tokenizer.encode(text, add_special_tokens=False)  # the template has placed any BOS

    def encode_answer(self, problem: Problem) -> list[int]:
        """The gold answer as a whole response."""
        return [*self.tokenizer.encode(problem.answer, add_special_tokens=False), self.stop_ids[0]]

    def decode_prompt(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def decode_response(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids[:-1] if ids[-1] in self.stop_ids else ids, skip_special_tokens=True)


def _with_date(template: str, today: datetime) -> str:
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: repr(today.strftime(call[2])), template)


def _load_tokenizer(folder: Path) -> Any:
    # Given only a config, transformers builds a tokenizer with an empty vocabulary and no error.
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise InputError(f"{folder} has no tokenizer. Save one there with tokenizer.save_pretrained().")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"{folder}: the tokenizer cannot be loaded: {error}") from None


def _stop_ids(folder: Path, tokenizer: Any) -> tuple[int, ...]:
    """Every EOS id that the model declares, the tokenizer's first."""
    has_own = (folder / "generation_config.json").is_file()
    declared = GenerationConfig.from_pretrained(
        folder, config_file_name="generation_config.json" if has_own else "config.json"
    ).eos_token_id
    candidates = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    ids = tuple(dict.fromkeys(token for token in candidates if token is not None))
    if not ids:
        raise InputError(f"{folder} declares no EOS token, so no response could end. Set eos_token_id in its config.")
    return ids
