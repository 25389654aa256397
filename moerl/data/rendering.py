"""Tokenization: the one place where text becomes token ids, for rollouts, evaluation and SFT alike."""

import itertools
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig

from moerl import batch
from moerl.config.task import DataConfig
from moerl.data import replies
from moerl.data.chat.template import PLACEHOLDERS, ChatTemplate, Message, Passage, any_of, tools_of
from moerl.data.chat.tool_calls import Reply
from moerl.data.decoding import decoder_of
from moerl.data.problem import Messages, Problem
from moerl.errors import InputError

_BREAK = "\ue001break\ue001"  # the text on its two sides is encoded apart, so no token spans it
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
        instructions: Mapping[str, str] | None = None,
        trust_code: bool = False,
    ) -> None:
        """`today` is the date that templates print. A run fixes it, so that its prompts do not change overnight.

        `instructions` hold a system prompt for each `environment.name`, for a recipe that has none.
        """
        self.tokenizer = tokenizer = load_tokenizer(model_folder, trust_code)
        self.stop_ids = _declared_stop_ids(model_folder, tokenizer)
        self._text_of = decoder_of(tokenizer)
        self.template: str | None = None
        self._chat: ChatTemplate | None = None
        added, marks = tokenizer.get_added_vocab(), replies.OPEN + replies.CLOSE
        if tokenizer.chat_template:
            eos = [text for token in self.stop_ids if (text := tokenizer.decode([token]))]
            self._chat = ChatTemplate(
                tokenizer, data.chat_template_kwargs, data.system_prompt, instructions or {}, today, eos
            )
            self.template = self._chat.source
            self.stop_ids += tuple(added[text] for text in self._chat.stops if text not in eos)
        self.has_channels = bool(self._chat and self._chat.has_channels)
        self._channel_ids = {added[mark] for mark in replies.CHANNEL_MARKS if self.has_channels and mark in added}
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        special |= set(tokenizer.all_special_tokens)
        self._hidden_ids = {tokenizer.convert_tokens_to_ids(text) for text in special if text not in marks}
        self._hidden_ids -= self._channel_ids
        # DeepSeek's role markers are single tokens without being special. Tags like <tool_response> open no turn.
        in_template = (text for text in added.keys() - special if text in (self.template or ""))
        markers = {text for text in in_template if not re.fullmatch(r"\s+|</?\w+>", text)}
        self._control = re.compile(f"(?={any_of({*special, *markers, *PLACEHOLDERS}).pattern}).", re.DOTALL)
        if data.system_prompt and self.template is None:
            raise InputError("data.system_prompt needs a chat template, and this tokenizer has none. Remove the key.")
        for name in data.chat_template_kwargs:
            if not re.search(rf"\b{re.escape(name)}\b", self.template or ""):
                raise InputError(
                    f"data.chat_template_kwargs: no chat template of this model reads '{name}'. Remove it."
                )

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

    def encode_messages(self, problem: Problem) -> list[int]:
        """As `encode_prompt`, but special tokens and role markers that the messages spell out stay text."""
        if self._chat is not None:
            return self._encode_broken(self._chat.prompt(problem, self._guarded))
        first, *later = problem.messages
        # Not with `split_special_tokens`, which would change the tokenizer for other threads too.
        start, has_break, rest = self._guarded(first["content"]).partition(_BREAK)
        ids = self.tokenizer.encode(start, verbose=False) + self._encode_broken(has_break + rest)
        for message in later:
            ids += self._encode_as_text(message["content"]) + [self.stop_ids[0]] * (message["role"] == "assistant")
        return ids

    def encode_following(self, problem: Problem, reply: Message, following: Messages) -> list[int]:
        """The ids between a reply to the problem's prompt and the next one. The text of `following` stays text.

        With a template, they begin with the token by which it ends the reply, and end with the generation prompt.
        """
        if self._chat is None:
            return [token for message in following for token in self._encode_as_text(message["content"])]
        return self._encode_broken(self._chat.after_reply(problem, reply, following, self._guarded))

    def cut_output(self, text: str, max_tokens: int) -> str:
        """A tool's output, cut after `max_tokens` with a mark that says so."""
        ids = self._encode_as_text(text)
        return self.tokenizer.decode(ids[:max_tokens]) + _CUT_MARK if len(ids) > max_tokens else _as_text(text)

    def problem_tools(self, problem: Problem) -> list[dict[str, Any]]:
        """The schemas that the template is given for this problem."""
        return tools_of(problem)

    def require_tool_calls(self, problem: Problem) -> None:
        """Refuse a model that cannot be shown tools, or whose calls cannot be read."""
        if self._chat is None:
            cause = "this tokenizer has no chat template, so the model cannot be shown tools"
        elif not self._chat.shows_tools:
            cause = "the chat template has no place for tools"
        elif self._chat.call_format is None:
            cause = "the chat template writes tool calls in no format that moerl can parse"
        else:
            return
        raise InputError(
            f"{problem.id}: {cause}. Use a model whose template has tools, or describe them in the prompt and read "
            "the calls yourself, in environment.name or in an agent that sends no tools."
        )

    def parse_reply(self, problem: Problem, ids: list[int], opening: str) -> Reply:
        """A sampled reply in its parts. Calls count only outside reasoning, and if the problem has tools."""
        tools = tools_of(problem)
        form = self._chat.call_format if tools and self._chat else None
        text = self._decode(ids, self._hidden_ids.difference(self._encode(form.example) if form else ()))
        if self.has_channels:  # a call is a message of its own, which reasoning cannot quote
            text, calls, malformed = form.split(text, tools) if form else (text, [], [])
            for attempt, _ in malformed:
                text = text.replace(attempt, "", 1)
            reasoning, content = replies.reasoning_and_content(replies.channels_as_tags(text))
            content += "".join(attempt for attempt, _ in malformed)
        else:
            reasoning, content = replies.reasoning_and_content(replies.with_opening(opening, text))
            content, calls, malformed = form.split(content, tools) if form else (content, [], [])
        return Reply(content.strip() if calls else content, reasoning, calls, [error for _, error in malformed])

    def opening(self, problem: Problem, turns: Messages | None = None) -> str:
        """The text that has already opened the reasoning of the reply after `turns`. Empty if there is none."""
        if self._chat is not None:
            return self._chat.opening(problem, turns[-1]["role"] if turns else None)
        first, *later = problem.messages
        return replies.opening_without_template(first["content"], later + (turns or []))

    def encode_response(self, text: str) -> list[int]:
        """The ids of the text as it stands, without the template, and an EOS. For a reward that counts tokens."""
        ids = self._encode(text)
        return ids if ids and ids[-1] in self.stop_ids else [*ids, self.stop_ids[0]]

    def encode_answer(self, problem: Problem) -> list[int]:
        """The ids of the problem's gold turns, as the model would write and read them."""
        return self.encode_conversation(problem, problem.gold_turns)[0].response_ids

    def encode_conversation(self, problem: Problem, response: str | Messages) -> list[batch.TokenSequence]:
        """Sequences that score each reply once, after the context that a server would show. Most need only one."""
        if self._chat is not None:
            messages = [{"role": "assistant", "content": response}] if isinstance(response, str) else response
            return [self._encode_passage(problem, passage) for passage in self._chat.passages(problem, messages)]
        if not isinstance(response, str):
            raise InputError(f"{problem.id}: {_NEEDS_TEMPLATE}")
        response = replies.finished(self.opening(problem), response)
        return [batch.TokenSequence(self.encode_prompt(problem), self.encode_response(response))]

    def decode_prompt(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def decode_response(self, ids: list[int], keep_special: bool = False) -> str:
        """A reply's text, without its stop token. Without `keep_special`, reasoning is always marked by tags."""
        if keep_special:
            return self.tokenizer.decode(self._without_stop(ids))
        text = self._decode(ids, self._hidden_ids)
        return replies.channels_as_tags(text) if self.has_channels else text

    def _without_stop(self, ids: list[int]) -> list[int]:
        return ids[:-1] if ids and ids[-1] in self.stop_ids else ids

    def _decode(self, ids: list[int], hidden: set[int]) -> str:
        ids = [token for token in self._without_stop(ids) if token not in hidden]
        if not self.has_channels:
            return self._text_of(ids)
        # A mark that is spelt out in ordinary tokens changes no channel, so it is broken up.
        text = ""
        for is_mark, run in itertools.groupby(ids, self._channel_ids.__contains__):
            piece = self._text_of(list(run))
            text += piece if is_mark else _SPELT_MARK.sub(r"< \1", piece)
        return text

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _encode_as_text(self, text: str) -> list[int]:
        """Encode with special tokens and the template's markers spelt out as ordinary text."""
        return self._encode_broken(self._guarded(text))

    def _guarded(self, value: Any) -> Any:
        """The text, or all text in a message or schema, with a break inside each special token and marker."""
        if isinstance(value, str):
            return self._control.sub(rf"\g<0>{_BREAK}", _as_text(value))
        if isinstance(value, list):
            return [self._guarded(item) for item in value]
        if not isinstance(value, dict):
            return value
        guarded = {self._guarded(key): self._guarded(item) for key, item in value.items()}
        if value.get("role") == "assistant" and isinstance(value.get("content"), str):
            for tag in (replies.OPEN, replies.CLOSE):  # templates look for them, and they open no turn
                guarded["content"] = guarded["content"].replace(tag[0] + _BREAK + tag[1:], tag)
        return guarded

    def _encode_broken(self, text: str) -> list[int]:
        first, *pieces = text.split(_BREAK)
        return self._encode(first) + [token for piece in pieces for token in self._encode_after("\n", piece)]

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


def _as_text(text: str) -> str:
    """The text without halves of surrogate pairs, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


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
