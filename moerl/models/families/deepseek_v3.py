"""The DeepSeek-V3 family, with Moonlight: multi-head latent attention (MLA), sigmoid routing and a shared expert."""

import math
from typing import Any

from moerl.errors import InputError
from moerl.models.architecture import Architecture
from moerl.models.blocks import Block, Gating, LatentAttention, Mlp, Moe, Names, require_feature

NAMES = Names(for_vllm=1)
ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
"""The routing that transformers always uses, and so does not write into config.json. vLLM must be told."""


def architecture(config: Any) -> Architecture:
    return Architecture.from_config(config, layers(config, latent_attention(config), config.first_k_dense_replace))


def latent_attention(config: Any) -> LatentAttention:
    require_feature("rope_interleave", config.rope_interleave, (True,))
    require_feature("attention_bias", config.attention_bias, (False,))
    require_feature("sliding_window", getattr(config, "sliding_window", None), (None,))
    require_feature("num_key_value_heads", config.num_key_value_heads, (config.num_attention_heads,))
    head_dim, rope = config.qk_nope_head_dim + config.qk_rope_head_dim, config.rope_parameters
    require_feature("v_head_dim above the queries' size", config.v_head_dim > head_dim, (False,))
    mscale = 1.0  # YaRN's factor on queries and keys
    if rope["rope_type"] != "default" and rope["factor"] > 1:
        mscale += 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])
    return LatentAttention(
        heads=config.num_attention_heads,
        head_dim=head_dim,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        query_rank=config.q_lora_rank,
        key_value_rank=config.kv_lora_rank,
        scale=mscale**2 / math.sqrt(head_dim),
    )


def layers(config: Any, attention: Block, dense: int) -> list[tuple[Block, Block]]:
    """The layers, of which the first `dense` have an MLP in place of experts. The GLM families share them."""
    require_feature("moe_layer_freq", getattr(config, "moe_layer_freq", 1), (1,))
    if dense >= config.num_hidden_layers:
        raise InputError("first_k_dense_replace leaves no layer with experts.")
    shared = Mlp(config.n_shared_experts * config.moe_intermediate_size) if config.n_shared_experts else None
    width, mlp = config.moe_intermediate_size, Mlp(config.intermediate_size)
    moe = Moe(config.n_routed_experts, config.num_experts_per_tok, width, gating(config), shared=shared)
    return [(attention, mlp if layer < dense else moe) for layer in range(config.num_hidden_layers)]


def gating(config: Any) -> Gating:
    for key, value in ROUTING.items():
        require_feature(key, getattr(config, key, value), (value,))
    return Gating(config.norm_topk_prob, True, config.routed_scaling_factor, config.n_group, config.topk_group)
