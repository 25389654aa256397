"""The dense Qwen3 family. It has no routers, so it serves as a control for the MoE models."""

from typing import Any

from moerl.models.architecture import Architecture, require_feature

NAMES = None


def architecture(config: Any) -> Architecture:
    require_feature("use_sliding_window", config.use_sliding_window, (False,))
    return Architecture.from_config(
        config, dense_layers=config.num_hidden_layers, dense_hidden=config.intermediate_size, qk_norm="each head"
    )
