"""The order of training problems."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from moerl.seeds import derive_seed


class Stream[T]:
    """Endless shuffled epochs. A position names an item, so resuming needs one integer and no iterator."""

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
        self._streams, exact = streams, [Fraction(str(weight)) for weight in weights]
        self._shares = [weight / sum(exact[index:]) for index, weight in enumerate(exact)]

    def __getitem__(self, position: int) -> T:
        """Each stream takes its share of the positions that those before it left."""
        for stream, share in zip(self._streams, self._shares, strict=True):
            taken = math.floor(position * share)
            if math.floor((position + 1) * share) > taken:
                return stream[taken]
            position -= taken
        raise AssertionError("the last stream takes every position")
