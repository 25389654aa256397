"""Tool calls in a reply: each model family's format, as a response template that transformers parses.

transformers gives up on a whole reply at its first bad call, so each attempt at a call is cut out and parsed alone.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

from moerl.data.problem import is_too_deep

GRANITE_MARK = "<|tool_call|>"


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made. It may name a function that does not exist."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    """A sampled reply, in the parts of an assistant message."""

    content: str
    """The text without reasoning and calls. A malformed call stays in it."""
    reasoning: str | None
    calls: list[ToolCall]
    malformed: list[str]
    """An error for the model to read, for each attempt at a call that cannot be parsed."""


@dataclass(frozen=True)
class CallFormat:
    """The way in which a family of models writes tool calls."""

    example: str
    """A call, for errors to show. Special tokens that it holds belong to the format."""
    attempt: str
    """A pattern that finds whatever was meant as a call, or as a list of them."""
    field: dict[str, Any]
    """The field of a response template that parses an attempt."""
    whole: str = ".*"
    """A pattern that an attempt must match, since transformers skips what it does not know and needs no closing tag."""

    def split(self, text: str, tools: list[dict[str, Any]]) -> tuple[str, list[ToolCall], list[tuple[str, str]]]:
        """The text without its calls, those calls, and each malformed attempt with its error."""
        calls: list[ToolCall] = []
        malformed: list[tuple[str, str]] = []

        def take(attempt: re.Match[str]) -> str:
            try:
                calls.extend(self._parse(attempt[0], tools))
                return ""
            except (ValueError, TypeError, RecursionError) as error:
                cause = error.__cause__ or error
                reason = f"its JSON is invalid ({cause.msg})" if isinstance(cause, json.JSONDecodeError) else None
                reason = reason or (str(error) if isinstance(error, _MalformedError) else "its arguments are invalid")
                malformed.append((attempt[0], f"The tool call cannot be read: {reason}. Write {self.example}"))
                return attempt[0]

        return re.sub(self.attempt, take, text, flags=re.DOTALL), calls, malformed

    def _parse(self, attempt: str, tools: list[dict[str, Any]]) -> list[ToolCall]:
        found = None
        if re.fullmatch(self.whole, attempt, re.DOTALL):
            template = {"start_anchor_pattern": r"\A", "fields": {"calls": self.field}}
            is_typed = self.field["content"] == "json"
            found = parse_response(attempt, template, prefix="", tools=None if is_typed else tools).get("calls")
        if not found or not found["function"]:
            raise _MalformedError("it is incomplete or in another format")
        function = found["function"]
        return [_checked(call) for call in (function if isinstance(function, list) else [function])]


class _MalformedError(ValueError):
    """What is wrong with a call, in words for the model."""


def _checked(call: Any) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(name := call.get("name"), str) or not name:
        raise _MalformedError("it names no function")
    arguments = call.get("arguments", call.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict) or is_too_deep(arguments):
        raise _MalformedError("its arguments are not a plain JSON object")
    json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()  # no client could read what fails here
    return ToolCall(name, arguments)


def _field(opens: str, closes: str | None = None, tags: str | None = None) -> dict[str, Any]:
    """A field whose content is JSON, or else arguments that match `tags`. `opens` may capture the function's name."""
    function = {"name": "{name}", "arguments": "{content}"} if "?P<name>" in opens else "{content}"
    field: dict[str, Any] = {"open_pattern": opens, "content": "json", "transform": {"function": function}}
    if closes:
        field["close_pattern"] = closes
    if tags:
        field |= {"content": "xml-inline", "content_args": {"tag_pattern": tags}}
    return field


def _deepseek(name: str) -> str:
    return f"<\uff5ctool\u2581{name.replace(' ', '\u2581')}\uff5c>"


_JSON = '{"name": "NAME", "arguments": {"KEY": VALUE}}'
_TAGGED = r"<tool_call>.*?(?:</tool_call>|(?=<tool_call>)|\Z)"
_CALLS, _CALL, _SEP, _END, _ENDS = map(_deepseek, ("calls begin", "call begin", "sep", "call end", "calls end"))
_DEEPSEEK = rf"(?:{_CALLS}\s*(?:{_CALL})?|{_CALL}).*?(?:{_END}(?:\s*{_ENDS})?|(?={_CALL})|\Z)"
_MISTRAL = r"\[TOOL_CALLS\].*?(?=\[TOOL_CALLS\]|\Z)"
_IN_HEADER = r"(?:(?!<\|(?:start|message|end)\|>).)"

FORMATS = (
    # Hermes: Qwen2, Qwen3 and Granite 4
    CallFormat(f"<tool_call>{_JSON}</tool_call>", _TAGGED, _field("<tool_call>", "</tool_call>"), ".*</tool_call>"),
    # Qwen3-Coder, Qwen3.5 and Nemotron. A value loses only one line break at each end, so code keeps its indent.
    CallFormat(
        "<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>",
        _TAGGED,
        _field(
            r"<function=(?P<name>[^>\n]+)>",
            r"</function>\s*</tool_call>",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
        r"<tool_call>\s*<function=[^>\n]+>(?>\s*<parameter=[^>\n]+>(?:(?!<parameter=).)*?</parameter>)*"
        r"\s*</function>\s*</tool_call>",
    ),
    # GLM
    CallFormat(
        "<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>",
        _TAGGED,
        _field(
            r"<tool_call>\s*(?P<name>[\w.-]+)",
            "</tool_call>",
            r"<arg_key>\s*(?P<key>[^<]*?)\s*</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        r"<tool_call>\s*[\w.-]+(?>\s*<arg_key>[^<]+</arg_key>\s*<arg_value>(?:(?!<arg_key>).)*?</arg_value>)*"
        r"\s*</tool_call>",
    ),
    # gpt-oss, whose call is a message with a recipient in its header
    CallFormat(
        'a message to=functions.NAME on the commentary channel, with {"KEY": VALUE}',
        rf"(?:\A|<\|start\|>){_IN_HEADER}*?\bto=.*?(?:<\|(?:end|call)\|>|(?=<\|start\|>)|\Z)",
        _field(r"to=functions\.(?P<name>[\w.-]+).*?<\|message\|>", r"<\|(?:end|call)\|>"),
    ),
    # DeepSeek-V3
    CallFormat(
        f'{_CALLS}{_CALL}function{_SEP}NAME\n```json\n{{"KEY": VALUE}}\n```{_END}{_ENDS}',
        _DEEPSEEK,
        _field(rf"{_CALL}function{_SEP}(?P<name>[\w.-]+)\s*```json", rf"```\s*{_END}"),
        rf".*```\s*{_END}.*",
    ),
    # DeepSeek-V3.1
    CallFormat(
        f'{_CALLS}{_CALL}NAME{_SEP}{{"KEY": VALUE}}{_END}{_ENDS}',
        _DEEPSEEK,
        _field(rf"{_CALL}(?P<name>[\w.-]+){_SEP}", _END),
        f".*{_END}.*",
    ),
    # Mixtral, and the later models of Mistral
    CallFormat(f"[TOOL_CALLS][{_JSON}]", _MISTRAL, _field(r"\[TOOL_CALLS\]")),
    CallFormat('[TOOL_CALLS]NAME[ARGS]{"KEY": VALUE}', _MISTRAL, _field(r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\]")),
    # Granite 3, which also spells its mark without the bars
    CallFormat(
        f"{GRANITE_MARK}[{_JSON}]", r"<\|?tool_call\|?>.*?(?=<\|?tool_call\|?>|\Z)", _field(r"<\|?tool_call\|?>")
    ),
    # Llama 3, whose call is the whole reply
    CallFormat(
        '{"name": "NAME", "parameters": {"KEY": VALUE}}',
        r'\A\s*\{\s*"(?:name"\s*:|type"\s*:\s*"function").*',
        _field(r"\A\s*(?=\{)"),
    ),
)


def with_granite_calls(message: dict[str, Any]) -> dict[str, Any]:
    """The message with its calls in its content, which is all that Granite 3's template shows."""
    if not message.get("tool_calls"):
        return message
    calls = json.dumps([call["function"] for call in message["tool_calls"]], ensure_ascii=False, default=str)
    return {"role": message["role"], "content": message["content"] + GRANITE_MARK + calls}
