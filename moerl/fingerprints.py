"""A few numbers that identify a tensor in any process, however its kernel has padded, fused or reordered it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

Fingerprints = dict[str, list[float]]
"""By tensor, its sum of squares; or each expert's, if it holds several."""

_CHUNK_ELEMENTS = 2**22
_JOINED = "fused_qkv_a_proj"


@torch.no_grad()
def fingerprints(tensors: Iterable[tuple[str, Tensor]]) -> Fingerprints:
    return {
        name: torch.stack([_sum_of_squares(part) for part in (tensor if tensor.ndim > 2 else [tensor])]).tolist()
        for name, tensor in tensors
    }


def unfused(tensors: Iterable[tuple[str, Tensor]], config: Any) -> Iterator[tuple[str, Tensor]]:
    """On a GPU, vLLM joins two matrices of latent attention that the trainer keeps apart."""
    for name, tensor in tensors:
        if name.endswith(f".{_JOINED}.weight") and tensor.itemsize > 1:  # fp8 is transposed, and is not compared
            yield name.replace(_JOINED, "q_a_proj"), tensor[: config.q_lora_rank]
            yield name.replace(_JOINED, "kv_a_proj_with_mqa"), tensor[config.q_lora_rank :]
        else:
            yield name, tensor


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
