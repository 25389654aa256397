"""8-bit rounding for the in-process engine. It shows what the rounding costs, and saves neither time nor memory."""

import torch
from torch import Tensor

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def round_unscaled(values: Tensor) -> Tensor:
    """As vLLM rounds its cache, for a checkpoint that brings no scales."""
    return values.clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn).to(values.dtype)


def round_weight(weight: Tensor) -> Tensor:
    """With one scale for each matrix."""
    scale = weight.abs().amax((-2, -1), keepdim=True).float().clamp(min=1e-30) / _LARGEST
    return round_unscaled(weight / scale) * scale
