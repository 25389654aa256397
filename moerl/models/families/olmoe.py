"""The OLMoE family, whose QK norm spans all heads at once."""

from typing import Any

from moerl.models.architecture import Architecture
from moerl.models.blocks import Attention, Gating, Moe, Names, require_feature

NAMES = Names()


def architecture(config: Any) -> Architecture:
    require_feature("clip_qkv", config.clip_qkv, (None,))
    attention = Attention.from_config(config, qk_norm="all heads")
    moe = Moe(config.num_experts, config.num_experts_per_tok, config.intermediate_size, Gating(config.norm_topk_prob))
    return Architecture.from_config(config, [(attention, moe)] * config.num_hidden_layers)
