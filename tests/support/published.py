"""The shipped GPU recipes, and their models' real sizes, for tests that have no hub."""

import copy
import json
import re

from transformers import AutoConfig

from moerl.config.loading import SHIPPED

GPU_RECIPES = [
    "granite-gsm8k",
    *sorted(path.stem for path in SHIPPED.glob("*.yaml") if re.search(r"\dgpu$", path.stem)),
]

QWEN35, GPT_OSS, GLM_FLASH = "Qwen/Qwen3.5-35B-A3B", "openai/gpt-oss-20b", "zai-org/GLM-4.7-Flash"
NEMOTRON = "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"

# Where each differs from transformers' defaults for its family.
_SIZES = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": {
        "model_type": "granitemoe",
        "architectures": ["GraniteMoeForCausalLM"],
        "vocab_size": 49155,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "tie_word_embeddings": True,
        "max_position_embeddings": 131072,
    },
    "allenai/OLMoE-1B-7B-0125-Instruct": {
        "model_type": "olmoe",
        "architectures": ["OlmoeForCausalLM"],
        "intermediate_size": 1024,
    },
    "moonshotai/Moonlight-16B-A3B-Instruct": {
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        "vocab_size": 163840,
        "hidden_size": 2048,
        "intermediate_size": 11264,
        "moe_intermediate_size": 1408,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": None,
        "max_position_embeddings": 8192,
    },
    "Qwen/Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_hidden_layers": 48,
        "head_dim": 128,
        "norm_topk_prob": True,
        "max_position_embeddings": 40960,
    },
    QWEN35: {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": {
            "max_position_embeddings": 262144,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e7,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": True,
                "mrope_section": [11, 11, 10],
            },
        },
        "vision_config": {"out_hidden_size": 2048},
    },
    GPT_OSS: {
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "pad_token_id": 199999,
    },
    GLM_FLASH: {
        "model_type": "glm4_moe_lite",
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "first_k_dense_replace": 1,
    },
    NEMOTRON: {
        "model_type": "nemotron_h",
        "architectures": ["NemotronHForCausalLM"],
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "hidden_size": 2688,
        "intermediate_size": 1856,
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 262144,
    },
}


def save_config(hub_name, folder, **changes):
    """Writes the model's config.json into `folder`, and returns that. The `changes` are to its text model."""
    sizes = copy.deepcopy(_SIZES[hub_name])
    sizes.get("text_config", sizes).update(changes)
    config = AutoConfig.for_model(**{"dtype": "bfloat16"} | sizes)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads(config.to_json_string()), indent=2))
    return folder
