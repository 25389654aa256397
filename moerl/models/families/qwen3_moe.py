"""The Qwen3-MoE family: softmax routing in every layer, and a QK norm for each head."""

from typing import Any

from moerl.models.architecture import Architecture, Gating, require_feature
from moerl.models.decoder import MoeNames

NAMES = MoeNames(
    router=("mlp.gate.weight",),
    gate_up=("mlp.experts.gate_up_proj", ("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight")),
    down=("mlp.experts.down_proj", ("mlp.experts.{}.down_proj.weight",)),
)


def architecture(config: Any) -> Architecture:
    require_feature("use_sliding_window", config.use_sliding_window, (False,))
    require_feature("mlp_only_layers", config.mlp_only_layers, ([],))
    require_feature("decoder_sparse_step", config.decoder_sparse_step, (1,))
    return Architecture.from_config(
        config,
        experts=config.num_experts,
        expert_hidden=config.moe_intermediate_size,
        qk_norm="each head",
        gating=Gating(normalise=config.norm_topk_prob),
    )
