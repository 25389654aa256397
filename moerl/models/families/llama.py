"""The dense Llama family, with SmolLM2. It serves as a control."""

from typing import Any

from moerl.models.architecture import Architecture
from moerl.models.blocks import Attention, Mlp, Names, require_feature

NAMES = Names()


def architecture(config: Any) -> Architecture:
    require_feature("mlp_bias", config.mlp_bias, (False,))
    for key, value in {"bias": False, "qkv_bias": config.attention_bias, "logit_scale": 1.0}.items():
        require_feature(key, getattr(config, key, value), (value,))  # vLLM reads these, and transformers does not
    attention = Attention.from_config(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    return Architecture.from_config(config, [(attention, Mlp(config.intermediate_size))] * config.num_hidden_layers)
