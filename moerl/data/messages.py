"""Conversations as OpenAI, ShareGPT and Alpaca files store them, turned into messages with a `role` and `content`."""

import re
from typing import Any

from moerl.config.section import TEXT_CHARACTERS
from moerl.data.columns import RowError, as_structure, is_blank, number_text
from moerl.data.problem import Messages, plain_name

_TEXT_KEYS = ("content", "value", "text", "parts")
_TRAINING_KEYS = ("weight", "loss", "train", "training")
_TEXT_TYPES = (None, "text", "input_text", "output_text")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "ai", "model"), "assistant"),
    "system": "system",
    "tool": "tool",
}
_SHAREGPT_ROLES = _ROLES | {"function_call": "assistant", "observation": "tool", "function_response": "tool"}
_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|from|content)['"]\s*:.*\}\s*\]\s*""", re.DOTALL)


def as_text_or_messages(part: str, value: Any) -> str | Messages:
    """A prompt's or a response's cell as messages if it holds any, and else as text. `part` names it in errors."""
    if (messages := as_messages(part, value)) is not None:
        return require_short(part, messages)
    if type(value) in (int, float):
        return number_text(value)
    if not isinstance(value, str):
        raise RowError(f"the {part} must be text, or a list of messages with 'role' and 'content', not {value!r:.60}")
    if _OPENS_MESSAGES.fullmatch(value) and isinstance(as_structure(value), str):
        raise RowError(f"the {part} looks like a list of messages, but is not valid JSON or Python: {value!r:.60}")
    return require_short(part, value)


def as_messages(part: str, value: Any) -> Messages | None:
    """The messages in a cell. None if it holds something else."""
    listed = as_structure(value)
    if not (isinstance(listed, list) and listed and all(map(_is_message, listed))):
        return None
    return [_message(part, message) for message in listed]


def as_history(value: Any) -> Messages | None:
    """Alpaca's earlier turns, which are pairs of a request and its reply. None if the value is something else."""
    pairs = as_structure(value)
    if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        roles = ("user", "assistant")
        value = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return as_messages("history", value)


def first_trained(conversation: Messages) -> int:
    """The index of the first reply to train on. Earlier ones may be marked as context, as by OpenAI's `weight: 0`."""
    is_trained = {
        turn: all(message.get(key, 1) not in (0, "0") for key in _TRAINING_KEYS)
        for turn, message in enumerate(conversation)
        if message["role"] == "assistant"
    }
    first = next((turn for turn in is_trained if is_trained[turn]), len(conversation))
    if first == len(conversation) or not all(is_trained[turn] for turn in is_trained if turn > first):
        raise RowError(
            "only replies before the first trained one can be marked as not trained. Cut the conversation before the "
            "marked reply, and give what follows a row of its own"
        )
    return first


def text_of(value: str | Messages) -> str:
    """The text itself, or the contents of the messages joined by line breaks."""
    return value if isinstance(value, str) else "\n".join(message["content"] for message in value)


def require_short[T: (str, Messages)](part: str, value: T) -> T:
    """Return `value`, or refuse it if it has more than `TEXT_CHARACTERS`."""
    length = len(value) if isinstance(value, str) else sum(len(message["content"]) for message in value)
    if length > TEXT_CHARACTERS:
        raise RowError(f"the {part} has {length:,} characters, and may have at most {TEXT_CHARACTERS:,}")
    return value


def _is_message(value: Any) -> bool:
    keys = set(map(plain_name, value)) if isinstance(value, dict) else set()
    return "role" in keys or ("from" in keys and not keys.isdisjoint(_TEXT_KEYS))


def _message(part: str, stored: dict[str, Any]) -> dict[str, Any]:
    """A stored message with the standard keys and role."""
    # Parquet gives each message every key.
    message = {plain_name(key): value for key, value in stored.items() if value is not None}
    speaker, content = message.get("role", message.get("from")), _content(message)
    if content is None and message.get("tool_calls") and all(is_blank(message.get(key)) for key in _TEXT_KEYS):
        content = ""
    if content is None or not isinstance(speaker, str):
        raise RowError(f"each message of the {part} needs text as its 'role' and 'content', unlike {stored!r:.100}")
    name = speaker.strip().casefold().replace("-", "_")
    if "role" in message:
        role = _ROLES.get(name, speaker)  # a chat template may have roles of its own
    elif name in _SHAREGPT_ROLES:
        role = _SHAREGPT_ROLES[name]
    else:
        raise RowError(f"a message of the {part} is from '{speaker}'. Use one of: human, gpt, system, observation")
    others = {key: value for key, value in message.items() if key not in ("from", *_TEXT_KEYS[1:])}
    if name == "function_call":
        return others | {"role": "assistant", "content": "", "tool_calls": _tool_calls(content)}
    return others | {"role": role, "content": content}


def _content(holder: dict[str, Any]) -> str | None:
    """The text of a message or of one of its parts, under whichever key holds any. None if that is not all text."""
    values = [holder[key] for key in _TEXT_KEYS if holder.get(key) is not None]
    value = next((held for held in values if not is_blank(held)), values[0] if values else None)
    if isinstance(value, list):
        texts = [_part_text(part) for part in value]
        return "".join(filter(None, texts)) if texts and None not in texts else None
    if isinstance(value, dict):
        return _part_text(value)
    if type(value) in (int, float):
        return number_text(value) or None  # type: ignore[arg-type]
    return value if isinstance(value, str) else None


def _part_text(part: Any) -> str | None:
    if isinstance(part, dict):
        return _content(part) if part.get("type") in _TEXT_TYPES else None
    return part if isinstance(part, str) else None


def _tool_calls(text: str) -> list[dict[str, Any]]:
    """The content of ShareGPT's `function_call` as OpenAI's `tool_calls`."""
    parsed = as_structure(text)
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not calls or not all(isinstance(call, dict) and "name" in call for call in calls):
        raise RowError(f"a function_call must be JSON with a 'name' and 'arguments', unlike {text!r:.60}")
    return [
        {"type": "function", "function": {"name": call["name"], "arguments": as_structure(call.get("arguments", {}))}}
        for call in calls
    ]
