"""The two layer back ends. Linear layers, the router and the output head are the same under both."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider
from torch import Tensor

from moerl import vendors
from moerl.backend.attention import PackedAttention, rotate
from moerl.backend.layers import RMSNorm
from moerl.backend.moe import GroupedExperts
from moerl.backend.packed import Packed


@dataclass(frozen=True)
class Kernels:
    norm: Callable[..., torch.nn.Module]
    attention: Callable[..., torch.nn.Module]
    experts: Callable[..., torch.nn.Module]


def kernels_of(backend: str) -> Kernels:
    if backend == "torch":
        return Kernels(RMSNorm, PackedAttention, GroupedExperts)
    if not vendors.is_loaded():
        raise RuntimeError("The te back end needs moerl.vendors.load() before moerl.backend is imported.")
    provider = TESpecProvider()
    return Kernels(
        provider.layer_norm(rms_norm=True),
        partial(_RotatingFirst, provider.core_attention()),
        provider.grouped_mlp_modules(moe_use_grouped_gemm=True),
    )


class _RotatingFirst(torch.nn.Module):
    def __init__(self, core: Callable[..., torch.nn.Module], **options: Any) -> None:
        super().__init__()
        self.core = core(**options)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, *, packed_seq_params: Packed, **options: Any
    ) -> Tensor:
        rotated = (rotate(heads, packed_seq_params) for heads in (query, key))
        return self.core(*rotated, value.contiguous(), mask, packed_seq_params=packed_seq_params, **options)
