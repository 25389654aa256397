"""The GraniteMoe family, which scales its embeddings, attention, residuals and logits by constants."""

from typing import Any

from moerl.models.architecture import Architecture
from moerl.models.blocks import Attention, Moe, Names

NAMES = Names(
    router=("block_sparse_moe.router.", "block_sparse_moe.router.layer."),
    gate_up=("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"),
    down=("block_sparse_moe.experts.down_proj", "block_sparse_moe.output_linear.weight"),
)


def architecture(config: Any) -> Architecture:
    attention = Attention.from_config(config, scale=config.attention_multiplier)
    moe = Moe(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    return Architecture.from_config(config, [(attention, moe)] * config.num_hidden_layers, **scales(config))


def scales(config: Any) -> dict[str, float]:
    return {
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
    }
