"""Causal attention within each packed sequence. Tensors are [tokens, heads, head_dim]."""

import inspect
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from moerl.backend.packed import Packed

_VARLEN_HAS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters  # not in torch 2.11


class PackedAttention(torch.nn.Module):
    """It applies rope itself, because Megatron's packed rope ignores explicit positions."""

    def __init__(self, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self.scale = softmax_scale

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, *, packed_seq_params: Packed, **_: Any
    ) -> Tensor:
        packed = packed_seq_params
        attend = attend_varlen if query.is_cuda else attend_by_length
        return attend(rotate(query, packed), rotate(key, packed), value, packed, self.scale)


def rotate(heads: Tensor, packed: Packed) -> Tensor:
    cos, sin, half = packed.cos, packed.sin, packed.cos.shape[-1]
    first, second, still = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, still], dim=-1)


def attend_varlen(query: Tensor, key: Tensor, value: Tensor, packed: Packed, scale: float | None) -> Tensor:
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0)}  # all of the past and none of the future
    if _VARLEN_HAS_GQA:
        options["enable_gqa"] = True
    else:
        key, value = (heads.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for heads in (key, value))
    bounds, longest = packed.cu_seqlens_q, packed.max_seqlen_q
    output = varlen_attn(query, key, value.contiguous(), bounds, bounds, longest, longest, **options)
    assert isinstance(output, Tensor)
    return output


def attend_by_length(query: Tensor, key: Tensor, value: Tensor, packed: Packed, scale: float | None) -> Tensor:
    """A CPU has no variable-length kernel, so each run of equally long sequences is one batched call."""
    runs = [(length, len(list(run))) for length, run in itertools.groupby(packed.lengths)]
    sizes = [length * count for length, count in runs]
    outputs = []
    for (length, _), *parts in zip(runs, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
        q, k, v = (rearrange(part, "(b t) h d -> b h t d", t=length) for part in parts)
        output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        outputs.append(rearrange(output, "b h t d -> (b t) h d"))
    return torch.cat(outputs)
