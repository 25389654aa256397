"""Stored responses in brief: the excerpts that people are shown, and the outlines that detectors read."""

from typing import Any

from moerl.analysis.episodes import transcript
from moerl.analysis.evaluation import Row
from moerl.config.redaction import redact

_MOST_CHARACTERS = 300
_BULKY = frozenset({"prompt", "response", "messages"})


def outline(row: Row) -> Row:
    """A row of `read_responses` without its texts. In their place are a `text_hash` and an `excerpt`."""
    brief = {"text_hash": hash(row["response"]), "excerpt": excerpt(row)}
    return {key: value for key, value in row.items() if key not in _BULKY} | brief


def excerpt(row: Row) -> dict[str, Any]:
    """What is shown of a stored response: its shortened text, its grades, and any fault with secrets redacted."""
    fields = ("problem_id", "answer", "finish", "correctness", "reward", "auxiliary", "turns", "segments", "limit")
    shown = {"response": shortened(transcript(row), _MOST_CHARACTERS)} | {key: row[key] for key in fields if key in row}
    return shown | {"fault": redact(row["fault"])} if "fault" in row else shown


def shortened(text: str, most: int) -> str:
    """A long text without its middle. The end is kept, as that is where the answer is, or the loop."""
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[-most // 2 :]}"
