"""A few numbers that identify a tensor in any process, however its kernel has padded, fused or reordered it."""

from collections.abc import Iterable

import torch
from torch import Tensor

Fingerprints = dict[str, list[float]]
"""By tensor, its sum of squares; or each expert's, if it holds several."""

_CHUNK_ELEMENTS = 2**22


@torch.no_grad()
def fingerprints(tensors: Iterable[tuple[str, Tensor]]) -> Fingerprints:
    return {
        name: torch.stack([_sum_of_squares(part) for part in (tensor if tensor.ndim > 2 else [tensor])]).tolist()
        for name, tensor in tensors
    }


def combine_shards(by_rank: list[Fingerprints]) -> Fingerprints:
    """Tensor-parallel ranks hold either copies of a tensor, which agree exactly, or parts, which add up."""
    combined = {}
    for name, first in by_rank[0].items():
        parts = [own[name] for own in by_rank]
        is_copied = all(part == first for part in parts)
        combined[name] = first if is_copied else [sum(values) for values in zip(*parts, strict=True)]
    return combined


def _sum_of_squares(tensor: Tensor) -> Tensor:
    return torch.stack([chunk.double().square().sum() for chunk in tensor.flatten().split(_CHUNK_ELEMENTS)]).sum()
