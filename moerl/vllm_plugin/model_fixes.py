"""Corrections to vLLM's models on every device, so that they hold and compute what the trainer does."""

import functools
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook

from moerl.runtime.fingerprints import decay_rates

_LATENT_NORMS = ("q_a_layernorm", "kv_a_layernorm")
_LATENT_MODEL_TYPES = ("deepseek_v3", "glm4_moe_lite")
_LATENT_EPSILON = 1e-6


@functools.cache
def install() -> None:
    """Correct each module as it joins its parent, which is before vLLM loads, compiles or captures anything.

    Unlike a patch of their classes, this imports no model's code into the processes that need none.
    """
    register_module_module_registration_hook(_correct)


def _correct(parent: Any, name: str, module: Any) -> None:
    if not type(module).__module__.startswith("vllm."):
        return
    if name in _LATENT_NORMS:
        _use_transformers_epsilon(module)
    elif type(module).__name__ == "MambaMixer2":
        _round_rates_exactly(module)
    elif type(module).__name__ == "GptOssModel":
        _forget_quantisation(module.config)


def _use_transformers_epsilon(norm: Any) -> None:
    """vLLM gives latent attention's norms the config's `rms_norm_eps`, which transformers and the trainer ignore."""
    from vllm.config import get_current_vllm_config

    if get_current_vllm_config().model_config.hf_text_config.model_type in _LATENT_MODEL_TYPES:
        norm.variance_epsilon = _LATENT_EPSILON


def _round_rates_exactly(mixer: Any) -> None:
    """vLLM keeps -exp(A_log), and its last bit depends on the device's `exp`, so that no fingerprint would be exact."""
    from vllm.model_executor.model_loader.weight_utils import composed_weight_loader, sharded_weight_loader

    mixer.A.weight_loader = composed_weight_loader(sharded_weight_loader(0), decay_rates, elementwise=True)


def _forget_quantisation(config: Any) -> None:
    """The trainer sends dequantised weights. An override can only null the key, and gpt-oss's loader then crashes."""
    if hasattr(config, "quantization_config") and config.quantization_config is None:
        del config.quantization_config
