"""The Mixtral family, whose checkpoints call an expert's projections w1 (gate), w3 (up) and w2 (down)."""

from typing import Any

from moerl.models.architecture import Architecture
from moerl.models.blocks import Attention, Moe, Names

_EXPERT = "block_sparse_moe.experts.{}."

NAMES = Names(
    router=("mlp.gate.", "block_sparse_moe.gate."),
    gate_up=("mlp.experts.gate_up_proj", (f"{_EXPERT}w1.weight", f"{_EXPERT}w3.weight")),
    down=("mlp.experts.down_proj", (f"{_EXPERT}w2.weight",)),
    for_vllm=1,
)


def architecture(config: Any) -> Architecture:
    moe = Moe(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    return Architecture.from_config(config, [(Attention.from_config(config), moe)] * config.num_hidden_layers)
