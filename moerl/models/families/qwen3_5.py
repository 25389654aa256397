"""The Qwen3.5 and Qwen3.6 families, MoE and dense: Qwen3-Next's layers, published inside a multimodal wrapper.

For text, all three axes of their multimodal RoPE have the same position, which makes it ordinary RoPE.
"""

from typing import Any

from moerl.models.architecture import Architecture
from moerl.models.blocks import Mlp, Names, require_feature
from moerl.models.carried import Carried
from moerl.models.families import qwen3_next

NAMES = Names(root="model.language_model.", shared_expert="mlp.shared_expert.")


def architecture(config: Any) -> Architecture:
    if config.model_type == "qwen3_5_text":
        return qwen3_next.hybrid(config, Mlp(config.intermediate_size))
    require_feature("norm_topk_prob", getattr(config, "norm_topk_prob", True), (True,))  # transformers ignores it
    return qwen3_next.hybrid(config, qwen3_next.experts(config, normalise=True))


def carried(config: Any) -> Carried:
    return Carried.in_modules(config, vision="model.visual.")
