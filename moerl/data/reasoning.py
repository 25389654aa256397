"""Reasoning between <think> and </think>, which a prompt may open for the reply, or close beforehand."""

import re
from typing import Any

OPEN, CLOSE = "<think>", "</think>"
# Where a message may hold its reasoning apart from its content. Each template reads one of them at most.
FIELDS = ("reasoning_content", "reasoning", "thinking")
# gpt-oss marks channels instead.
ANALYSIS_CHANNEL = "<|channel|>analysis<|message|>"
CHANNELS_AS_TAGS = {ANALYSIS_CHANNEL: OPEN, "<|end|><|start|>assistant": CLOSE, "<|channel|>final<|message|>": ""}

_EMPTY = re.compile(rf"\A\s*(?:{OPEN})?\s*{CLOSE}\s*")
_LEADING = re.compile(rf"\s*(?:{OPEN}\s*)?(.*?{CLOSE}\s*)", re.DOTALL)


def is_unfinished(text: str) -> bool:
    return text.rfind(OPEN) > text.rfind(CLOSE)


def opening_in(generation_prompt: str) -> str:
    """The part of it that lies inside open reasoning, from the tag on. Empty if the reply begins outside."""
    return generation_prompt[generation_prompt.rfind(OPEN) :] if is_unfinished(generation_prompt) else ""


def opening_without_template(prompt: str, turns: list[dict[str, Any]]) -> str:
    """Only a tag that ends the prompt opens reasoning; one further back is a mention. Nothing but the model ends it."""
    opening = opening_in(prompt) if prompt.rstrip().endswith(OPEN) else ""
    if not turns:
        return opening
    written = opening + "".join(turn["content"] for turn in turns if turn["role"] == "assistant")
    return OPEN if is_unfinished(written) else ""


def with_opening(opening: str, reply: str) -> str:
    """The reply as it would read if the model had opened its reasoning itself."""
    return reply if reply.lstrip().startswith(OPEN) else opening + reply


def without_empty(reply: str) -> str:
    return _EMPTY.sub("", reply)


def split(content: str) -> tuple[str, str]:
    """What lies between the opening tag and the answer, with the closing tag; and the answer."""
    found = _LEADING.match(content) if CLOSE in content else None
    return (found[1], content[found.end() :]) if found else ("", content)


def words_of(closed: str) -> str:
    return closed.partition(CLOSE)[0].strip()


def closed(words: str, opening: str) -> str:
    """Reasoning as it follows `opening`. Models that break the line after the first tag do so around the second."""
    return f"{words}\n{CLOSE}\n\n" if opening.endswith("\n") else words + CLOSE


def held_apart(message: dict[str, Any]) -> str:
    return next((text for name in FIELDS if isinstance(text := message.get(name), str) and text.strip()), "")


def inlined(message: dict[str, Any], opening: str = OPEN + "\n") -> dict[str, Any]:
    """The message with any separate reasoning at the start of its content."""
    rest = {key: value for key, value in message.items() if key not in FIELDS}
    if words := held_apart(message).strip():
        rest["content"] = opening + closed(words, opening) + message["content"]
    return rest


def finished(opening: str, response: str) -> str:
    """A ready-made response as the model would have to write it, for it to count after `opening`."""
    if not opening:
        return response
    reasoning, answer = split(response)
    return (reasoning or closed("", opening)) + answer
