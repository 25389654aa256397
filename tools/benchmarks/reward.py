"""The reward that both contenders call."""

from typing import Any


def first_token(completions: list[str], **_: Any) -> list[float]:
    """Give 1 to each completion whose first token is `workload.RIGHT`, and 0 to the others."""
    return [float(completion.split()[:1] == ["2"]) for completion in completions]  # importing RIGHT would load torch
