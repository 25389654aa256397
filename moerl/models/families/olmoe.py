"""The OLMoE family, whose QK norm spans all heads at once."""

from typing import Any

from moerl.models.architecture import Architecture, Gating, require_feature
from moerl.models.families import qwen3_moe

NAMES = qwen3_moe.NAMES


def architecture(config: Any) -> Architecture:
    require_feature("clip_qkv", config.clip_qkv, (None,))
    return Architecture.from_config(
        config,
        experts=config.num_experts,
        expert_hidden=config.intermediate_size,
        qk_norm="all heads",
        gating=Gating(normalise=config.norm_topk_prob),
    )
