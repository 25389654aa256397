"""The Nemotron-H family, with Nemotron-3: each layer is one block, of Mamba-2, attention without RoPE, MLP or MoE."""

import math
from typing import Any

from moerl.models.architecture import Architecture
from moerl.models.blocks import Attention, Block, Mamba, Mlp, Moe, Names, require_feature
from moerl.models.carried import Carried
from moerl.models.families import deepseek_v3

NAMES = Names(
    root="backbone.",
    embedding="model.embeddings.weight",
    final_norm="model.norm_f.weight",
    norms=("norm.",),
    attention="mixer.",
    recurrent="mixer.",
    mlp="mixer.",
    shared_expert="mixer.shared_experts.",
    mlp_matrices=("up_proj", "down_proj"),
    router=("mixer.gate.",),
    gate_up=("mixer.experts.up_proj", ("mixer.experts.{}.up_proj.weight",)),
    down=("mixer.experts.down_proj", ("mixer.experts.{}.down_proj.weight",)),
)


def architecture(config: Any) -> Architecture:
    require_feature("mlp_hidden_act", config.mlp_hidden_act, ("relu2",))
    require_feature("mamba_hidden_act", config.mamba_hidden_act, ("silu",))
    require_feature("time_step_limit", tuple(config.time_step_limit), ((0.0, math.inf),))
    for key in ("use_bias", "mamba_proj_bias", "mlp_bias", "residual_in_fp32"):
        require_feature(key, getattr(config, key), (False,))
    require_feature("tie_word_embeddings", config.tie_word_embeddings, (False,))  # vLLM never ties them
    layers = [[_block(config, kind)] for kind in config.layers_block_type]
    return Architecture.from_config(config, layers, norm_eps=config.layer_norm_epsilon, padding_token=None)


def carried(config: Any) -> Carried:
    return Carried.in_modules(config, entries_per_layer=len(config.mtp_layers_block_type))


def _block(config: Any, kind: str) -> Block:
    if kind in ("linear_attention", "mamba"):
        sizes = config.mamba_num_heads, config.mamba_head_dim, config.n_groups, config.ssm_state_size
        return Mamba(*sizes, taps=config.conv_kernel, convolution_bias=config.use_conv_bias)
    if kind in ("full_attention", "attention"):
        return Attention.from_config(config, rope_dim=0)
    if kind == "mlp":
        return Mlp(config.intermediate_size, "squared relu")
    require_feature("n_shared_experts", config.n_shared_experts, (1,))  # transformers ignores it
    return Moe(
        experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        gating=deepseek_v3.gating(config),
        activation="squared relu",
        shared=Mlp(config.moe_shared_expert_intermediate_size, "squared relu"),
        latent=config.moe_latent_size,
    )
