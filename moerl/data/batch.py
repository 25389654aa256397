"""Sequences to train on, and their packed form.

Shapes: T input tokens, R response tokens, S sequences, L layers, K experts per token.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Sequence:
    prompt_ids: list[int]
    response_ids: list[int]
    advantage: float = 0.0
    sampler_logprobs: np.ndarray | None = None
    """[R]"""
    routes: np.ndarray | None = None
    """[T, L, K]"""

    @property
    def input_length(self) -> int:
        """The last token is predicted but never read, so it has no route and no place in the input."""
        return len(self.prompt_ids) + len(self.response_ids) - 1


@dataclass(frozen=True)
class MicroBatch:
    """Sequences laid end to end, with no padding."""

    lengths: tuple[int, ...]
    """Input tokens of each attention span."""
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
    advantages: Tensor
    """[S]"""
    response_lengths: Tensor
    """[S]"""

    @classmethod
    def pack(cls, sequences: list[Sequence]) -> Self:
        """With no sequences this is a filler: one token that is never scored, so a rank can join the collectives."""
        lengths = [sequence.input_length for sequence in sequences] or [1]
        response_lengths = np.array([len(sequence.response_ids) for sequence in sequences], dtype=np.int64)
        inputs = [token for sequence in sequences for token in sequence.prompt_ids + sequence.response_ids[:-1]]
        positions = np.arange(sum(lengths)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        first_scored = [len(sequence.prompt_ids) - 1 for sequence in sequences] or [1]
        return cls(
            lengths=tuple(lengths),
            tokens=_long(inputs or [0]),
            positions=_long(positions),
            routes=_concatenate([sequence.routes for sequence in sequences]),
            scored=_long(np.flatnonzero(positions >= np.repeat(first_scored, lengths))),
            targets=_long([token for sequence in sequences for token in sequence.response_ids]),
            sequence=_long(np.repeat(np.arange(len(sequences)), response_lengths)),
            sampler_logprobs=_concatenate([sequence.sampler_logprobs for sequence in sequences]),
            advantages=torch.tensor([sequence.advantage for sequence in sequences], dtype=torch.float32),
            response_lengths=_long(response_lengths),
        )

    @property
    def is_filler(self) -> bool:
        return len(self.advantages) == 0

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """[R] -> [S]"""
        return values.new_zeros(len(self.advantages)).index_add(0, self.sequence, values)

    def to(self, device: torch.device) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved: dict[str, Any] = {name: value.to(device) for name, value in values.items() if torch.is_tensor(value)}
        return replace(self, **moved)


@dataclass(frozen=True)
class Share:
    """One rank's part of one update."""

    micro_batches: list[MicroBatch]
    total_sequences: int
    """Over all ranks, like `total_response_tokens`: the loss's denominators."""
    total_response_tokens: int


def _long(values: list[int] | np.ndarray) -> Tensor:
    return torch.from_numpy(np.asarray(values, dtype=np.int64))


def _concatenate(arrays: list[np.ndarray | None]) -> Tensor | None:
    present = [array for array in arrays if array is not None]
    assert len(present) in (0, len(arrays)), "either every sequence of a batch was sampled, or none"
    return torch.from_numpy(np.concatenate(present)) if present else None
