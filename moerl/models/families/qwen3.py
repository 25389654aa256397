"""Dense Qwen3: a control that has no routes."""

from typing import Any

from moerl.models.architecture import Architecture, require_feature

NAMES = None


def architecture(config: Any) -> Architecture:
    require_feature("use_sliding_window", config.use_sliding_window, (False,))
    return Architecture.from_config(
        config, dense_layers=config.num_hidden_layers, dense_hidden=config.intermediate_size, qk_norm="each head"
    )
