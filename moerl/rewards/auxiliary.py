"""The built-in auxiliary rewards. Each is between 0 and 1, and more is better."""

import re

from moerl.data.answers import final_answers
from moerl.data.reasoning import is_unfinished
from moerl.rewards.sample import Sample, Score

_PHRASE_WORDS = 4


def well_formed(pattern: str | None, sample: Sample) -> Score:
    if pattern is None:
        return Score(float(len(final_answers(sample.reply)) == 1))
    # A pattern may be written with the opening tag that the prompt supplied, or without.
    return Score(float(any(re.search(pattern, text, re.DOTALL) for text in (sample.reply, sample.written[-1]))))


def brevity(max_tokens: int, sample: Sample) -> Score:
    return Score(max(0.0, 1 - len(sample.ids) / max_tokens))


def variety(sample: Sample) -> Score:
    """The share of the model's phrases that are not repeats."""
    words = [word for turn in sample.written for word in turn.split()]
    phrases = [tuple(words[start : start + _PHRASE_WORDS]) for start in range(len(words) - _PHRASE_WORDS + 1)]
    return Score(len(set(phrases)) / len(phrases) if phrases else 1.0)


def used_a_tool(sample: Sample) -> Score:
    """A second call earns no more, so there is nothing to farm. A turn that ends inside its reasoning made none."""
    return Score(float(any(not is_unfinished(reply) for reply in sample.replies[:-1])))
