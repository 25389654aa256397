"""Tokenization: the one place where text becomes token ids, for rollouts, evaluation and SFT alike."""

import itertools
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig

from moerl import batch
from moerl.config.task import DataConfig, EnvironmentConfig
from moerl.data import replies
from moerl.data.chat_template import ChatTemplate, Passage, any_of
from moerl.data.problem import Messages, Problem
from moerl.errors import InputError

_OUTPUT = "\ue000output\ue000"  # a placeholder, by which the template's text around an output is found
_SPELT_MARK = re.compile(f"<({'|'.join(re.escape(mark[1:]) for mark in replies.CHANNEL_MARKS)})")
_CUT_MARK = "\n[cut short]"
_NEEDS_TEMPLATE = "a list of messages needs a chat template; this tokenizer has none."
_CONTEXT_CHARACTERS = 64  # more than a token has


class NoTokenizerError(InputError):
    """The model has no tokenizer, or only one whose code is not trusted."""


class Renderer:
    """A model's tokenizer and chat template, which turn prompts, replies and tool output into token ids and back."""

    def __init__(
        self,
        model_folder: Path,
        data: DataConfig,
        today: datetime,
        instructions: str | None = None,
        trust_code: bool = False,
    ) -> None:
        """`today` is the date that templates print. A run fixes it, so that its prompts do not change overnight.

        `instructions` are the system prompt if the recipe has none.
        """
        self.tokenizer = tokenizer = load_tokenizer(model_folder, trust_code)
        self.stop_ids = _declared_stop_ids(model_folder, tokenizer)
        self.template: str | None = None
        self._chat: ChatTemplate | None = None
        added, marks = tokenizer.get_added_vocab(), replies.OPEN + replies.CLOSE
        if tokenizer.chat_template:
            eos = [text for token in self.stop_ids if (text := tokenizer.decode([token]))]
            self._chat = ChatTemplate(
                tokenizer, data.chat_template_kwargs, data.system_prompt or instructions, today, eos
            )
            self.template = self._chat.source
            self.stop_ids += tuple(added[text] for text in self._chat.stops if text not in eos)
        self.has_channels = bool(self._chat and self._chat.has_channels)
        self._channel_ids = {added[mark] for mark in replies.CHANNEL_MARKS if self.has_channels and mark in added}
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        special |= set(tokenizer.all_special_tokens)
        self._hidden_ids = {tokenizer.convert_tokens_to_ids(text) for text in special if text not in marks}
        self._hidden_ids -= self._channel_ids
        self._special = any_of(special)
        # DeepSeek's role markers are single tokens without being special. Tags like <tool_response> open no turn.
        in_template = (text for text in added.keys() - special if text in (self.template or ""))
        self._markers = any_of(text for text in in_template if not re.fullmatch(r"\s+|</?\w+>", text))
        if data.system_prompt and self.template is None:
            raise InputError("data.system_prompt needs a chat template, and this tokenizer has none. Remove the key.")
        for name in data.chat_template_kwargs:
            if not re.search(rf"\b{re.escape(name)}\b", self.template or ""):
                raise InputError(f"data.chat_template_kwargs: no chat template of this model reads '{name}'.")

    def encode_prompt(self, problem: Problem) -> list[int]:
        return self.encode_prompts([problem])[0]

    def encode_prompts(self, problems: Sequence[Problem]) -> list[list[int]]:
        texts = [self._prompt_text(problem) for problem in problems]
        adds_bos = self.template is None  # a template places its own
        try:
            return self.tokenizer(
                texts, add_special_tokens=adds_bos, return_attention_mask=False, verbose=False
            ).input_ids
        except TypeError:
            for problem, text in zip(problems, texts, strict=True):
                _require_text(problem, text)
            raise

    def opening(self, problem: Problem, turns: Messages | None = None) -> str:
        """The text that has already opened the reasoning of the reply after `turns`. Empty if there is none."""
        if self._chat is not None:
            return self._chat.opening(problem, turns[-1]["role"] if turns else None)
        return replies.opening_without_template(problem.messages[-1]["content"], turns or [])

    def encode_response(self, text: str) -> list[int]:
        """The ids of the text as it stands, without the template, and an EOS. For a reward that counts tokens."""
        ids = self._encode(text)
        return ids if ids and ids[-1] in self.stop_ids else [*ids, self.stop_ids[0]]

    def encode_answer(self, problem: Problem) -> list[int]:
        """The ids of the problem's gold response, as the model would write it."""
        return self.encode_conversation(problem, problem.gold_response)[0].response_ids

    def encode_conversation(self, problem: Problem, response: str | Messages) -> list[batch.TokenSequence]:
        """Sequences that score each reply once, after the context that a server would show. Most need only one."""
        if self._chat is not None:
            messages = [{"role": "assistant", "content": response}] if isinstance(response, str) else response
            return [self._encode_passage(problem, passage) for passage in self._chat.passages(problem, messages)]
        if not isinstance(response, str):
            raise InputError(f"{problem.id}: {_NEEDS_TEMPLATE}")
        response = replies.finished(self.opening(problem), response)
        return [batch.TokenSequence(self.encode_prompt(problem), self.encode_response(response))]

    def encode_output(self, problem: Problem, output: str, config: EnvironmentConfig) -> list[int]:
        """The ids of an environment's output between two replies. With a template, they begin by ending the first."""
        output = output.encode(errors="replace").decode()
        if len(ids := self._encode_as_text(output)) > config.max_output_tokens:
            output = self.tokenizer.decode(ids[: config.max_output_tokens]) + _CUT_MARK
            ids = self._encode_as_text(output)
        if self._chat is None:
            return ids
        before, found, after = self._chat.after_reply(problem, config.role, _OUTPUT).partition(_OUTPUT)
        if not found:
            raise InputError(f"environment.role: the chat template does not show the role '{config.role}'.")
        if self._special.search(output) or self._markers.search(output):  # it must not end a turn or open another
            return self._encode(before) + ids + self._encode(after)
        return self._encode(self._chat.after_reply(problem, config.role, output))

    def decode_prompt(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def decode_response(self, ids: list[int], keep_special: bool = False) -> str:
        """A reply's text, without its stop token. Without `keep_special`, reasoning is always marked by tags."""
        ids = ids[:-1] if ids[-1] in self.stop_ids else ids
        if keep_special:
            return self.tokenizer.decode(ids)
        ids = [token for token in ids if token not in self._hidden_ids]
        if not self.has_channels:
            return self.tokenizer.decode(ids)
        # A mark that is spelt out in ordinary tokens changes no channel, so it is broken up.
        text = ""
        for is_mark, run in itertools.groupby(ids, self._channel_ids.__contains__):
            piece = self.tokenizer.decode(list(run))
            text += piece if is_mark else _SPELT_MARK.sub(r"< \1", piece)
        return replies.channels_as_tags(text)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _encode_as_text(self, text: str) -> list[int]:
        """Encode with special tokens and the template's markers spelt out as ordinary text."""
        cuts = [0, *(marker.start() + 1 for marker in self._markers.finditer(text)), len(text)]
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return [token for a, b in itertools.pairwise(cuts) for token in self.tokenizer.encode(text[a:b], **options)]

    def _encode_after(self, context: str, text: str) -> list[int]:
        """Encode `text` as it follows `context`. SentencePiece would put a space before a text that stood alone."""
        context = context[-_CONTEXT_CHARACTERS:]
        before, both = self._encode(context), self._encode(context + text)
        return both[len(before) :] if both[: len(before)] == before else self._encode(text)

    def _encode_passage(self, problem: Problem, passage: Passage) -> batch.TokenSequence:
        _require_text(problem, "".join(passage))
        ids, is_reply = [], []
        for index in range(1, len(passage)):
            piece = self._encode_after(passage[index - 1], passage[index])
            ids += piece
            is_reply += [index % 2 == 1] * len(piece)
        return batch.TokenSequence(
            self._encode(passage[0]), ids, response_mask=None if all(is_reply) else np.array(is_reply)
        )

    def _prompt_text(self, problem: Problem) -> str:
        if self._chat is not None:
            return self._chat.prompt(problem)
        if not isinstance(problem.prompt, str):
            raise InputError(f"{problem.id}: {_NEEDS_TEMPLATE}")
        return problem.prompt


def load_tokenizer(folder: Path, trust_code: bool = False) -> Any:
    """The tokenizer in a model's folder. One that is a program is run only with `trust_code`."""
    # Given only a config, transformers builds a tokenizer with an empty vocabulary and no error.
    is_standard = any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
    code = next(folder.glob("tokenization_*.py"), None)
    if not (is_standard or code):
        raise NoTokenizerError(f"{folder} has no tokenizer. Save one there with tokenizer.save_pretrained().")
    if not (is_standard or trust_code):
        raise NoTokenizerError(
            f"This tokenizer is a program, {code}. Read it, and set model.trust_tokenizer_code=true."
        )
    try:
        # With a config of its own, or it would run the model's config code too.
        options = {"trust_remote_code": True, "config": PreTrainedConfig()} if trust_code else {}
        return AutoTokenizer.from_pretrained(
            folder, **{"trust_remote_code": False, "clean_up_tokenization_spaces": False} | options
        )
    except Exception as error:
        raise InputError(f"{folder}: the tokenizer cannot be loaded: {error}") from None


def _require_text(problem: Problem, text: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{problem.id}: the prompt or a reply holds half of a surrogate pair, which is not text.")


def _declared_stop_ids(folder: Path, tokenizer: Any) -> tuple[int, ...]:
    """Every EOS id that the model declares, the tokenizer's first."""
    has_generation_config = (folder / "generation_config.json").is_file()
    settings = GenerationConfig.from_pretrained(
        folder, config_file_name="generation_config.json" if has_generation_config else "config.json"
    )
    # A multimodal wrapper's config.json declares them for its text model.
    declared = getattr(settings, "text_config", {}).get("eos_token_id", settings.eos_token_id)
    candidates = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    ids = tuple(dict.fromkeys(token for token in candidates if token is not None))
    if not ids:
        raise InputError(f"{folder} declares no EOS token, so no response could end. Set eos_token_id in its config.")
    return ids
