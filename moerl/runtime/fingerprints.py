"""Fingerprints of weights, by which the trainer's and the sampler's are compared.

They are a few numbers that identify a tensor in any process, however its kernel has padded, fused or reordered it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Fingerprints = dict[str, list[float]]
"""Each tensor's sum of squares, by name. A tensor that holds several experts has one for each."""

RowCopies = Sequence[tuple[int, int]]
"""A parameter's rows as runs: the length of each, and the number of tensor-parallel ranks that hold it."""

_BLOCK_ELEMENTS = 2**22
_FUSED = "fused_qkv_a_proj"


def fingerprints(tensors: Iterable[tuple[str, Tensor]], read: Callable[[Tensor], Tensor] | None = None) -> Fingerprints:
    """The fingerprints of the named tensors, or of what `read` makes of their rows."""
    return {name: _fingerprint(read or torch.detach, _as_compared(name, tensor)) for name, tensor in tensors}


def decay_rates(a_log: Tensor) -> Tensor:
    """A recurrent block's -exp(A_log) in float32. By way of float64, it has the same bits on every device."""
    return -a_log.double().exp().float()


def served_fingerprints(
    parameters: Mapping[str, Tensor], config: Any, dtype: torch.dtype, copies: Mapping[str, RowCopies] | None = None
) -> Fingerprints:
    """The fingerprints of a vLLM model's parameters. An FP8 matrix counts as the `dtype` values that it stands for.

    Where `copies` says that other ranks hold some of a parameter's rows too, those count for this rank's share.
    """

    def scaled(rows: Tensor, scales: Tensor | None = None) -> Tensor:
        return rows if scales is None else (rows.float() * scales).to(dtype)

    result = {}
    for name, tensor in parameters.items():
        parts = [_as_compared(name, tensor)]
        if tensor.dtype == torch.float8_e4m3fn:  # a linear layer's is kept transposed, and the experts' are not
            parts = [tensor.T if tensor.ndim == 2 else tensor, parameters[f"{name}_scale"]]
        if name.endswith(f".{_FUSED}.weight"):  # on a GPU, vLLM joins two matrices that the trainer keeps apart
            rank = config.q_lora_rank
            for projection, rows in (("q_a_proj", slice(rank)), ("kv_a_proj_with_mqa", slice(rank, None))):
                result[name.replace(_FUSED, projection)] = _fingerprint(scaled, *(part[rows] for part in parts))
        elif copies and name in copies:
            sizes, holders = zip(*copies[name], strict=True)
            runs = zip(*(part.split(sizes) for part in parts), strict=True)
            result[name] = [
                sum(_fingerprint(scaled, *run)[0] / count for run, count in zip(runs, holders, strict=True))
            ]
        elif not name.endswith("weight_scale"):
            result[name] = _fingerprint(scaled, *parts)
    return result


def combine_shards(by_rank: list[Fingerprints]) -> Fingerprints:
    """Combine tensor-parallel ranks' fingerprints. They hold copies, which agree exactly, or parts, which add up."""
    combined = {}
    for name, first in by_rank[0].items():
        parts = [shard[name] for shard in by_rank]
        is_copied = all(part == first for part in parts)
        combined[name] = first if is_copied else [sum(values) for values in zip(*parts, strict=True)]
    return combined


def _as_compared(name: str, tensor: Tensor) -> Tensor:
    """The form in which every holder's tensor is fingerprinted."""
    if name.endswith(".A_log"):  # vLLM's Mamba-2 keeps only the rates, from which rounding leaves no way back
        return decay_rates(tensor)
    return tensor.flatten(1) if name.endswith(".conv1d.weight") else tensor  # its channels are no experts


@torch.no_grad()
def _fingerprint(read: Callable[..., Tensor], *tensors: Tensor) -> list[float]:
    """Sum the squares of what `read` returns.

    It gets the same few rows of each tensor at a time, since the GPU may be nearly full.
    """

    def sum_of_squares(matrices: Iterable[Tensor]) -> Tensor:
        rows = [torch.atleast_2d(matrix).flatten(0, -2) for matrix in matrices]
        count = max(1, _BLOCK_ELEMENTS // max(1, rows[0].shape[1]))
        blocks = zip(*(matrix.split(count) for matrix in rows), strict=True)
        return torch.stack([read(*block).double().square().sum() for block in blocks]).sum()

    by_expert = zip(*tensors, strict=True) if tensors[0].ndim > 2 else [tensors]
    return torch.stack([sum_of_squares(matrices) for matrices in by_expert]).tolist()
