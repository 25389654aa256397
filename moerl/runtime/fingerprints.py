"""A few numbers that identify a tensor in any process, however its kernel has padded, fused or reordered it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

Fingerprints = dict[str, list[float]]
"""By tensor, its sum of squares; or each expert's, if it holds several."""

_BLOCK_ELEMENTS = 2**22
_JOINED = "fused_qkv_a_proj"


def fingerprints(tensors: Iterable[tuple[str, Tensor]], read: Callable[[Tensor], Tensor] | None = None) -> Fingerprints:
    """Of the tensors, or of what `read` makes of their rows."""
    return {name: _fingerprint(read or torch.detach, tensor) for name, tensor in tensors}


def served_fingerprints(parameters: Mapping[str, Tensor], config: Any, dtype: torch.dtype) -> Fingerprints:
    """Of a vLLM model. An 8-bit matrix counts as the values in `dtype` that it stands for."""

    def scaled(rows: Tensor, scales: Tensor | None = None) -> Tensor:
        return rows if scales is None else (rows.float() * scales).to(dtype)

    held = {}
    for name, tensor in parameters.items():
        parts = [tensor]
        if tensor.dtype == torch.float8_e4m3fn:  # a linear layer's is kept transposed, and the experts' are not
            parts = [tensor.T if tensor.ndim == 2 else tensor, parameters[f"{name}_scale"]]
        if name.endswith(f".{_JOINED}.weight"):  # on a GPU, vLLM joins two matrices that the trainer keeps apart
            rank = config.q_lora_rank
            for own, rows in (("q_a_proj", slice(rank)), ("kv_a_proj_with_mqa", slice(rank, None))):
                held[name.replace(_JOINED, own)] = _fingerprint(scaled, *(part[rows] for part in parts))
        elif not name.endswith("weight_scale"):
            held[name] = _fingerprint(scaled, *parts)
    return held


def combine_shards(by_rank: list[Fingerprints]) -> Fingerprints:
    """Tensor-parallel ranks hold either copies of a tensor, which agree exactly, or parts, which add up."""
    combined = {}
    for name, first in by_rank[0].items():
        parts = [own[name] for own in by_rank]
        is_copied = all(part == first for part in parts)
        combined[name] = first if is_copied else [sum(values) for values in zip(*parts, strict=True)]
    return combined


@torch.no_grad()
def _fingerprint(read: Callable[..., Tensor], *tensors: Tensor) -> list[float]:
    """`read` gets the same few rows of each tensor at a time, since the GPU may be nearly full."""

    def sum_of_squares(matrices: Iterable[Tensor]) -> Tensor:
        rows = [torch.atleast_2d(matrix).flatten(0, -2) for matrix in matrices]
        count = max(1, _BLOCK_ELEMENTS // max(1, rows[0].shape[1]))
        blocks = zip(*(own.split(count) for own in rows), strict=True)
        return torch.stack([read(*block).double().square().sum() for block in blocks]).sum()

    by_expert = zip(*tensors, strict=True) if tensors[0].ndim > 2 else [tensors]
    return torch.stack([sum_of_squares(matrices) for matrices in by_expert]).tolist()
