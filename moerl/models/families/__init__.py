"""The supported model families, one module each. `qwen3_moe` is a good one to read first.

A family's module has `architecture(config)`, which translates transformers' config and refuses what moerl does not
implement, and `NAMES`, which says what its routers' and experts' tensors are called.
"""

from moerl.models.families import deepseek_v3, glm4_moe, granite_moe, mixtral, olmoe, qwen3, qwen3_moe

FAMILIES = {
    "qwen3_moe": qwen3_moe,
    "granitemoe": granite_moe,
    "olmoe": olmoe,
    "mixtral": mixtral,
    "glm4_moe": glm4_moe,
    "deepseek_v3": deepseek_v3,
    "qwen3": qwen3,
}
"""Each family's module, by the `model_type` in config.json."""
