"""The Qwen3-Next family: Gated DeltaNet in most layers, gated attention in the rest, and a gated shared expert."""

from typing import Any

from moerl.errors import InputError
from moerl.models.architecture import Architecture
from moerl.models.blocks import Attention, Block, DeltaNet, Gating, Mlp, Moe, Names, require_feature
from moerl.models.blocks.attention import partial_rope_dim
from moerl.models.carried import Carried

NAMES = Names(fuses_delta_inputs=True, shared_expert="mlp.shared_expert.")


def architecture(config: Any) -> Architecture:
    require_feature("decoder_sparse_step", config.decoder_sparse_step, (1,))
    return hybrid(config, experts(config, config.norm_topk_prob))


def carried(config: Any) -> Carried:
    return Carried.in_modules(config)


def hybrid(config: Any, feed_forward: Block) -> Architecture:
    """The architecture with this block second in each layer. Qwen3.5 shares it."""
    require_feature("attn_output_gate", getattr(config, "attn_output_gate", True), (True,))
    require_feature("output_gate_type", getattr(config, "output_gate_type", "silu"), ("silu", "swish"))
    for key in ("linear_allow_neg_eigval", "layer_scale", "qkv_bias"):  # vLLM reads these, and transformers does not
        require_feature(key, getattr(config, key, False), (False,))
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise InputError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
    attention = Attention.from_config(config, rope_dim=partial_rope_dim(config), qk_norm="each head", gated=True)
    delta_net = DeltaNet(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )
    mixers = {"linear_attention": delta_net, "full_attention": attention}
    for kind in config.layer_types:
        require_feature("layer_types", kind, tuple(mixers))
    layers = [(mixers[kind], feed_forward) for kind in config.layer_types]
    return Architecture.from_config(config, layers, centred_norms=True)


def experts(config: Any, normalise: bool) -> Moe:
    require_feature("mlp_only_layers", getattr(config, "mlp_only_layers", []), ([],))
    if config.shared_expert_intermediate_size < 1:
        raise InputError("shared_expert_intermediate_size must be positive.")
    return Moe(
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        gating=Gating(normalise),
        shared=Mlp(config.shared_expert_intermediate_size),
        gates_shared=True,
    )
