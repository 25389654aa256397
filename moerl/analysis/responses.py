"""Stored responses as people read them: one at a time, without their token ids, and divided into turns.

A step's file may take gigabytes, most of it ids, which are skipped here without being parsed.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from moerl.errors import InputError

Row = dict[str, Any]

_PER_TOKEN = frozenset({"prompt_ids", "response_ids", "response_mask", "token_versions"})
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_SEGMENTS = msgspec.json.Decoder(list[msgspec.Raw] | None)
_OPEN, _CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class Part:
    """A stretch of a response that has one author and one purpose."""

    turn: int
    """The reply that it belongs to or follows, counting from 1."""
    role: str
    kind: Literal["text", "reasoning", "call"]
    text: str
    tool: str = ""
    """The function that a call names. Its `text` is then the arguments."""


def parse_response(line: str | bytes) -> Row:
    """A line of JSON as a row without its lists of tokens. `tokens` counts the response's, in all its segments.

    Raises `ValueError` if the line is not a JSON object.
    """
    try:
        fields = _FIELDS.decode(line)
    except msgspec.DecodeError:  # Python's JSON may also hold NaN
        if not isinstance(whole := json.loads(line), dict):
            raise ValueError("it is not an object") from None
        fields = {key: msgspec.Raw(json.dumps(value)) for key, value in whole.items()}
    segments = fields.pop("other_segments", None)
    row = {key: json.loads(bytes(value)) for key, value in fields.items() if key not in _PER_TOKEN}
    if segments is not None:
        row["other_segments"] = [parse_response(bytes(segment)) for segment in _SEGMENTS.decode(segments) or ()]
    if "response_ids" in fields:
        ids = bytes(fields["response_ids"])
        own = ids.count(b",") + 1 if re.search(rb"\d", ids) else 0
        row["tokens"] = own + sum(segment.get("tokens", 0) for segment in row.get("other_segments", ()))
    return row


def read_responses(path: Path, needs_text: bool = True) -> Iterator[Row]:
    """The rows of a file of rollouts or of an evaluation, as `parse_response` gives them, and one at a time.

    There are none if the file is gone: a live run removes its old rollouts. An evaluation may hold grades alone, which
    is an error under `needs_text`.
    """
    try:
        stream = path.open("rb", buffering=2**20)
    except FileNotFoundError:
        return
    with stream:
        for number, line in enumerate(stream, start=1):
            if line.isspace():
                continue
            try:
                row = parse_response(line.removeprefix(b"\xef\xbb\xbf"))
            except (ValueError, RecursionError):
                raise InputError(f"{path}:{number} is damaged: it is not a JSON object. Remove that line.") from None
            lacks_text = needs_text and not isinstance(row.get("response"), str)
            if "problem_id" not in row or "correctness" not in row or lacks_text:
                raise InputError(f"{path}:{number} is not a response: it needs problem_id, response and correctness.")
            yield row


def parts_of(row: Row) -> list[Part]:
    """A response's reasoning, replies and tool calls, and what the model read between them, in order.

    Episodes of the first release have no `messages`, so each is one text.
    """
    parts: list[Part] = []
    turn = 0
    # Where the prompt opens the reasoning, a reply that is cut off inside it has neither tag.
    is_opened = row.get("finish") == "length" and str(row.get("prompt")).rstrip().endswith(_OPEN)
    for message in row.get("messages") or [{"role": "assistant", "content": row["response"]}]:
        if "from_agent" in message:
            calls = [json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls", ())]
            parts.append(Part(turn, "agent", "text", "\n".join([message["content"], *calls]).strip()))
        elif message["role"] == "assistant":
            turn += 1
            parts += _reply_parts(turn, message, is_opened)
        else:
            parts.append(Part(turn, message["role"], "text", message["content"]))
    return parts


def _reply_parts(turn: int, message: dict[str, Any], is_opened: bool) -> Iterator[Part]:
    """One reply's parts. As for the rewards, its reasoning runs through the last closing tag, or else to its end."""
    written, calls = message["content"], message.get("tool_calls") or []
    reasoning = "".join(written.rpartition(_CLOSE)[:2])
    if _OPEN in written[len(reasoning) :] or (is_opened and not reasoning and not calls):
        reasoning = written
    text = message.get("text", "") if calls else written.removeprefix(reasoning)
    if reasoning:
        yield Part(turn, "assistant", "reasoning", reasoning)
    if text or not (reasoning or calls):
        yield Part(turn, "assistant", "text", text)
    for call in calls:
        yield Part(turn, "assistant", "call", _arguments(call["function"]["arguments"]), call["function"]["name"])


def _arguments(arguments: dict[str, Any]) -> str:
    """A call's arguments, one to a line. Text of several lines, such as code, is indented under its name."""
    return "\n".join(
        f"{name}:\n{value}".replace("\n", "\n  ")
        if isinstance(value, str) and "\n" in value
        else f"{name}: {json.dumps(value, ensure_ascii=False)}"
        for name, value in arguments.items()
    )
