"""The GraniteMoe family, which scales its embeddings, attention, residuals and logits by constants."""

from typing import Any

from moerl.models.architecture import Architecture
from moerl.models.decoder import MoeNames

NAMES = MoeNames(
    router=("block_sparse_moe.router.weight", "block_sparse_moe.router.layer.weight"),
    gate_up=("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"),
    down=("block_sparse_moe.experts.down_proj", "block_sparse_moe.output_linear.weight"),
)


def architecture(config: Any) -> Architecture:
    return Architecture.from_config(
        config,
        experts=config.num_local_experts,
        expert_hidden=config.intermediate_size,
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
