"""Router noise as a hash of whose token it is, so that every pass, recomputation and layout sees the same."""

import torch
from torch import Tensor

from moerl.data.batch import MicroBatch, Outline

# SplitMix64's constants, as signed integers.
_STRIDE, _FIRST, _SECOND = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class Jitter:
    def __init__(self, batch: MicroBatch, whole: Outline, seed: int, hidden: int, std: float) -> None:
        """`seed` is the update's own."""
        sequence = torch.empty_like(batch.tokens).scatter_(0, batch.reads, batch.reader)  # any one that reads it
        in_prompt = batch.positions < batch.prompt_lengths[sequence]
        # A group's members get the same noise on their prompt, which so stays one and the same computation.
        owners = torch.where(in_prompt, 2 * whole.groups[batch.slots][sequence], 2 * batch.slots[sequence] + 1)
        self._keys = _hash(_hash(seed, owners), batch.positions)
        self._hidden, self._std = hidden, std

    def __call__(self, layer: int) -> Tensor:
        """[T, hidden]. One hash gives four 16-bit uniform draws."""
        words = self._hidden // 4
        counters = torch.arange(layer * words, (layer + 1) * words, device=self._keys.device)
        draws = _hash(self._keys[:, None], counters).view(torch.int16)
        return draws.float().add_(0.5).div_(2**15).erfinv_().mul_(2**0.5 * self._std)


def _hash(key: Tensor | int, counter: Tensor) -> Tensor:
    def fold(bits: Tensor, shift: int) -> Tensor:
        return bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))  # the mask undoes the sign's extension

    return fold(fold(fold((counter + 1) * _STRIDE + key, 30) * _FIRST, 27) * _SECOND, 31)
