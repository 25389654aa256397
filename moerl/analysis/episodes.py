"""What stored episodes say about their environment, with the limits and advice that the doctor and the audit share.

Rows of a single turn have no `turns`, and those of the first release have none of the other fields that are read here.
"""

from collections import Counter
from typing import Any

from moerl.analysis.evaluation import Row, row_accuracy

MANY_MALFORMED = 0.1
"""Malformed calls for each of the model's replies."""
MANY_LIMITED = 0.25
"""The share of episodes that a limit ends before they are right."""
MOSTLY_REWRITTEN = 0.8
"""The share of the turns after an episode's first that begin a segment."""
_FEWEST_TURNS = 2.5  # two unrelated requests, such as an answer and its review, are no rewritten history

MALFORMED_FIX = (
    "Read the calls, and make each tool's name, types and docstring say what it takes. If the format itself is wrong, "
    "teach it with `moerl sft`."
)
REWRITTEN_FIX = (
    "Have the agent append to its messages, with each reply as it came, and keep its system prompt and tools the same. "
    "Shorten the history only now and then."
)
KEY_OF_LIMIT = {
    "turns": "environment.max_turns",
    "segments": "environment.max_segments",
    "tokens": "rollout.max_new_tokens",
}


def rewritten_share(turns: Any, segments: Any) -> Any:
    """The share of later turns that begin a segment, from means or arrays of means. Short episodes give 0."""
    return (turns >= _FEWEST_TURNS) * (segments - 1) / (turns - 1 + (turns == 1))


def failures_by_limit(episodes: list[Row]) -> Counter[str]:
    """For each limit, the episodes that it ended short of full marks. A game of fixed length may be won at its end."""
    return Counter(row["limit"] for row in episodes if row.get("limit") and row_accuracy(row) != 1)


def describe_limits(failures: Counter[str]) -> str:
    return ", ".join(f"{count} at {KEY_OF_LIMIT[limit]}" for limit, count in failures.most_common())


def transcript(row: Row) -> str:
    """A stored response as people read it. Each of an episode's several messages is under its role."""
    if len(messages := row.get("messages", ())) < 2:
        return row["response"]
    return "\n".join(f"[{message['role']}] {message['content']}" for message in messages)
