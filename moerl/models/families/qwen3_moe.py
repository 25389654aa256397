"""The Qwen3-MoE family: softmax routing in every layer, and a QK norm for each head."""

from typing import Any

from moerl.models.architecture import Architecture
from moerl.models.blocks import Attention, Gating, Moe, Names, require_feature

NAMES = Names()


def architecture(config: Any) -> Architecture:
    require_feature("use_sliding_window", config.use_sliding_window, (False,))
    require_feature("mlp_only_layers", config.mlp_only_layers, ([],))
    require_feature("decoder_sparse_step", config.decoder_sparse_step, (1,))
    attention = Attention.from_config(config, qk_norm="each head")
    width = config.moe_intermediate_size
    moe = Moe(config.num_experts, config.num_experts_per_tok, width, Gating(config.norm_topk_prob))
    return Architecture.from_config(config, [(attention, moe)] * config.num_hidden_layers)
