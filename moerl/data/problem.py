"""One problem of a data set, as rewards, environments and the renderer get it."""

import functools
from dataclasses import dataclass, field
from typing import Any

from moerl.config.section import BUILTIN, NESTING

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Problem:
    id: str
    """`SOURCE:LINE`, with the source's file name alone, so that it is the same on every machine."""
    source: str
    prompt: str | Messages
    answer: Any
    """Text, unless the row holds a list or a mapping, or is verl's. None if it has none."""
    row: dict[str, Any] = field(default_factory=dict)
    """The columns as they were stored, but for one named `prompt`."""
    reward: str = ""
    """What grades it."""

    @property
    def messages(self) -> Messages:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    @property
    def gold_response(self) -> str:
        """A built-in task's worked answer, or else the bare one: the first, if there are alternatives."""
        answer = self.row.get("solution", self.answer) if self.source.startswith(BUILTIN) else self.answer
        are_alternatives = isinstance(answer, list) and answer and all(isinstance(each, str) for each in answer)
        return str(answer[0] if are_alternatives else answer)

    def column(self, *names: str) -> Any:
        """The first of these that the row fills, whatever their case."""
        values = {plain_name(name): value for name, value in self.row.items()}
        return next((values[name] for name in names if values.get(name) not in (None, "")), None)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING + 1):
        if not (level := [own for own in level if isinstance(own, dict | list)]):
            return False
        level = [inner for own in level for inner in (own.values() if isinstance(own, dict) else own)]
    return True


@functools.lru_cache(maxsize=4096, typed=True)
def plain_name(column: Any) -> str:
    return "_".join(str(column).casefold().split())
