"""Batches: from a step's sequences to each rank's packed micro-batches.

The collector makes a `TokenSequence` of each segment of an episode, and most episodes have one. `share_prefixes` marks
what a group's sequences can compute together. `divide_step` splits the groups into updates, each update into a
`RankBatch` for each data-parallel rank, and that into `MicroBatch`es.

Shapes: T input tokens, R response tokens, S sequences, L layers with experts, E experts, K experts per token. A whole
update has B episodes, N sequences and M response tokens. U is T with a shared prefix counted once for each sequence.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from moerl.errors import RunError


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

    @property
    def input_ids(self) -> list[int]:
        return self.prompt_ids + self.response_ids[:-1]

    @property
    def prefix_length(self) -> int:
        """The input tokens that may be computed once for several sequences. As a rule they are the prompt."""
        return self.shared_length or len(self.prompt_ids)

    def has_prefix_of(self, other: "TokenSequence") -> bool:
        """Whether one computation of the prefix serves both. They must be of one group, which has one router jitter."""
        length = self.prefix_length
        if self.group != other.group or self.input_ids[:length] != other.input_ids[: other.prefix_length]:
            return False
        if self.routes is None or other.routes is None:
            return self.routes is other.routes
        return np.array_equal(self.routes[:length], other.routes[:length])


def share_prefixes(group: list[TokenSequence]) -> tuple[list[TokenSequence], float]:
    """A group with its shared prefixes marked, and the share of their routing decisions that sharing changed.

    Each run of neighbours that shares a prefix takes the first one's routes for it. The prefix may reach into that
    one's response, as at a fork, but never past another's prompt. So of the positions that a sequence scores, only the
    last of its prompt can get routes that were not sampled with it.
    """
    shared, changed, decisions = list(group), 0, 0
    for run, length in _cheapest_runs([_common_length(*pair) for pair in itertools.pairwise(group)]):
        first = group[run[0]].routes
        for index in run:
            routes = group[index].routes
            if first is not None and routes is not None:
                differs = (np.sort(routes[:length]) != np.sort(first[:length])).any(-1)
                changed, decisions = changed + int(differs.sum()), decisions + differs.size
                routes = np.concatenate([first[:length], routes[length:]])
            shared[index] = replace(group[index], routes=routes, shared_length=length)
    return shared, changed / decisions if decisions else 0.0


def _common_length(earlier: TokenSequence, later: TokenSequence) -> int:
    """How many of the later one's prompt tokens the earlier one also begins with."""
    most = min(earlier.input_length, len(later.prompt_ids))
    differs = np.not_equal(earlier.input_ids[:most], later.prompt_ids[:most])
    return int(differs.argmax()) if differs.any() else most


def _cheapest_runs(common: list[int]) -> Iterator[tuple[range, int]]:
    """The runs of two or more neighbours that save the most tokens, each with the length of its prefix.

    Sequences i and i + 1 have `common[i]` tokens in common. The trainer shares only one level, so a run that takes in
    more sequences may have to make do with a shorter prefix.
    """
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


def shared_prompt_groups(sequences: list[TokenSequence]) -> list[list[int]]:
    """The indices of each run of neighbouring sequences that can share a prefix."""
    runs: list[list[int]] = []
    for index, sequence in enumerate(sequences):
        if not (runs and sequence.has_prefix_of(sequences[index - 1])):
            runs.append([])
        runs[-1].append(index)
    return runs


@dataclass(frozen=True)
class MicroBatch:
    """The sequences of one forward pass, packed end to end with no padding. Shared prompts come first, once each.

    A shared prompt here is a sequence's whole prefix, and its response is the rest. Either can have scored tokens.
    """

    lengths: tuple[int, ...]
    """Input tokens of each attention span: a whole sequence, a shared prompt, or a response to one."""
    continuations: tuple[int, ...]
    """For each shared prompt, the input tokens of all responses to it. Those with none come last."""
    reads: Tensor
    """[U], each sequence's input tokens in turn, as places among the T. Router terms and statistics count these."""
    reader: Tensor
    """[U], the sequence that reads each of those."""
    tokens: Tensor
    """[T]"""
    positions: Tensor
    """[T], each token's place in its own sequence."""
    routes: Tensor | None
    """[T, L, K], the sampler's experts."""
    scored: Tensor
    """[R], the input positions that predict a response token."""
    targets: Tensor
    """[R], those tokens."""
    sequence: Tensor
    """[R], the sequence that each belongs to."""
    sampler_logprobs: Tensor | None
    """[R]"""
    teacher_ids: Tensor | None
    """[R, k]"""
    teacher_logprobs: Tensor | None
    """[R, k]"""
    advantages: Tensor
    """[S]"""
    prefix_lengths: Tensor
    """[S]"""
    response_lengths: Tensor
    """[S]"""
    slots: Tensor
    """[S], each sequence's place in its update, which no layout changes."""

    @classmethod
    def pack(cls, sequences: list[TokenSequence], slots: list[int] | None = None, share_prompts: bool = False) -> Self:
        """Pack these. With none, it makes a filler: one unscored token, with which a rank joins the collectives."""
        lengths = [sequence.input_length for sequence in sequences] or [1]
        response_lengths = np.array([sequence.scored_length for sequence in sequences], dtype=np.int64)
        inputs = [token for sequence in sequences for token in sequence.input_ids]
        following = [token for sequence in sequences for token in sequence.prompt_ids[1:] + sequence.response_ids]
        scored = np.flatnonzero(np.concatenate([sequence.is_scored for sequence in sequences] or [np.zeros(0)]))
        reader, reads = np.repeat(np.arange(len(lengths)), lengths), np.arange(sum(lengths))
        positions = reads - (np.cumsum(lengths) - lengths)[reader]
        continuations: list[int] = []
        if share_prompts and sequences:
            lengths, continuations, reads = _share_prompts(sequences, reader, positions)
        kept = _long(np.unique(reads, return_index=True)[1])
        routes = _concatenate([sequence.routes for sequence in sequences])
        return cls(
            lengths=tuple(lengths),
            continuations=tuple(continuations),
            reads=_long(reads),
            reader=_long(reader),
            tokens=_long(inputs or [0])[kept],
            positions=_long(positions)[kept],
            routes=None if routes is None else routes[kept],
            scored=_long(reads[scored]),
            targets=_long(following)[scored],
            sequence=_long(np.repeat(np.arange(len(sequences)), response_lengths)),
            sampler_logprobs=_concatenate([sequence.sampler_logprobs for sequence in sequences]),
            teacher_ids=_concatenate([sequence.teacher_ids for sequence in sequences]),
            teacher_logprobs=_concatenate([sequence.teacher_logprobs for sequence in sequences]),
            prefix_lengths=_long([sequence.prefix_length for sequence in sequences]),
            advantages=torch.tensor([sequence.advantage for sequence in sequences], dtype=torch.float32),
            response_lengths=_long(response_lengths),
            slots=_long(np.arange(len(sequences)) if slots is None else slots),
        )

    @property
    def is_filler(self) -> bool:
        return len(self.advantages) == 0

    @property
    def parents(self) -> tuple[int, ...]:
        """For each span, the shared prompt that it continues, or -1."""
        prompts = len(self.continuations) or len(self.lengths)
        owners = np.searchsorted(np.cumsum(self.continuations), np.cumsum(self.lengths[prompts:]))
        return (-1,) * prompts + tuple(owners.tolist())

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """[R] -> [S]"""
        return values.new_zeros(len(self.advantages)).index_add(0, self.sequence, values)

    def to(self, device: torch.device) -> Self:
        return replace(self, **_tensors_on(self, device))


@dataclass(frozen=True)
class UpdateTotals:
    """The sizes and rewards of a whole update, over all ranks. Every loss takes its denominators from here."""

    groups: Tensor
    """[B]"""
    rewards: Tensor
    """[B]"""
    episode: Tensor
    """[N], the episode that each sequence is a segment of."""
    response_lengths: Tensor
    """[N]"""
    episode_response_tokens: Tensor
    """[N], the response tokens of all segments of each sequence's episode."""
    episode_input_tokens: Tensor
    """[N], and their input tokens."""
    response_tokens: int
    input_tokens: int

    @classmethod
    def of(cls, sequences: list[TokenSequence]) -> Self:
        lengths = [sequence.scored_length for sequence in sequences]
        input_lengths = [sequence.input_length for sequence in sequences]
        firsts = [sequence for sequence in sequences if not sequence.is_segment]
        episode = np.cumsum([not sequence.is_segment for sequence in sequences], dtype=np.int64) - 1
        return cls(
            groups=_long([sequence.group for sequence in firsts]),
            rewards=torch.tensor([sequence.reward for sequence in firsts], dtype=torch.float64),
            episode=_long(episode),
            response_lengths=_long(lengths),
            episode_response_tokens=_long(np.bincount(episode, lengths)[episode]),
            episode_input_tokens=_long(np.bincount(episode, input_lengths)[episode]),
            response_tokens=sum(lengths),
            input_tokens=sum(input_lengths),
        )

    @property
    def episodes(self) -> int:
        return len(self.groups)

    @property
    def sequences(self) -> int:
        return len(self.episode)

    def rows(self, batch: MicroBatch) -> Tensor:
        """[R], where `batch`'s response tokens lie among the update's M."""
        shifts = self.response_lengths.cumsum(0)[batch.slots] - batch.response_lengths.cumsum(0)
        return torch.arange(len(batch.targets), device=shifts.device) + shifts[batch.sequence]


@dataclass(frozen=True)
class RankBatch:
    """One data-parallel rank's micro-batches for one update."""

    micro_batches: list[MicroBatch]
    totals: UpdateTotals

    def to(self, device: torch.device) -> "RankBatch":
        batches = [batch.to(device) for batch in self.micro_batches]
        return RankBatch(batches, replace(self.totals, **_tensors_on(self.totals, device)))


def _share_prompts(
    sequences: list[TokenSequence], reader: np.ndarray, positions: np.ndarray
) -> tuple[list[int], list[int], np.ndarray]:
    """A micro-batch's `lengths`, `continuations` and `reads`."""
    prompts = np.array([sequence.prefix_length for sequence in sequences])
    responses = np.array([sequence.input_length for sequence in sequences]) - prompts
    runs = sorted(shared_prompt_groups(sequences), key=lambda run: not responses[run].any())
    order = list(itertools.chain(*runs))
    lengths = np.concatenate([prompts[[run[0] for run in runs]], responses[order]])
    starts = lengths.cumsum() - lengths
    prompt_starts, response_starts = np.empty_like(prompts), np.empty_like(prompts)
    prompt_starts[order] = starts[: len(runs)].repeat([len(run) for run in runs])
    response_starts[order] = starts[len(runs) :]
    shifts = np.where(positions < prompts[reader], prompt_starts[reader], (response_starts - prompts)[reader])
    return lengths[lengths > 0].tolist(), [int(responses[run].sum()) for run in runs], positions + shifts


def _tensors_on(record: Any, device: torch.device) -> dict[str, Any]:
    def moved(values: Tensor) -> Tensor:
        if values.is_cpu and torch.device(device).type == "cuda":
            values = values.pin_memory()  # from torch's cache, so that the copy is left to the GPU
        return values.to(device, non_blocking=True)

    held = {field.name: getattr(record, field.name) for field in fields(record)}
    return {name: moved(values) for name, values in held.items() if torch.is_tensor(values)}


def _long(values: list[int] | np.ndarray) -> Tensor:
    return torch.from_numpy(np.asarray(values, dtype=np.int64))


def _concatenate(arrays: list[np.ndarray | None]) -> Tensor | None:
    present = [array for array in arrays if array is not None]
    assert len(present) in (0, len(arrays)), "either every sequence of a batch has these, or none"
    return torch.from_numpy(np.concatenate(present)) if present else None


def divide_step(
    groups: list[list[TokenSequence]],
    updates: int,
    ranks: int,
    max_tokens: int,
    share_prompts: bool = False,
    skip_tied: bool = False,
) -> list[list[RankBatch]]:
    """Rank batches by rank, then by update. Which groups make an update does not depend on the layout."""
    parts = [list(itertools.chain(*part)) for part in itertools.batched(groups, len(groups) // updates)]
    if not all(parts):
        raise RunError(
            f"An update has nothing to train on: no episode of its {len(groups) // updates} problems got a reply from "
            "the model. Check that environment.agent calls `episode.base_url`, and look for faults in the rollouts."
        )
    by_update = [divide_update(part, ranks, max_tokens, share_prompts, skip_tied) for part in parts]
    return [list(rank_batches) for rank_batches in zip(*by_update, strict=True)]


def divide_update(
    sequences: list[TokenSequence], ranks: int, max_tokens: int, share_prompts: bool = False, skip_tied: bool = False
) -> list[RankBatch]:
    """One `RankBatch` for each rank.

    All have as many micro-batches, or the experts' all-to-alls would not pair up. Skipped sequences stay in the totals,
    and so in every denominator.
    """
    slots = _worth_computing(sequences) if skip_tied else list(range(len(sequences)))
    pieces = [[slot] for slot in slots]
    if share_prompts:
        prompt_groups = [
            [slots[index] for index in run] for run in shared_prompt_groups([sequences[slot] for slot in slots])
        ]
        even = math.ceil(sum(_tokens(sequences, group) for group in prompt_groups) / ranks)
        pieces = [piece for group in prompt_groups for piece in _cut(sequences, group, min(even, max_tokens))]
    bins = balanced_bins([_tokens(sequences, piece) for piece in pieces], ranks, max_tokens)
    by_batch = [sorted(slot for index in indices for slot in pieces[index]) for indices in bins]
    batches = [MicroBatch.pack([sequences[slot] for slot in part], part, share_prompts) for part in by_batch]
    totals = UpdateTotals.of(sequences)
    return [RankBatch(batches[rank::ranks], totals) for rank in range(ranks)]


def _worth_computing(sequences: list[TokenSequence]) -> list[int]:
    """The sequences with an advantage, or else the first group, so that the update still measures the policy."""
    slots = [slot for slot, sequence in enumerate(sequences) if sequence.advantage]
    return slots or [slot for slot, sequence in enumerate(sequences) if sequence.group == sequences[0].group]


def _tokens(sequences: list[TokenSequence], group: list[int]) -> int:
    return sum(sequences[slot].input_length for slot in group) - (len(group) - 1) * sequences[group[0]].prefix_length


def _cut(sequences: list[TokenSequence], group: list[int], most_tokens: int) -> Iterator[list[int]]:
    """A shared-prompt group in pieces. Each computes the prompt again, so cut only to fit or to occupy every rank."""
    piece = group[:1]
    for slot in group[1:]:
        if _tokens(sequences, [*piece, slot]) > most_tokens:
            yield piece
            piece = []
        piece.append(slot)
    yield piece


def balanced_bins(lengths: list[int], multiple: int, capacity: int) -> list[list[int]]:
    """Indices in a multiple of `multiple` bins, evenly filled and fullest first, so that neighbours take as long."""
    assert max(lengths) <= capacity, "overlong sequences are refused at start-up"
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    for count in itertools.count(multiple * math.ceil(sum(lengths) / (multiple * capacity)), multiple):
        bins: list[list[int]] = [[] for _ in range(count)]
        loads = [(0, number) for number in range(count)]
        for index in longest_first:
            load, emptiest = loads[0]
            bins[emptiest].append(index)
            heapq.heapreplace(loads, (load + lengths[index], emptiest))
        if max(loads)[0] <= capacity:
            break
    return [bins[number] for _, number in sorted(loads, reverse=True)]
