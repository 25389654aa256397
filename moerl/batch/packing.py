"""Packing: sequences as the tensors of a forward pass, and the totals of their update."""

import itertools
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from moerl.batch.kept_sets import KeptSets
from moerl.batch.sequences import TokenSequence, shared_prefix_runs

_Span = tuple[int, int, int]
"""The sequence whose tokens an attention span has, and where they start and stop in it."""


@dataclass(frozen=True)
class Stacked:
    """An array in host memory that is still in parts, which are views of other arrays and of one dtype."""

    parts: tuple[np.ndarray, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(map(len, self.parts)), *self.parts[0].shape[1:]

    def joined(self) -> Tensor:
        return torch.from_numpy(np.concatenate(self.parts) if len(self.parts) > 1 else self.parts[0])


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
    stacked_routes: Stacked | None
    """`routes`, as views of the sequences' own. They are most of a batch's bytes, so packing does not copy them."""
    scored: Tensor
    """[R], the input positions that predict a response token."""
    targets: Tensor
    """[R], those tokens."""
    sequence: Tensor
    """[R], the sequence that each belongs to."""
    sampler_logprobs: Tensor | None
    """[R]"""
    stacked_kept_sets: tuple[Stacked, Stacked] | None
    """The sizes and ids of `kept_sets`, as views of the sequences' own."""
    sampler_top_ids: Tensor | None
    """[R, k]"""
    sampler_top_logprobs: Tensor | None
    """[R, k]"""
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
        ids = [_as_array(sequence.prompt_ids + sequence.response_ids) for sequence in sequences] or [_as_array([0, 0])]
        scored = np.flatnonzero(np.concatenate([sequence.is_scored for sequence in sequences] or [np.zeros(0)]))
        reader, reads = np.repeat(np.arange(len(lengths)), lengths), np.arange(sum(lengths))
        spans, continuations = [(index, 0, length) for index, length in enumerate(lengths)], list[int]()
        if share_prompts and sequences:
            positions = reads - (np.cumsum(lengths) - lengths)[reader]
            spans, continuations, reads = _share_prompts(sequences, reader, positions)
        return cls(
            lengths=tuple(stop - start for _, start, stop in spans),
            continuations=tuple(continuations),
            reads=_long(reads),
            reader=_long(reader),
            tokens=_long(np.concatenate([ids[index][start:stop] for index, start, stop in spans])),
            positions=_long(np.concatenate([np.arange(start, stop) for _, start, stop in spans])),
            stacked_routes=_stack(_all_or_none([sequence.routes for sequence in sequences]), spans),
            scored=_long(reads[scored]),
            targets=_long(np.concatenate([each[1:] for each in ids])[scored]),
            sequence=_long(np.repeat(np.arange(len(sequences)), response_lengths)),
            sampler_logprobs=_concatenate([sequence.sampler_logprobs for sequence in sequences]),
            stacked_kept_sets=_stack_sets(_all_or_none([sequence.kept_sets for sequence in sequences])),
            sampler_top_ids=_concatenate([sequence.sampler_top_ids for sequence in sequences]),
            sampler_top_logprobs=_concatenate([sequence.sampler_top_logprobs for sequence in sequences]),
            teacher_ids=_concatenate([sequence.teacher_ids for sequence in sequences]),
            teacher_logprobs=_concatenate([sequence.teacher_logprobs for sequence in sequences]),
            prefix_lengths=_long([sequence.prefix_length for sequence in sequences]),
            advantages=torch.tensor([sequence.advantage for sequence in sequences], dtype=torch.float32),
            response_lengths=_long(response_lengths),
            slots=_long(np.arange(len(sequences)) if slots is None else slots),
        )

    @property
    def routes(self) -> Tensor | None:
        """[T, L, K], the sampler's experts. They stay in host memory, wherever the rest is."""
        return None if self.stacked_routes is None else self.stacked_routes.joined()

    @property
    def kept_sets(self) -> KeptSets | None:
        """What top-p and top-k kept at each of the R tokens. They stay in host memory too."""
        if self.stacked_kept_sets is None:
            return None
        return KeptSets(*(stacked.joined().numpy() for stacked in self.stacked_kept_sets))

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
) -> tuple[list[_Span], list[int], np.ndarray]:
    """A micro-batch's attention spans, `continuations` and `reads`."""
    prompts = np.array([sequence.prefix_length for sequence in sequences])
    responses = np.array([sequence.input_length for sequence in sequences]) - prompts
    runs = sorted(shared_prefix_runs(sequences), key=lambda run: not responses[run].any())
    order = list(itertools.chain(*runs))
    lengths = np.concatenate([prompts[[run[0] for run in runs]], responses[order]])
    starts = lengths.cumsum() - lengths
    prompt_starts, response_starts = np.empty_like(prompts), np.empty_like(prompts)
    prompt_starts[order] = starts[: len(runs)].repeat([len(run) for run in runs])
    response_starts[order] = starts[len(runs) :]
    shifts = np.where(positions < prompts[reader], prompt_starts[reader], (response_starts - prompts)[reader])
    spans = [(run[0], 0, sequences[run[0]].prefix_length) for run in runs]
    spans += [(index, int(prompts[index]), sequences[index].input_length) for index in order if responses[index]]
    return spans, [int(responses[run].sum()) for run in runs], positions + shifts


def _tensors_on(record: Any, device: torch.device) -> dict[str, Any]:
    def moved(values: Tensor) -> Tensor:
        if values.is_cpu and torch.device(device).type == "cuda":
            values = values.pin_memory()  # from torch's cache, so that the copy is left to the GPU
        return values.to(device, non_blocking=True)

    held = {field.name: getattr(record, field.name) for field in fields(record)}
    return {name: moved(values) for name, values in held.items() if torch.is_tensor(values)}


def _long(values: list[int] | np.ndarray) -> Tensor:
    return torch.from_numpy(np.asarray(values, dtype=np.int64))


def _as_array(ids: list[int]) -> np.ndarray:
    return np.fromiter(ids, np.int64, len(ids))


def _all_or_none[T](arrays: list[T | None]) -> list[T]:
    present = [array for array in arrays if array is not None]
    assert len(present) in (0, len(arrays)), "either every sequence of a batch has these, or none"
    return present


def _concatenate(arrays: list[np.ndarray | None]) -> Tensor | None:
    return torch.from_numpy(np.concatenate(present)) if (present := _all_or_none(arrays)) else None


def _stack_sets(sets: list[KeptSets]) -> tuple[Stacked, Stacked] | None:
    return (Stacked(tuple(each.sizes for each in sets)), Stacked(tuple(each.ids for each in sets))) if sets else None


def _stack(arrays: list[np.ndarray], spans: list[_Span]) -> Stacked | None:
    if not arrays:
        return None
    dtype = np.result_type(*{array.dtype for array in arrays})
    return Stacked(tuple(np.ascontiguousarray(arrays[index][start:stop], dtype) for index, start, stop in spans))
