"""The Granite 4 H family: GraniteMoe with Mamba-2 in most layers and a shared MLP, with or without experts."""

import math
from dataclasses import replace
from typing import Any

from moerl.errors import InputError
from moerl.models.architecture import Architecture
from moerl.models.blocks import Attention, Mamba, Mlp, Moe, require_feature
from moerl.models.families import granite_moe

NAMES = replace(
    granite_moe.NAMES,
    recurrent="mamba.",
    mlp="shared_mlp.",
    shared_expert="shared_mlp.",
    mlp_matrices=("input_linear", "output_linear"),
    for_vllm=1,
)


def architecture(config: Any) -> Architecture:
    require_feature("mamba_proj_bias", config.mamba_proj_bias, (False,))
    require_feature("time_step_limit", tuple(config.time_step_limit or ()), ((0.0, math.inf),))
    if config.shared_intermediate_size < 1:
        raise InputError("shared_intermediate_size must be positive.")
    rope = {} if config.position_embedding_type == "rope" else {"rope_dim": 0}
    attention = Attention.from_config(config, scale=config.attention_multiplier, **rope)
    mamba = Mamba(
        heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        groups=config.mamba_n_groups,
        state_dim=config.mamba_d_state,
        taps=config.mamba_d_conv,
        convolution_bias=config.mamba_conv_bias,
    )
    shared, experts = Mlp(config.shared_intermediate_size), config.num_local_experts
    second = Moe(experts, config.num_experts_per_tok, config.intermediate_size, shared=shared) if experts else shared
    mixers = {"linear_attention": mamba, "mamba": mamba, "full_attention": attention, "attention": attention}
    for kind in config.layer_types:
        require_feature("layer_types", kind, tuple(mixers))
    layers = [(mixers[kind], second) for kind in config.layer_types]
    return Architecture.from_config(config, layers, **granite_moe.scales(config))
