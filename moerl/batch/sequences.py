"""Token sequences, and the prefixes that neighbouring ones can compute together."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from moerl.batch.kept_sets import KeptSets


@dataclass(frozen=True)
class TokenSequence:
    """A prompt and one response as token ids, with all that training needs to know about them."""

    prompt_ids: list[int]
    response_ids: list[int]
    advantage: float = 0.0
    sampler_logprobs: np.ndarray | None = None
    """[R]"""
    routes: np.ndarray | None = None
    """[T, L, K]"""
    group: int = 0
    reward: float = 0.0
    """NaN if it could not be graded."""
    response_mask: np.ndarray | None = None
    """Which of `response_ids` the model sampled, if not all. The others are read but not scored, and not among R."""
    teacher_ids: np.ndarray | None = None
    """[R, k], a teacher's likeliest tokens."""
    teacher_logprobs: np.ndarray | None = None
    """[R, k]"""
    is_segment: bool = False
    """Whether it belongs to the same episode as the sequence before it, whose advantage and reward it then has."""
    shared_length: int | None = None
    """How many input tokens it has in common with its neighbours, if `share_prefixes` found any."""
    kept_sets: KeptSets | None = None
    """What top-p and top-k kept, if sampling was truncated. Its log-probs are then normalised over these."""
    sampler_top_ids: np.ndarray | None = None
    """[R, k], the sampler's likeliest tokens, for score centering."""
    sampler_top_logprobs: np.ndarray | None = None
    """[R, k], with -inf in an unused place."""

    @property
    def is_scored(self) -> np.ndarray:
        """[T], whether each input token predicts a sampled one."""
        sampled = np.ones(len(self.response_ids), bool) if self.response_mask is None else self.response_mask
        return np.concatenate([np.zeros(len(self.prompt_ids) - 1, bool), sampled])

    @property
    def scored_length(self) -> int:
        return len(self.response_ids) if self.response_mask is None else int(self.response_mask.sum())

    @property
    def input_length(self) -> int:
        """The tokens that the model reads. The last one is only predicted, so it has no route and is not among them."""
        return len(self.prompt_ids) + len(self.response_ids) - 1

    def first_ids(self, count: int) -> list[int]:
        """The first `count` tokens of the prompt and the response together."""
        return self.prompt_ids[:count] + self.response_ids[: max(0, count - len(self.prompt_ids))]

    @property
    def prefix_length(self) -> int:
        """The input tokens that may be computed once for several sequences. As a rule they are the prompt."""
        return self.shared_length or len(self.prompt_ids)

    def has_prefix_of(self, other: "TokenSequence") -> bool:
        """Whether one computation of the prefix serves both. They must be of one group, which has one router jitter."""
        length = self.prefix_length
        if self.group != other.group or self.first_ids(length) != other.first_ids(other.prefix_length):
            return False
        if self.routes is None or other.routes is None:
            return self.routes is other.routes
        return np.array_equal(self.routes[:length], other.routes[:length])


def share_prefixes(group: list[TokenSequence]) -> tuple[list[TokenSequence], float]:
    """A group with its shared prefixes marked, and the share of their routing decisions that sharing changed.

    Each run of neighbours that shares a prefix takes the first one's routes for it. The prefix may reach into that
    one's response, as at a fork, but never past another's prompt. So of the positions that a sequence scores, only the
    last of its prompt can get routes that were not sampled with it. The routes change in place, since they are most of
    a batch's bytes, so no two sequences may have one array.
    """
    shared, changed, decisions = list(group), 0, 0
    for run, length in _cheapest_runs([_common_length(*pair) for pair in itertools.pairwise(group)]):
        first = group[run[0]].routes
        for index in run:
            routes = group[index].routes
            if first is not None and routes is not None:
                decisions += length * routes.shape[1]
                if not np.array_equal(routes[:length], first[:length]):
                    changed += _count_different(routes[:length], first[:length])
                    routes[:length] = first[:length]
            shared[index] = replace(group[index], shared_length=length)
    return shared, changed / decisions if decisions else 0.0


def _count_different(routes: np.ndarray, other: np.ndarray) -> int:
    """For how many tokens and layers two routes name other experts, in whatever order."""
    columns, others = (np.ascontiguousarray(each.reshape(-1, each.shape[-1]).T) for each in (routes, other))
    return int(np.any([(column != others).all(0) for column in columns], axis=0).sum())


def _common_length(earlier: TokenSequence, later: TokenSequence) -> int:
    """How many of the later one's prompt tokens the earlier one also begins with."""
    most = min(earlier.input_length, len(later.prompt_ids))
    ids, prompt = earlier.first_ids(most), later.prompt_ids[:most]
    return most if ids == prompt else int(np.not_equal(ids, prompt).argmax())


def _cheapest_runs(common: list[int]) -> Iterator[tuple[range, int]]:
    """The runs of two or more neighbours that save the most tokens, each with the length of its prefix.

    Sequences i and i + 1 have `common[i]` tokens in common. The trainer shares only one level, so a run that takes in
    more sequences may have to make do with a shorter prefix.
    """
    if len(set(common)) == 1 and common[0]:  # the usual group, which has one prompt
        yield range(len(common) + 1), common[0]
        return
    count, lengths = len(common) + 1, np.array(common)
    saved = np.zeros(count + 1, np.int64)  # the most that can be saved among the first so many sequences
    last_runs = {}
    for stop in range(2, count + 1):
        prefixes = np.minimum.accumulate(lengths[stop - 2 :: -1])[::-1]  # by the run's start
        savings = saved[: stop - 1] + np.arange(stop - 1, 0, -1) * prefixes
        start = int(savings.argmax())
        saved[stop] = max(savings[start], saved[stop - 1])
        if saved[stop] > saved[stop - 1]:
            last_runs[stop] = range(start, stop), int(prefixes[start])
    stop = count
    while stop:
        if stop in last_runs:
            yield last_runs[stop]
            stop = last_runs[stop][0].start
        else:
            stop -= 1


def shared_prefix_runs(sequences: list[TokenSequence]) -> list[list[int]]:
    """The indices of each run of neighbouring sequences that can share a prefix."""
    runs: list[list[int]] = []
    for index, sequence in enumerate(sequences):
        if not (runs and sequence.has_prefix_of(sequences[index - 1])):
            runs.append([])
        runs[-1].append(index)
    return runs
