"""A response as rewards get it, and what they return."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from moerl.data import replies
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
    openings: tuple[str, ...] = ()
    """For each of the model's turns, the text before it that had opened its reasoning, if any had."""
    prompt_text: str | None = None
    """As rendered. A response that the model did not sample may come without this, and without `prompt_ids`."""
    prompt_ids: list[int] = field(default_factory=list)
    is_truncated: bool = False

    @classmethod
    def of(cls, problem: Problem, response: str, ids: list[int], seed: int = 0, opening: str = "") -> "Sample":
        return cls(problem, response, [{"role": "assistant", "content": response}], ids, seed, (opening,))

    @property
    def written(self) -> list[str]:
        """The model's turns."""
        return [turn["content"] for turn in self.turns if turn["role"] == "assistant"]

    @property
    def replies(self) -> list[str]:
        """The same, each with the tag that opens its reasoning even if the prompt wrote that."""
        pairs = itertools.zip_longest(self.openings, self.written, fillvalue="")
        return [replies.with_opening(opening, text) for opening, text in pairs]

    @property
    def reply(self) -> str:
        """The built-in rewards read only this, so a tool cannot be made to give the answer."""
        return self.replies[-1]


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
