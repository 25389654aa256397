"""The reward that both contenders call."""

from typing import Any


def first_token(completions: list[str], **_: Any) -> list[float]:
    return [float(completion.split()[:1] == ["2"]) for completion in completions]  # `workload.RIGHT`, without torch
