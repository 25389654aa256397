"""The supported model families, one module each. `qwen3_moe` is a good one to read first.

A family's module has `architecture(config)`, which translates transformers' config into blocks and refuses what moerl
does not implement, and `NAMES`, which says what its tensors are called. If its files hold untrained parts other than
DeepSeek-V3's kind of multi-token-prediction layers, `carried(config)` says where.
"""

from moerl.models.families import (
    deepseek_v3,
    glm4_moe,
    glm4_moe_lite,
    gpt_oss,
    granite_hybrid,
    granite_moe,
    llama,
    mixtral,
    nemotron_h,
    olmoe,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
)

FAMILIES = {
    "qwen3_5_moe": qwen3_5,
    "qwen3_5_moe_text": qwen3_5,
    "qwen3_next": qwen3_next,
    "qwen3_moe": qwen3_moe,
    "gpt_oss": gpt_oss,
    "glm4_moe_lite": glm4_moe_lite,
    "glm4_moe": glm4_moe,
    "nemotron_h": nemotron_h,
    "granitemoehybrid": granite_hybrid,
    "granitemoe": granite_moe,
    "olmoe": olmoe,
    "mixtral": mixtral,
    "deepseek_v3": deepseek_v3,
    "qwen3_5": qwen3_5,
    "qwen3_5_text": qwen3_5,
    "qwen3": qwen3,
    "qwen2": qwen2,
    "llama": llama,
}
"""Each family's module, by the `model_type` in config.json."""

REFUSED = {
    "gemma4": "Gemma 4's full-attention heads are 512 wide, and the trainer's flash attention stops at 256",
    "qwen4": (
        "Qwen4 attends to blocks of tokens that it chooses, which the trainer has no kernel for and cannot replay, "
        "and its n-gram table has no way into the sampler"
    ),
}
"""Why a family that users will try is not supported, by the beginning of its `model_type`."""
