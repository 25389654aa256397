"""Methods that vLLM mixes into its workers, for its `/collective_rpc` route to call."""

import json
from pathlib import Path
from typing import Any

from vllm import envs

from moerl.fingerprints import served_fingerprints


class Inspection:
    def moerl_fingerprints(self: Any) -> str:
        # vLLM's own checksums depend on its layouts, so the trainer could not compute what they should be.
        # As text, because the route refuses NaN.
        model = self.vllm_config.model_config
        return json.dumps(served_fingerprints(dict(self.get_model().named_parameters()), model.hf_config, model.dtype))

    def moerl_settings(self: Any) -> dict[str, Any]:
        config, model = self.vllm_config, self.vllm_config.model_config
        return {
            "model": json.loads((Path(model.model) / "config.json").read_text()),
            "max_length": model.max_model_len,
            "dtype": str(model.dtype).removeprefix("torch."),
            "logits_dtype": str(model.head_dtype).removeprefix("torch."),
            "is_quantised": model.quantization is not None,
            "has_fp8_cache": config.cache_config.cache_dtype.startswith("fp8"),
            "logprobs_mode": model.logprobs_mode,
            "generation_config": model.generation_config,
            "returns_routes": config.aux_output_config.enabled,
            "transport": config.weight_transfer_config.backend,
            "ranks": config.parallel_config.world_size,
            "takes_parts": envs.VLLM_RELOAD_MODE == "layerwise",
        }
