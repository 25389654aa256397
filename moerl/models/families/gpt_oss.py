"""The gpt-oss family: attention with sinks, a window in every other layer, and biased experts with a clamped SwiGLU."""

from typing import Any

from moerl.errors import InputError
from moerl.models.architecture import Architecture
from moerl.models.blocks import Attention, Moe, Names, require_feature
from moerl.models.blocks.feed_forward import SWIGLU_LIMIT, SWIGLU_SLOPE

NAMES = Names(
    router=("mlp.router.",),
    gate_up=("mlp.experts.gate_up_proj",),
    down=("mlp.experts.down_proj",),
    transposes_experts=True,
)


def architecture(config: Any) -> Architecture:
    # vLLM has all of these built in, whatever the config says.
    require_feature("swiglu_limit", getattr(config, "swiglu_limit", SWIGLU_LIMIT), (SWIGLU_LIMIT,))
    require_feature("swiglu_alpha", getattr(config, "swiglu_alpha", SWIGLU_SLOPE), (SWIGLU_SLOPE,))
    require_feature("attention_bias", config.attention_bias, (True,))
    require_feature("rope_type", config.rope_parameters["rope_type"], ("yarn",))
    for key in ("attention_factor", "mscale", "mscale_all_dim"):
        require_feature(key, config.rope_parameters.get(key), (None,))
    require_feature("tie_word_embeddings", config.tie_word_embeddings, (False,))
    windows = [None if layer % 2 else config.sliding_window for layer in range(config.num_hidden_layers)]
    if config.layer_types != ["sliding_attention" if window else "full_attention" for window in windows]:
        raise InputError("layer_types must alternate between sliding_attention and full_attention, as in vLLM.")

    experts, top_k = config.num_local_experts, config.num_experts_per_tok
    moe = Moe(experts, top_k, config.intermediate_size, activation="clamped swiglu", biases=True)
    attentions = (
        Attention.from_config(config, window=window, sinks=True, qkv_bias=True, output_bias=True) for window in windows
    )
    return Architecture.from_config(config, [(attention, moe) for attention in attentions])
