"""Paged attention and experts for vLLM's CPU runner.

Each public function stands in for the `torch.ops._C` op of its name and follows that op's contract in vLLM
(Apache-2.0), for causal, unquantised models with SwiGLU experts. Caches are [blocks, kv_heads, block_size, head_dim].
"""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

# Rows are attended together until their gathered keys reach this many elements, which keeps them in the CPU's cache.
_GATHER_ELEMENTS = 2**20


def get_scheduler_metadata(*_: Any) -> None:
    """Only vLLM's own attention kernel needs a schedule."""


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: Any
) -> None:
    real = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[real] // key_cache.shape[2], slots[real] % key_cache.shape[2]
    key_cache[blocks, :, offsets] = key[real]
    value_cache[blocks, :, offsets] = value[real]


def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    out: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    window: int,
    block_table: Tensor,
    softcap: float,
    schedule: None,
    sinks: Tensor | None,
    *_: Any,
) -> None:
    assert causal and alibi_slopes is None and window == -1 and not softcap and sinks is None
    kv_heads, block_size, head_dim = key_cache.shape[1:]
    query_counts = starts.diff()[: len(lengths)]
    for count in query_counts[query_counts > 0].unique().tolist():
        alike = (query_counts == count).nonzero()[:, 0]
        together = max(1, _GATHER_ELEMENTS // (int(lengths[alike].max()) * kv_heads * head_dim))
        for rows in alike.split(together):
            own_lengths = lengths[rows, None].long()
            key_positions = torch.arange(int(own_lengths.max()))
            written = key_positions.minimum(own_lengths - 1)  # a masked NaN from an unwritten slot would still spread
            blocks, offsets = block_table[rows].long().gather(1, written // block_size), written % block_size
            tokens = starts[rows, None] + torch.arange(count)
            visible = key_positions <= (own_lengths - count + torch.arange(count))[..., None]
            gathered = (query[tokens], key_cache[blocks, :, offsets], value_cache[blocks, :, offsets])
            q, k, v = (rearrange(heads, "b t h d -> b h t d").float() for heads in gathered)
            attended = F.scaled_dot_product_attention(q, k, v, visible[:, None], scale=scale, enable_gqa=True)
            out[tokens] = rearrange(attended, "b h t d -> b t h d").to(out.dtype)


def prepack_moe_weight(weight: Tensor, out: Tensor, isa: str) -> None:
    out.copy_(weight)


def cpu_fused_moe(
    out: Tensor,
    tokens: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gates: Tensor,
    experts: Tensor,
    gates_already_applied: bool,
    activation: str,
    isa: str,
) -> None:
    assert activation == "silu" and gate_up_bias is None and down_bias is None and not gates_already_applied
    by_expert = experts.flatten().argsort(stable=True)
    sources = by_expert // experts.shape[1]
    outputs = []
    for expert, own in enumerate(tokens[sources].split(experts.flatten().bincount().tolist())):
        if len(own):
            # Weights on the left: for the few tokens that an expert gets in decoding, that is about twice as fast.
            gate, up = (gate_up[expert] @ own.T).chunk(2)
            outputs.append((down[expert] @ (F.silu(gate) * up).T.contiguous().T).T)
    weighted = torch.cat(outputs).float() * gates.flatten()[by_expert, None]
    out.copy_(weighted.new_zeros(out.shape).index_add_(0, sources, weighted))
