"""Stored responses in brief: the excerpts that people are shown, and the outlines that detectors read."""

from typing import Any

from moerl.analysis.episodes import response_tokens, transcript
from moerl.analysis.evaluation import Row
from moerl.config.redaction import redact

_MOST_CHARACTERS = 300
_BULKY = frozenset(
    {
        "prompt",
        "response",
        "messages",
        "prompt_ids",
        "response_ids",
        "response_mask",
        "other_segments",
        "token_versions",
    }
)


def outline(row: Row) -> Row:
    """A stored response without its texts and tokens. In their place are `tokens`, `text_hash` and an `excerpt`."""
    brief = {"tokens": response_tokens(row), "text_hash": hash(row["response"]), "excerpt": excerpt(row)}
    return {key: value for key, value in row.items() if key not in _BULKY} | brief


def excerpt(row: Row, characters: int = _MOST_CHARACTERS) -> dict[str, Any]:
    """What is shown of a stored response: its shortened text, its grades, and any fault with secrets redacted."""
    fields = ("problem_id", "answer", "finish", "correctness", "reward", "auxiliary", "turns", "segments", "limit")
    shown = {"response": shortened(transcript(row), characters)} | {key: row[key] for key in fields if key in row}
    return shown | {"fault": redact(row["fault"])} if "fault" in row else shown


def shortened(text: str, most: int) -> str:
    """A long text without its middle. The end is kept, as that is where the answer is, or the loop."""
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[-most // 2 :]}"
