"""The GLM-4-MoE family: DeepSeek-V3's experts, with grouped-query attention in place of MLA."""

from typing import Any

from moerl.models.architecture import Architecture, head_size
from moerl.models.families import deepseek_v3

NAMES = deepseek_v3.NAMES


def architecture(config: Any) -> Architecture:
    return Architecture.from_config(
        config,
        rope_dim=int(head_size(config) * config.rope_parameters.get("partial_rotary_factor", 1.0)),
        qkv_bias=config.attention_bias,
        qk_norm="each head" if config.use_qk_norm else None,
        **deepseek_v3.moe_fields(config),
    )
