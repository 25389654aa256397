"""8-bit rounding for the in-process engine. It shows what the rounding costs, and saves neither time nor memory."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def _round(values: Tensor) -> Tensor:
    return values.clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn).to(values.dtype)


def round_weight(weight: Tensor) -> Tensor:
    """With one scale for each matrix."""
    scale = weight.abs().amax((-2, -1), keepdim=True).float().clamp(min=1e-30) / _LARGEST
    return _round(weight / scale) * scale


class RoundingCache(DynamicCache):
    """Unscaled, like vLLM's for a checkpoint that brings no scales."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return super().update(_round(keys), _round(values), *args, **kwargs)
