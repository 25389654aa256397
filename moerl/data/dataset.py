"""A job's checked data, and the order in which training draws from it.

The data lies on disk, so that memory does not grow with it and every process sees the rows that were hashed.
"""

import bisect
import itertools
import math
import pickle
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import numpy as np

from moerl.runtime.seeds import derive_seed


class Stream[T]:
    """An endless stream of shuffled epochs. A position names an item, so resuming needs one integer and no iterator."""

    def __init__(self, items: Sequence[T], seed: int) -> None:
        self._items = items
        self._seed = seed
        self._epoch = -1
        self._order = np.empty(0, dtype=np.int64)

    def __getitem__(self, position: int) -> T:
        epoch, offset = divmod(position, len(self._items))
        if epoch != self._epoch:
            generator = np.random.default_rng(derive_seed(self._seed, "epoch", epoch))
            self._epoch, self._order = epoch, generator.permutation(len(self._items))
        return self._items[self._order[offset]]


class Mixture[T]:
    """Streams interleaved in proportion to their weights, so that every batch has nearly the same shares."""

    def __init__(self, streams: list[Stream[T]], weights: list[float]) -> None:
        self._streams = streams
        exact = [Fraction(str(weight)) for weight in weights]
        self._shares = [weight / sum(exact[index:]) for index, weight in enumerate(exact)]

    def __getitem__(self, position: int) -> T:
        """The item at a position. Each stream takes its share of the positions that those before it left."""
        for stream, share in zip(self._streams, self._shares, strict=True):
            taken = math.floor(position * share)
            if math.floor((position + 1) * share) > taken:
                return stream[taken]
            position -= taken
        raise AssertionError("the last stream takes every position")


@dataclass(frozen=True)
class StoredSequence[T](Sequence[T]):
    """A sequence of pickled items in a file, each read when it is asked for."""

    path: Path
    offsets: array

    @classmethod
    def write(cls, path: Path, items: Iterable[T]) -> Self:
        offsets = array("q")
        with path.open("wb") as stream:
            for item in items:
                offsets.append(stream.tell())
                pickle.dump(item, stream)
        return cls(path, offsets)

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: Any) -> Any:
        with self.path.open("rb") as stream:
            stream.seek(self.offsets[index])
            return pickle.load(stream)


@dataclass(frozen=True)
class Dataset[T]:
    """A job's training sources and held-out sets, which the supervisor saves for the other processes."""

    train: list[Sequence[T]]
    """The training items of each source."""
    held_out: dict[str, Sequence[T]]
    """The held-out sets, by name."""
    weights: list[float] | None = None
    """Each training source's weight in the mixture. Without weights, the sources are shuffled together."""

    def stream(self, seed: int) -> Stream[T] | Mixture[T]:
        """The training items, in the order that `seed` gives."""
        if self.weights is None:
            return Stream(_Joined(self.train), seed)
        streams = [Stream(items, derive_seed(seed, "source", number)) for number, items in enumerate(self.train)]
        return Mixture(streams, self.weights)

    def epoch(self) -> int:
        """How many positions the `stream` takes to give every training item at least once."""
        if self.weights is None:
            return sum(map(len, self.train))
        rounds = max(len(items) / weight for items, weight in zip(self.train, self.weights, strict=True))
        return math.ceil(rounds * sum(self.weights))

    def held_out_stream(self, seed: int) -> Stream[T] | Mixture[T]:
        """The items of all held-out sets, shuffled. Training items stand in if none is held out."""
        return Stream(_Joined(list(self.held_out.values())), seed) if self.held_out else self.stream(seed)

    def save(self, path: Path) -> Path:
        path.write_bytes(pickle.dumps(self))
        return path

    @classmethod
    def load(cls, path: Path) -> Self:
        return pickle.loads(path.read_bytes())


class _Joined[T](Sequence[T]):
    """Several sequences as one, without a copy."""

    def __init__(self, parts: Sequence[Sequence[T]]) -> None:
        self._parts, self._starts = parts, [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]
