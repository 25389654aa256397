from dataclasses import dataclass
from typing import Any, NamedTuple

from moerl.data.problem import Messages, Problem


@dataclass(frozen=True)
class Sample:
    problem: Problem
    response: str
    """All that follows the prompt, tool output included."""
    turns: Messages
    """The same as messages. The first and the last are the model's."""
    ids: list[int]
    seed: int = 0

    @classmethod
    def of(cls, problem: Problem, response: str, ids: list[int], seed: int = 0) -> "Sample":
        return cls(problem, response, [{"role": "assistant", "content": response}], ids, seed)

    @property
    def reply(self) -> str:
        """The built-in rewards read only this, so a tool cannot be made to give the answer."""
        return self.turns[-1]["content"]

    @property
    def tool_calls(self) -> int:
        return len(self.turns) // 2


class Score(NamedTuple):
    value: float
    extracted: bool | None = None
    """Whether there was one answer to grade, if the reward looks for one."""
    extras: dict[str, float] | None = None
    """The other numbers in a user's result, which are logged."""


class Needs(NamedTuple):
    """What a reward must be given."""

    answer: bool = True
    whole_group: bool = False
    token_ids: bool = False


def gold_texts(answer: Any) -> list[str]:
    """A list holds answers that are all right."""
    answers = answer if isinstance(answer, list) else [answer]
    return [text for own in answers if type(own) in (str, int, float, bool) and (text := str(own).strip())]
