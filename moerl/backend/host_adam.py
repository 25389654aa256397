"""AdamW in host memory. While the CPU steps one piece of the weights, the next one's gradient is on its way."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moerl.backend import parallel, pinned
from moerl.backend.ops import plain

PIECE_ELEMENTS = 2**24


class AdamWork(NamedTuple):
    """The arguments of `plain.adamw`. The first two are on the GPU."""

    values: Tensor
    gradient: Tensor
    master: Tensor
    mean: Tensor
    square: Tensor
    step: plain.AdamStep


class HostAdam:
    def __init__(self, longest: int) -> None:
        """`longest` is the most elements of any tensor that it will step."""
        self._size = min(longest, PIECE_ELEMENTS)
        # Pieces use the two rows in turn. A row of `_values` is wide enough for any dtype.
        self._gradients, self._values = pinned.empty([2, 2, self._size], torch.float32)

    def step(self, work: Iterable[AdamWork]) -> None:
        pieces = [
            AdamWork._make((*tensors, whole.step))
            for whole in work
            for tensors in zip(*(tensor.split(self._size) for tensor in whole[:5]), strict=True)
        ]
        arrivals = [self._fetch(pieces[0], 0)] if pieces else []
        for number, piece in enumerate(pieces):
            if number + 1 < len(pieces):
                arrivals.append(self._fetch(pieces[number + 1], (number + 1) % 2))
            # The stream keeps its order, so by now this row's earlier values have left too.
            arrivals[number].synchronize()
            row, size = number % 2, len(piece.master)
            values, gradient = self._values[row].view(piece.values.dtype)[:size], self._gradients[row, :size]
            plain.adamw(values, gradient, piece.master, piece.mean, piece.square, piece.step._replace(clipping=1.0))
            piece.values.copy_(values, non_blocking=True)

    def _fetch(self, piece: AdamWork, row: int) -> Any:
        """Returns the event of the clipped gradient's arrival."""
        if piece.step.clipping < 1:
            piece.gradient.mul_(piece.step.clipping)
        self._gradients[row, : len(piece.gradient)].copy_(piece.gradient, non_blocking=True)
        arrival = torch.get_device_module(parallel.device()).Event()
        arrival.record()
        return arrival
