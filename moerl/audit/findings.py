"""What an audit found, and what to make of it."""

from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["go", "too hard", "too easy", "broken reward"]
Result = Literal["ok", "warning", "fail", "unknown"]


def warning_if(is_odd: object) -> Result:
    return "warning" if is_odd else "ok"


@dataclass(frozen=True)
class Finding:
    subject: str
    name: str
    result: Result
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    verdict: Verdict | None
    """None if nothing is wrong so far, but the model was not sampled."""
    advice: str
