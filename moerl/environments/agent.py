"""What an agent is given and what it returns, and the user's own agent."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from moerl.config.user_code import import_function
from moerl.data.problem import Messages
from moerl.errors import InputError
from moerl.isolation.coroutines import call
from moerl.rewards.sample import Score
from moerl.rewards.user_function import as_score

LIMIT_CODE = "episode_limit"
"""The `code` of the error with which the gateway refuses a request past one of the episode's limits."""


@dataclass(frozen=True)
class EpisodeHandle:
    """An agent's argument: a problem, and the OpenAI-compatible endpoint at which the model answers this episode."""

    base_url: str
    api_key: str = field(repr=False)
    model: str
    messages: Messages
    """The problem's prompt."""
    tools: list[dict[str, Any]]
    """The schemas in the problem's `tools` column, if it has one."""
    row: dict[str, Any]
    answer: Any
    seed: int
    """The same for all episodes of a group, so that they can face the same random environment."""


@dataclass(frozen=True)
class Outcome:
    """What an agent says of its episode."""

    score: Score | None = None
    """None leaves the grade to `reward.correctness`."""
    invalid_calls: int = 0
    """Calls whose arguments did not fit their tool's signature."""
    tool_errors: int = 0
    """Calls in which the tool raised an exception."""


class UserAgent:
    """The function that `environment.agent` names."""

    def __init__(self, label: str) -> None:
        self._function = import_function("environment.agent", label)
        try:
            inspect.signature(self._function).bind(None)
        except TypeError:
            raise InputError(f"environment.agent: {label} must take one argument, as `run(episode)` does.") from None

    async def __call__(self, episode: EpisodeHandle) -> Outcome:
        result = await call(self._function, episode)
        return Outcome(None if result is None else as_score(result))
