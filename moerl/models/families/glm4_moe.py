"""The GLM-4-MoE family: DeepSeek-V3's experts, with grouped-query attention in place of MLA."""

from typing import Any

from moerl.models.architecture import Architecture
from moerl.models.blocks.attention import Attention, partial_rope_dim
from moerl.models.families import deepseek_v3

NAMES = deepseek_v3.NAMES


def architecture(config: Any) -> Architecture:
    attention = Attention.from_config(
        config,
        rope_dim=partial_rope_dim(config),
        qkv_bias=config.attention_bias,
        qk_norm="each head" if config.use_qk_norm else None,
    )
    return Architecture.from_config(config, deepseek_v3.layers(config, attention, config.first_k_dense_replace))
