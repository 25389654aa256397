"""The Mixtral family, whose checkpoints call an expert's projections w1 (gate), w3 (up) and w2 (down)."""

from typing import Any

from moerl.models.architecture import Architecture
from moerl.models.decoder import MoeNames

_EXPERT = "block_sparse_moe.experts.{}."

NAMES = MoeNames(
    router=("mlp.gate.weight", "block_sparse_moe.gate.weight"),
    gate_up=("mlp.experts.gate_up_proj", (f"{_EXPERT}w1.weight", f"{_EXPERT}w3.weight")),
    down=("mlp.experts.down_proj", (f"{_EXPERT}w2.weight",)),
    for_vllm=1,
)


def architecture(config: Any) -> Architecture:
    return Architecture.from_config(config, experts=config.num_local_experts, expert_hidden=config.intermediate_size)
