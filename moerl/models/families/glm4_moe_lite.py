"""GLM-4.7-Flash, which is DeepSeek-V3's architecture under another config."""

from typing import Any

from moerl.errors import InputError
from moerl.models.architecture import Architecture
from moerl.models.blocks import require_feature
from moerl.models.families import deepseek_v3

NAMES = deepseek_v3.NAMES


def architecture(config: Any) -> Architecture:
    require_feature("index_topk", getattr(config, "index_topk", None), (None,))  # it turns on vLLM's sparse attention
    require_feature("tie_word_embeddings", config.tie_word_embeddings, (False,))  # vLLM never ties them
    kinds = config.mlp_layer_types
    dense = getattr(config, "first_k_dense_replace", kinds.count("dense"))
    if kinds != ["dense"] * dense + ["sparse"] * (config.num_hidden_layers - dense):
        raise InputError(
            f"mlp_layer_types must have {dense} dense layers and then only sparse ones, as first_k_dense_replace says. "
            "transformers reads the one, and vLLM the other."
        )
    return Architecture.from_config(config, deepseek_v3.layers(config, deepseek_v3.latent_attention(config), dense))
