"""Kept sets: the tokens that top-p and top-k left the sampler to choose from. vLLM calls them sampling masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class KeptSets:
    """The kept set of each of R sampled tokens, end to end. Most have one member and a few have hundreds."""

    sizes: np.ndarray
    """[R], int32"""
    ids: np.ndarray
    """[the sum of `sizes`], int32"""

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        return cls(np.concatenate([part.sizes for part in parts]), np.concatenate([part.ids for part in parts]))

    def __getitem__(self, tokens: slice) -> "KeptSets":
        """A view of the sets of a run of tokens."""
        sizes, start = self.sizes[tokens], self.sizes[: tokens.start or 0].sum()
        return KeptSets(sizes, self.ids[start : start + sizes.sum()])

    @property
    def rows(self) -> np.ndarray:
        """For each of `ids`, the token whose set it is in."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def mask(self, vocab: int) -> np.ndarray:
        """[R, vocab], whether each token was kept. It is large, so it is only for checks on a few tokens."""
        mask = np.zeros((len(self.sizes), vocab), bool)
        mask[self.rows, self.ids] = True
        return mask
