"""What a reward is given (`Sample`), what it returns (`Score`), and what it declares that it needs (`Needs`)."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from moerl.data import replies
from moerl.data.problem import Messages, Problem


@dataclass(frozen=True)
class Sample:
    """One response to a problem, in the form that rewards are given."""

    problem: Problem
    response: str
    """All the text that follows the prompt, tool output included."""
    turns: Messages
    """The response as messages in OpenAI's form. Any number of others may follow each of the model's.

    The `content` of the model's is all that it wrote. One with `tool_calls` also has `text`: its content without the
    reasoning and the calls. A message that an agent wrote in the assistant's role is as it was sent, with `from_agent`.
    """
    ids: list[int]
    """The response's token ids."""
    seed: int = 0
    openings: tuple[str, ...] = ()
    """For each of the model's turns, the text before it that had opened its reasoning, if any had."""
    prompt_text: str | None = None
    """The rendered prompt. A response that the model did not sample may lack this and `prompt_ids`."""
    prompt_ids: list[int] = field(default_factory=list)
    is_truncated: bool = False
    score: "Score | None" = None
    """What the episode's agent returned, which stands in place of the correctness reward."""

    @classmethod
    def of(cls, problem: Problem, response: str, ids: list[int], seed: int = 0, opening: str = "") -> "Sample":
        """Make the sample of a response that has a single turn."""
        return cls(problem, response, [{"role": "assistant", "content": response}], ids, seed, (opening,))

    @property
    def own_turns(self) -> Messages:
        """The model's turns. An agent may end its episode without any."""
        return [turn for turn in self.turns if replies.is_own(turn)]

    @property
    def written(self) -> list[str]:
        """The text of each of the model's turns."""
        return [turn["content"] for turn in self.own_turns]

    @property
    def replies(self) -> list[str]:
        """The model's turns, each with the tag that opens its reasoning even if the prompt wrote that tag."""
        pairs = itertools.zip_longest(self.openings, self.written, fillvalue="")
        return [replies.with_opening(opening, text) for opening, text in pairs]

    @property
    def reasonings(self) -> list[str]:
        """The reasoning of each of the model's turns, which is empty where there is none."""
        return [replies.reasoning_text(replies.split_reasoning(reply)[0]) for reply in self.replies]

    @property
    def reply(self) -> str:
        """The model's last turn, less any tool calls.

        The built-in rewards look for an answer only here, so neither a tool's output nor its arguments can give one.
        """
        if not (turns := self.own_turns):
            return ""
        return turns[-1]["text"] if turns[-1].get("tool_calls") and "text" in turns[-1] else self.replies[-1]

    @property
    def has_native_calls(self) -> bool:
        """Whether the model calls tools in its chat template's format, and not in text that a step function reads."""
        environment = self.problem.environment
        return bool(environment and (environment.tools or environment.agent))

    @property
    def call_count(self) -> int:
        """How many tool calls the model made. One that is malformed, or names none of the problem's tools, is none.

        To a step function, each turn that it answered is a call, unless that turn ended inside its reasoning.
        """
        names = [call["function"]["name"] for turn in self.own_turns for call in turn.get("tool_calls") or ()]
        if self.problem.tools:
            offered = {tool["function"]["name"] for tool in self.problem.tools}
            return sum(name in offered for name in names)
        if names or self.has_native_calls:
            return len(names)
        own_next = [after for own, after in itertools.pairwise([*map(replies.is_own, self.turns), True]) if own]
        answered = (reply for reply, is_next in zip(self.replies, own_next, strict=True) if not is_next)
        return sum(map(replies.may_call_a_tool, answered))


class Score(NamedTuple):
    """One reward's result for one response."""

    value: float
    extracted: bool | None = None
    """Whether there was one answer to grade, if the reward looks for one."""
    extras: dict[str, float] | None = None
    """The other numbers in a user's result, which are logged."""


class Needs(NamedTuple):
    """What a reward must be given, which it declares as its `description` when a worker loads it."""

    answer: bool = True
    """Whether each problem must have a gold answer."""
    whole_group: bool = False
    """Whether a group's responses go to one call, and not to one call each."""
    token_ids: bool = False
    """Whether the reward reads `Sample.ids`."""
    is_async: bool = False
    """Whether its calls run as coroutines, many at once."""


def gold_texts(answer: Any) -> list[str]:
    """Return a problem's gold answers as non-empty texts. A list holds alternatives, each of which is right."""
    answers = answer if isinstance(answer, list) else [answer]
    return [text for gold in answers if type(gold) in (str, int, float, bool) and (text := str(gold).strip())]
