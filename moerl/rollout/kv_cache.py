"""The in-process engine's cache. transformers' own copies all of itself for every new token."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from moerl.rollout import fp8

_SPARE_TOKENS = 32


def new_cache(is_fp8: bool, most_tokens: int) -> Cache:
    return Cache(layer_class_to_replicate=partial(_Layer, is_fp8, most_tokens))


class _Layer(DynamicLayer):
    def __init__(self, is_fp8: bool, most_tokens: int) -> None:
        super().__init__()
        self._is_fp8, self._most_tokens, self._length = is_fp8, most_tokens, 0
        self._rooms: list[Tensor] = []
        """For the keys and the values, each [rows, heads, tokens, head_dim]."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        new = [fp8.round_unscaled(own) if self._is_fp8 else own for own in (keys, values)]
        start, self._length = self._length, self._length + keys.shape[2]
        if not self._rooms:
            self._rooms, self.is_initialized = new, True
            return tuple(new)
        if self._length > self._rooms[0].shape[2]:
            size = min(self._length + _SPARE_TOKENS, self._most_tokens)
            self._rooms = [F.pad(room, (0, 0, 0, size - room.shape[2])) for room in self._rooms]
        for room, own in zip(self._rooms, new, strict=True):
            room[:, :, start : self._length] = own
        return tuple(room[:, :, : self._length] for room in self._rooms)

    def get_seq_length(self) -> int:
        return self._length

    def batch_select_indices(self, indices: Tensor) -> None:
        self._rooms = [room.index_select(0, indices) for room in self._rooms]
