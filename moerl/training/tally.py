"""Figures that build up over micro-batches and ranks."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from moerl.backend import parallel
from moerl.data.batch import Sequence, Share
from moerl.training.packing import divide_update


class Tally:
    """Values stay on the device until `over_ranks`. A rank that saw no tokens may lack any of the names."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.peaks: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()

    def add(self, name: str, value: Tensor) -> None:
        _fold(self.sums, name, value.detach().double(), torch.add)

    def average(self, name: str, values: Tensor) -> None:
        self.add(name, values.detach().double().sum())
        self._counts[name] += values.numel()

    def peak(self, name: str, value: Tensor) -> None:
        _fold(self.peaks, name, value.detach(), torch.maximum)

    def means(self) -> dict[str, float]:
        return {name: self.sums[name].item() / count for name, count in self._counts.items()}

    def over_ranks(self) -> "Tally":
        on_host = [{name: value.cpu() for name, value in own.items()} for own in (self.sums, self.peaks)]
        merged = Tally()
        # Tensor-parallel ranks repeat each other. Pipeline stages do not.
        for sums, peaks, counts in parallel.from_all((on_host[0], on_host[1], self._counts))[
            :: parallel.layout().tensor
        ]:
            for name, value in sums.items():
                merged.add(name, value)
            for name, value in peaks.items():
                merged.peak(name, value)
            merged._counts.update(counts)
        return merged


def _fold(values: dict[str, Tensor], name: str, value: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> None:
    values[name] = combine(values[name], value) if name in values else value


def own_share(sequences: list[Sequence], max_tokens: int, share_prompts: bool = False) -> Share:
    """This rank's part of sequences that every rank has, on its device."""
    shares = divide_update(sequences, parallel.layout().data, max_tokens, share_prompts)
    return shares[parallel.data_rank()].to(parallel.device())


def assemble(share: Share, values: list[Tensor]) -> Tensor:
    """From [R, ...] for each of this rank's micro-batches to the whole update's [M, ...], on every rank."""
    dtype = torch.promote_types(values[0].dtype, torch.int32)  # no collective takes 16-bit integers
    whole = values[0].new_zeros(share.whole.response_tokens, *values[0].shape[1:], dtype=dtype)
    for batch, own in zip(share.micro_batches, values, strict=True):
        whole[share.whole.rows(batch)] = own.to(dtype)
    return parallel.total(whole) if whole.numel() else whole
