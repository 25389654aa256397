"""The dense Qwen3 family. It has no routers, so it serves as a control for the MoE models."""

from typing import Any

from moerl.models.architecture import Architecture
from moerl.models.blocks import Attention, Mlp, Names, require_feature

NAMES = Names()


def architecture(config: Any) -> Architecture:
    require_feature("use_sliding_window", config.use_sliding_window, (False,))
    layer = Attention.from_config(config, qk_norm="each head"), Mlp(config.intermediate_size)
    return Architecture.from_config(config, [layer] * config.num_hidden_layers)
