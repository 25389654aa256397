"""The built-in auxiliary rewards. Each is between 0 and 1, and more is better."""

import re

from moerl.data.answers import final_answers
from moerl.rewards.sample import Sample, Score

_PHRASE_WORDS = 4


def well_formed(pattern: str | None, sample: Sample) -> Score:
    if pattern is None:
        return Score(float(len(final_answers(sample.reply)) == 1))
    return Score(float(re.search(pattern, sample.reply, re.DOTALL) is not None))


def brevity(max_tokens: int, sample: Sample) -> Score:
    return Score(max(0.0, 1 - len(sample.ids) / max_tokens))


def variety(sample: Sample) -> Score:
    """The share of the model's phrases that are not repeats."""
    words = [word for turn in sample.turns[::2] for word in turn["content"].split()]
    phrases = [tuple(words[start : start + _PHRASE_WORDS]) for start in range(len(words) - _PHRASE_WORDS + 1)]
    return Score(len(set(phrases)) / len(phrases) if phrases else 1.0)


def used_a_tool(sample: Sample) -> Score:
    """A second call earns no more, so there is nothing to farm."""
    return Score(float(sample.tool_calls > 0))
