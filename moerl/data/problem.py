from dataclasses import dataclass, field
from typing import Any

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Problem:
    id: str
    """`SOURCE:LINE`, with the source's file name alone, so that it is the same on every machine."""
    source: str
    prompt: str | Messages
    answer: str
    extra: dict[str, Any] = field(default_factory=dict)
    """The row's other columns, for a user's reward."""
