"""The `Problem`, into which every source's rows are read, and two helpers for rows."""

import functools
from dataclasses import dataclass, field
from typing import Any

from moerl.config.section import BUILTIN, NESTING
from moerl.config.task import EnvironmentConfig

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Problem:
    """One problem of a data set, as rewards, environments and the renderer get it."""

    id: str
    """`SOURCE:LINE`, with the source's file name alone, so that it is the same on every machine."""
    source: str
    prompt: str | Messages
    answer: Any
    """The gold answer: text, unless the row holds a list or a mapping, or is verl's. None if the row has none."""
    row: dict[str, Any] = field(default_factory=dict)
    """The row's columns as they were stored, except one named `prompt`."""
    reward: str = ""
    """The name of the reward that grades the problem."""
    environment: EnvironmentConfig | None = None
    """What its episodes are played in, or None if they have a single turn."""
    tools: list[dict[str, Any]] | None = None
    """The JSON schemas of `environment.tools`. The prompt shows them in place of any `tools` column."""

    @property
    def line(self) -> int:
        """Its line in its source, or else its number."""
        return int(self.id.rpartition(":")[2])

    @property
    def messages(self) -> Messages:
        """The prompt as a list of messages."""
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    @property
    def has_agent(self) -> bool:
        """Whether the user's agent plays it. An agent may score its own episodes, and then needs no gold answer."""
        return self.environment is not None and self.environment.agent is not None

    @property
    def gold_response(self) -> str:
        """A built-in task's worked answer, or else the bare one: the first, if there are alternatives."""
        answer = self.row.get("solution", self.answer) if self.source.startswith(BUILTIN) else self.answer
        are_alternatives = isinstance(answer, list) and answer and all(isinstance(item, str) for item in answer)
        return str(answer[0] if are_alternatives else answer)

    @property
    def gold_turns(self) -> str | Messages:
        """What the warm start teaches: the gold response, after a built-in task's use of a tool if there are tools."""
        tool_use = self.row.get("tool_use") if self.tools and self.source.startswith(BUILTIN) else None
        return [*tool_use, {"role": "assistant", "content": self.gold_response}] if tool_use else self.gold_response

    def column(self, *names: str) -> Any:
        """The value of the first of these columns that the row fills, whatever their case."""
        values = {plain_name(name): value for name, value in self.row.items()}
        return next((values[name] for name in names if values.get(name) not in (None, "")), None)


def is_too_deep(value: Any) -> bool:
    """Whether lists and mappings are nested more than `NESTING` deep in the value."""
    level = [value]
    for _ in range(NESTING + 1):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [item for items in nested for item in items]
    return True


@functools.lru_cache(maxsize=4096, typed=True)
def plain_name(column: Any) -> str:
    """A column's name as it is compared: in lower case, with underscores for spaces."""
    return "_".join(str(column).casefold().split())
