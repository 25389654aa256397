"""The one place where text becomes token ids. Rollouts, evaluation and supervised training all use it."""

import itertools
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig

from moerl.config.data import DataConfig
from moerl.config.reward import EnvironmentConfig
from moerl.data.columns import as_structure
from moerl.data.problem import Messages, Problem
from moerl.errors import InputError

# Stand-ins for contents, by which the text that a template puts around them is found.
_REPLY, _OUTPUT = "\ue000reply\ue000", "\ue000output\ue000"
_CUT_MARK = "\n[cut short]"
_NEEDS_TEMPLATE = "a list of messages needs a chat template; this tokenizer has none."


class Renderer:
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
        self.tokenizer = load_tokenizer(model_folder, trust_code)
        self.stop_ids = _stop_ids(model_folder, self.tokenizer)
        self._stop_texts = [text for token in self.stop_ids if (text := self.tokenizer.decode([token]))]
        self.template: str | None = self.tokenizer.get_chat_template() if self.tokenizer.chat_template else None
        self._system_prompt = data.system_prompt or instructions
        self._variables = data.chat_template_kwargs | {"chat_template": _with_date(self.template or "", today)}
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
            broken = next(
                (p for p, text in zip(problems, texts, strict=True) if re.search("[\ud800-\udfff]", text)), None
            )
            if broken is None:
                raise
            raise InputError(f"{broken.id}: the prompt holds half of a surrogate pair, which is not text.") from None

    def encode_response(self, text: str) -> list[int]:
        return [*self._encode(text), self.stop_ids[0]]

    def encode_answer(self, problem: Problem) -> list[int]:
        return self.encode_response(problem.gold_response)

    def encode_demonstration(self, problem: Problem, response: str | Messages) -> tuple[list[int], list[bool]]:
        """All that follows the prompt, as a rollout would have it, and which of those tokens are the assistant's."""
        if self.template is None:
            if not isinstance(response, str):
                raise InputError(f"{problem.id}: {_NEEDS_TEMPLATE}")
            ids = self.encode_response(response)
            return ids, [True] * len(ids)
        messages = problem.messages + ([_assistant(response)] if isinstance(response, str) else response)
        turns = [at for at in range(len(problem.messages), len(messages)) if messages[at]["role"] == "assistant"]
        ids, own = [], []
        for turn, following in itertools.zip_longest(turns, turns[1:]):
            reply = self._encode(self._reply_text(problem, messages[: turn + 1]))
            reply += [self.stop_ids[0]] * (not reply or reply[-1] not in self.stop_ids)
            between = self._text_after(problem, messages[:turn], messages[turn + 1 : following]) if following else ""
            others = self._encode(between)
            ids += reply + others
            own += [True] * len(reply) + [False] * len(others)
        return ids, own

    def encode_output(self, problem: Problem, output: str, config: EnvironmentConfig) -> list[int]:
        """The tokens from the end of the model's turn to the start of its next, whatever came before."""
        before = after = ""
        if self.template is not None:
            message = {"role": config.role, "content": _OUTPUT}
            before, found, after = self._text_after(problem, problem.messages, [message]).partition(_OUTPUT)
            if not found:
                raise InputError(f"environment.role: the chat template does not show the role '{config.role}'.")
        # As plain text, so that a tool's output cannot end a turn or open another.
        output = output.encode(errors="replace").decode()
        ids = self.tokenizer.encode(output, add_special_tokens=False, split_special_tokens=True, verbose=False)
        if len(ids) > config.max_output_tokens:
            ids = ids[: config.max_output_tokens] + self._encode(_CUT_MARK)
        return self._encode(before) + ids + self._encode(after)

    def decode_prompt(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def decode_response(self, ids: list[int], keep_special: bool = False) -> str:
        return self.tokenizer.decode(
            ids[:-1] if ids[-1] in self.stop_ids else ids, skip_special_tokens=not keep_special
        )

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _prompt_text(self, problem: Problem) -> str:
        if self.template is not None:
            return self._render(problem, problem.messages)
        if not isinstance(problem.prompt, str):
            raise InputError(f"{problem.id}: {_NEEDS_TEMPLATE}")
        return problem.prompt

    def _render(self, problem: Problem, messages: Messages, invites_reply: bool = True) -> str:
        if self._system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        tools = as_structure(problem.row.get("tools"))
        variables = self._variables | ({"tools": tools} if tools and isinstance(tools, list) else {})
        try:
            return self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=invites_reply, tokenize=False, **variables
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{problem.id}: the chat template refuses this prompt: {error}") from None

    def _reply_text(self, problem: Problem, messages: Messages) -> str:
        """What the model must write for the last of `messages`, up to its stop token."""
        before, whole = self._render(problem, messages[:-1]), self._render(problem, messages, invites_reply=False)
        if not whole.startswith(before):
            raise InputError(
                f"{problem.id}: the chat template's reply does not begin as its generation prompt ends, so the "
                "assistant's tokens cannot be told from the rest. Check data.chat_template_kwargs."
            )
        if messages[-1].get("tool_calls"):
            bare = [*messages[:-1], {key: value for key, value in messages[-1].items() if key != "tool_calls"}]
            if whole == self._render(problem, bare, invites_reply=False):
                raise InputError(f"{problem.id}: the chat template leaves out tool_calls. Write them in the content.")
        reply = whole.removeprefix(before)
        return reply.rstrip() if reply.rstrip().endswith(tuple(self._stop_texts)) else reply

    def _text_after(self, problem: Problem, history: Messages, others: Messages) -> str:
        """From the stop token of a reply to `history`, through `others`, to the next generation prompt."""
        _, found, after = self._render(problem, [*history, _assistant(_REPLY), *others]).partition(_REPLY)
        if not found:
            raise InputError(f"{problem.id}: the chat template drops earlier replies, so it cannot hold several turns.")
        return next((after.lstrip()[len(end) :] for end in self._stop_texts if after.lstrip().startswith(end)), after)


def _assistant(content: str) -> dict[str, str]:
    return {"role": "assistant", "content": content}


def _with_date(template: str, today: datetime) -> str:
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: repr(today.strftime(call[2])), template)


def load_tokenizer(folder: Path, trust_code: bool = False) -> Any:
    # Given only a config, transformers builds a tokenizer with an empty vocabulary and no error.
    is_standard = any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
    code = next(folder.glob("tokenization_*.py"), None)
    if not (is_standard or code):
        raise InputError(f"{folder} has no tokenizer. Save one there with tokenizer.save_pretrained().")
    if not (is_standard or trust_code):
        raise InputError(f"This tokenizer is a program, {code}. Read it, and set model.trust_tokenizer_code=true.")
    try:
        # With a config of its own, or it would run the model's config code too.
        options = {"trust_remote_code": True, "config": PreTrainedConfig()} if trust_code else {}
        return AutoTokenizer.from_pretrained(
            folder, **{"trust_remote_code": False, "clean_up_tokenization_spaces": False} | options
        )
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
