"""Latent attention, expanded to ordinary heads. Megatron's own needs Transformer Engine, and applies its own rope."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from moerl.backend.layers import RMSNorm, column_linear, row_linear
from moerl.backend.packed import Packed
from moerl.models.architecture import Architecture

_LATENT_EPS = 1e-6  # transformers and DeepSeek's own code use it, whatever rms_norm_eps is


class LatentAttention(torch.nn.Module):
    def __init__(
        self, config: Any, layer_number: int, arch: Architecture, core: Callable[..., torch.nn.Module], **others: Any
    ) -> None:
        super().__init__()
        assert arch.latent is not None
        self._arch, self._latent = arch, arch.latent
        query_rank, rank, values = (
            arch.latent.query_rank,
            arch.latent.key_value_rank,
            arch.heads * arch.latent.value_dim,
        )

        def narrowing(outputs: int) -> torch.nn.Linear:
            return torch.nn.Linear(arch.hidden, outputs, bias=False, dtype=config.params_dtype)

        self.q_down = narrowing(query_rank) if query_rank else torch.nn.Identity()
        self.q_norm = RMSNorm(config, query_rank, _LATENT_EPS) if query_rank else torch.nn.Identity()
        self.q_up = column_linear(query_rank or arch.hidden, arch.heads * arch.head_dim, config)
        self.kv_down = narrowing(rank + arch.rope_dim)
        self.kv_norm = RMSNorm(config, rank, _LATENT_EPS)
        self.kv_up = column_linear(rank, arch.heads * (arch.head_dim - arch.rope_dim) + values, config)
        self.core_attention = core(
            config=config,
            layer_number=layer_number,
            attn_mask_type=AttnMaskType.causal,
            attention_type="self",
            softmax_scale=arch.attention_scale,
            pg_collection=others["pg_collection"],
        )
        self.linear_proj = row_linear(values, arch.hidden, config)

    def forward(self, hidden: Tensor, *, packed_seq_params: Packed, **_: Any) -> Any:
        size, rotating, value_dim = self._arch.head_dim, self._arch.rope_dim, self._latent.value_dim
        query = rearrange(self.q_up(self.q_norm(self.q_down(hidden)))[0], "t 1 (h d) -> t h d", d=size)
        latent, shared_key = self.kv_down(hidden).split([self._latent.key_value_rank, rotating], dim=-1)
        expanded = rearrange(self.kv_up(self.kv_norm(latent))[0], "t 1 (h d) -> t h d", h=query.shape[1])
        key, value = expanded.split([size - rotating, value_dim], dim=-1)
        shared_key = gather_from_sequence_parallel_region(shared_key.contiguous()).expand(-1, key.shape[1], -1)

        attended = self.core_attention(
            _rotating_first(*query.split([size - rotating, rotating], dim=-1)),
            _rotating_first(key, shared_key),
            F.pad(value, (0, size - value_dim)),  # the fused kernels take one head size
            None,
            attn_mask_type=AttnMaskType.causal,
            packed_seq_params=packed_seq_params,
        )
        return self.linear_proj(rearrange(attended.view(query.shape)[..., :value_dim], "t h d -> t 1 (h d)"))


def _rotating_first(still: Tensor, rotating: Tensor) -> Tensor:
    """These models rotate neighbouring pairs at the end of a head. `rotate` takes two halves at its start."""
    return torch.cat([rotating[..., 0::2], rotating[..., 1::2], still], dim=-1)
