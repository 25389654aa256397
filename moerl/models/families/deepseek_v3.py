"""The DeepSeek-V3 family, with Moonlight: multi-head latent attention (MLA), sigmoid routing and a shared expert."""

import math
from dataclasses import replace
from typing import Any

from moerl.models.architecture import Architecture, Gating, Latent, require_feature
from moerl.models.families import qwen3_moe

NAMES = replace(qwen3_moe.NAMES, for_vllm=1)
ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
"""The routing that transformers always uses, and so does not write into config.json. vLLM must be told."""


def architecture(config: Any) -> Architecture:
    require_feature("rope_interleave", config.rope_interleave, (True,))
    require_feature("num_key_value_heads", config.num_key_value_heads, (config.num_attention_heads,))
    require_feature("moe_layer_freq", getattr(config, "moe_layer_freq", 1), (1,))
    head_dim, rope = config.qk_nope_head_dim + config.qk_rope_head_dim, config.rope_parameters
    require_feature("v_head_dim above the queries' size", config.v_head_dim > head_dim, (False,))
    mscale = 1.0  # YaRN's factor on queries and keys
    if rope["rope_type"] != "default" and rope["factor"] > 1:
        mscale += 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])
    return Architecture.from_config(
        config,
        head_dim=head_dim,
        rope_dim=config.qk_rope_head_dim,
        latent=Latent(config.q_lora_rank, config.kv_lora_rank, config.v_head_dim),
        attention_scale=mscale**2 / math.sqrt(head_dim),
        **moe_fields(config),
    )


def moe_fields(config: Any) -> dict[str, Any]:
    """The `Architecture` fields for the experts and their routing, which GLM-4-MoE shares."""
    for key, value in ROUTING.items():
        require_feature(key, getattr(config, key, value), (value,))
    return {
        "experts": config.n_routed_experts,
        "expert_hidden": config.moe_intermediate_size,
        "shared_hidden": config.n_shared_experts * config.moe_intermediate_size,
        "dense_layers": config.first_k_dense_replace,
        "dense_hidden": config.intermediate_size,
        "gating": Gating(config.norm_topk_prob, True, config.routed_scaling_factor, config.n_group, config.topk_group),
    }
