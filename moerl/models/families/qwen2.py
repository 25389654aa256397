"""The dense Qwen2 and Qwen2.5 family, whose queries, keys and values have biases. It serves as a control."""

from typing import Any

from moerl.models.architecture import Architecture
from moerl.models.blocks import Attention, Mlp, Names, require_feature

NAMES = Names()


def architecture(config: Any) -> Architecture:
    require_feature("use_sliding_window", config.use_sliding_window, (False,))
    layer = Attention.from_config(config, qkv_bias=True), Mlp(config.intermediate_size)
    return Architecture.from_config(config, [layer] * config.num_hidden_layers)
