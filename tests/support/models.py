"""Tiny random models saved by transformers, with weights large enough that a wrong expert changes the logits."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DeepseekV3Config,
    Glm4MoeConfig,
    Glm4MoeLiteConfig,
    GptOssConfig,
    GraniteMoeConfig,
    GraniteMoeHybridConfig,
    LlamaConfig,
    MixtralConfig,
    NemotronHConfig,
    OlmoeConfig,
    PreTrainedTokenizerFast,
    Qwen2Config,
    Qwen3_5Config,
    Qwen3_5MoeConfig,
    Qwen3_5MoeTextConfig,
    Qwen3Config,
    Qwen3MoeConfig,
    Qwen3NextConfig,
)

from moerl.models.architecture import Architecture
from moerl.models.blocks import Attention, Moe

VOCAB, LAYERS, EXPERTS, TOP_K = 131, 2, 8, 2
ARCH = Architecture(((Attention(8, 4, 32, 32), Moe(32, TOP_K, 32)),) * 4, 64, VOCAB, 512, 1e-6, False)
EOS, BOS, END_OF_TURN = 0, 1, 2
TEMPLATE = (
    "{{ bos_token }}{% if dated %}{{ strftime_now('%Y-%m-%d') }}{% endif %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}

_COMMON = {
    "vocab_size": VOCAB,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": TOP_K,
    "initializer_range": 0.1,
    "max_position_embeddings": 512,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_QWEN = _COMMON | {
    "hidden_size": 64,
    "head_dim": 32,
    "moe_intermediate_size": 32,
    "num_experts": EXPERTS,
    "norm_topk_prob": True,
}
_GRANITE = _COMMON | {
    "hidden_size": 128,
    "intermediate_size": 32,
    "num_local_experts": EXPERTS,
    "tie_word_embeddings": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
}
_OLMOE = _COMMON | {"hidden_size": 128, "intermediate_size": 32, "num_experts": EXPERTS}
_MIXTRAL = _COMMON | {"hidden_size": 128, "intermediate_size": 32, "num_local_experts": EXPERTS}
# A dense layer comes first, so these too have LAYERS with experts.
_SIGMOID = _COMMON | {
    "num_hidden_layers": LAYERS + 1,
    "first_k_dense_replace": 1,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}
_GLM = _SIGMOID | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}
_DEEPSEEK = _SIGMOID | {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
_MOONLIGHT = _DEEPSEEK | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "norm_topk_prob": False}
_DEEPSEEK_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}
_DENSE = {key: value for key, value in _COMMON.items() if key != "num_experts_per_tok"} | {
    "hidden_size": 64,
    "head_dim": 32,
    "intermediate_size": 96,
    "tie_word_embeddings": True,
}
_LLAMA_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA = _DENSE | {
    "attention_bias": True,
    "rope_parameters": _LLAMA_ROPE | {"low_freq_factor": 1, "high_freq_factor": 4},
}
_GLM_FLASH = _DEEPSEEK | {"v_head_dim": 32, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-3}
_PARTIAL_ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": _PARTIAL_ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
_QWEN35 = _QWEN | _DELTA | {"shared_expert_intermediate_size": 48}
_QWEN_NEXT = _QWEN35 | {"rope_parameters": _PARTIAL_ROPE, "norm_topk_prob": False, "linear_conv_kernel_dim": 3}
_QWEN_NEXT |= {"num_key_value_heads": 1, "layer_types": ["full_attention", "linear_attention"]}
_WRAPPER = {
    "vision_config": {"depth": 1, "hidden_size": 64, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64},
    "image_token_id": 121,
    "video_token_id": 122,
    "vision_start_token_id": 123,
    "vision_end_token_id": 124,
}
_WRAPPER["vision_config"] |= {"patch_size": 4, "num_position_embeddings": 16}
_GPT_OSS = _COMMON | {
    "hidden_size": 64,
    "head_dim": 32,
    "intermediate_size": 32,
    "num_local_experts": EXPERTS,
    "sliding_window": 6,
    "rope_parameters": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
}
_NEMOTRON = {key: value for key, value in _SIGMOID.items() if key not in ("rope_parameters", "first_k_dense_replace")}
_NEMOTRON |= {
    "num_hidden_layers": 6,
    "hybrid_override_pattern": "ME*-ME",
    "head_dim": 32,
    "n_shared_experts": 1,
    "moe_shared_expert_intermediate_size": 48,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 32,
    "rescale_prenorm_residual": False,
}
_GRANITE_HYBRID = _GRANITE | {
    "layer_types": ["mamba", "attention"],
    "shared_intermediate_size": 48,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "position_embedding_type": "nope",
}
_GRANITE_HYBRID_DENSE = _GRANITE_HYBRID | {
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "position_embedding_type": "rope",
    "mamba_conv_bias": False,
}
# Config class, its arguments, and how the files are then laid out.
VARIANTS = {
    "qwen": (Qwen3MoeConfig, _QWEN, ()),
    "qwen-fused": (Qwen3MoeConfig, _QWEN, ("fused",)),
    "qwen-sharded-bf16": (Qwen3MoeConfig, _QWEN, ("sharded", "bf16")),
    "qwen-tied-twice": (Qwen3MoeConfig, _QWEN | {"tie_word_embeddings": True}, ("stored head", "negative padding")),
    "qwen-raw-gates": (Qwen3MoeConfig, _QWEN | {"norm_topk_prob": False}, ()),
    "qwen-top-1": (Qwen3MoeConfig, _QWEN | {"num_experts_per_tok": 1}, ()),
    "qwen-old-rope": (Qwen3MoeConfig, _QWEN, ("old rope",)),
    "qwen-yarn": (Qwen3MoeConfig, _QWEN | {"rope_parameters": YARN}, ()),
    "qwen-old-yarn": (Qwen3MoeConfig, _QWEN | {"rope_parameters": YARN}, ("old rope",)),
    "qwen-linear": (Qwen3MoeConfig, _QWEN | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, ()),
    "granite": (GraniteMoeConfig, _GRANITE, ()),
    "granite-fused-untied": (GraniteMoeConfig, _GRANITE | {"tie_word_embeddings": False}, ("fused",)),
    "olmoe": (OlmoeConfig, _OLMOE, ()),
    "mixtral": (MixtralConfig, _MIXTRAL, ()),
    "mixtral-fused": (MixtralConfig, _MIXTRAL, ("fused",)),
    "glm": (Glm4MoeConfig, _GLM, ()),
    "deepseek": (DeepseekV3Config, _DEEPSEEK, ()),
    "deepseek-yarn": (DeepseekV3Config, _DEEPSEEK | {"rope_parameters": _DEEPSEEK_YARN}, ("fused",)),
    "moonlight": (DeepseekV3Config, _MOONLIGHT, ()),
    "dense": (Qwen3Config, _DENSE, ()),
    "glm-flash": (Glm4MoeLiteConfig, _GLM_FLASH, ()),
    "qwen35": (Qwen3_5MoeConfig, _WRAPPER | {"text_config": _QWEN35}, ("fused",)),
    "qwen35-text": (Qwen3_5MoeTextConfig, _QWEN35, ()),
    "qwen35-dense": (Qwen3_5Config, _WRAPPER | {"text_config": _DENSE | _DELTA, "tie_word_embeddings": True}, ()),
    "qwen-next": (Qwen3NextConfig, _QWEN_NEXT, ()),
    "gpt-oss": (GptOssConfig, _GPT_OSS, ()),
    "nemotron": (NemotronHConfig, _NEMOTRON, ()),
    "nemotron-latent": (NemotronHConfig, _NEMOTRON | {"moe_latent_size": 32, "n_groups": 4}, ()),
    "granite-hybrid": (GraniteMoeHybridConfig, _GRANITE_HYBRID, ()),
    "granite-hybrid-dense": (GraniteMoeHybridConfig, _GRANITE_HYBRID_DENSE, ()),
    "llama": (LlamaConfig, _LLAMA, ()),
    "qwen2": (Qwen2Config, _DENSE | {"hidden_size": 128, "tie_word_embeddings": False}, ()),
}
DENSE = ("dense", "qwen35-dense", "granite-hybrid-dense", "llama", "qwen2")
"""The variants without experts."""


def make_tokenizer(template=TEMPLATE):
    """120 tokens, fewer than the model has. It adds a BOS itself, and splits 'é' into two bytes."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((alphabet, _),) = byte_level.pre_tokenize_str("".join(map(chr, range(32, 127))) + "\né")
    merges = [("1", digit) for digit in "0123456789"] + [("2", digit) for digit in "012345678"]
    symbols = ["<eos>", "<bos>", "<end>", *alphabet, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    tokenizer.add_special_tokens(symbols[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", pad_token="<eos>", bos_token="<bos>", chat_template=template
    )


def save_variant(name, folder):
    config_class, arguments, layout = VARIANTS[name]
    torch.manual_seed(0)
    model_class = AutoModelForImageTextToText if "vision_config" in arguments else AutoModelForCausalLM
    model = model_class.from_config(config_class(**json.loads(json.dumps(arguments))))
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):  # transformers' own start forgets within a token or two, and would hide a lost state
            parameter.data.uniform_(-5, -2)
        elif key.endswith(("conv1d.weight", "conv1d.bias", "dt_bias", "proj_bias", "o_proj.bias", "router.bias")):
            parameter.data.normal_(0, 0.4)
        elif parameter.ndim == 1:
            parameter.data.uniform_(0.5, 1.5)
            if key.endswith("norm.weight") and config_class.model_type.startswith(("qwen3_5", "qwen3_next")):
                parameter.data -= 0 if "linear_attn" in key else 1  # the others multiply by 1 + weight
        elif config_class is GptOssConfig and key.endswith("gate_up_proj"):  # large enough to reach the clamps at 7
            parameter.data *= 5
        elif config_class is GptOssConfig and key.endswith("down_proj"):
            parameter.data /= 20
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.uniform_(0.9, 1.1)
    # A second EOS, and sampling defaults that a run must not pick up.
    model.generation_config.update(eos_token_id=[EOS, END_OF_TURN], do_sample=True, top_p=0.5, top_k=5)
    model.to(torch.bfloat16 if "bf16" in layout else torch.float32).save_pretrained(
        folder, save_original_format="fused" not in layout, max_shard_size="60KB" if "sharded" in layout else "1GB"
    )
    make_tokenizer().save_pretrained(folder)
    if "stored head" in layout:
        edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    if "negative padding" in layout:  # as some published configs have it
        edit_config(folder, pad_token_id=-1)
    if "old rope" in layout:
        config = json.loads((folder / "config.json").read_text())
        rope = config.pop("rope_parameters")
        config["rope_theta"] = rope.pop("rope_theta")
        rope["type"] = rope.pop("rope_type")
        config["rope_scaling"] = None if rope["type"] == "default" else rope
        config["torch_dtype"] = config.pop("dtype")
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def stored_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in stored_tensors(folder).items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def with_some_float32(source, folder, also=()):
    """A copy of a float32 model in bfloat16, but for its decay rates, norms and routers, and `also` those so named."""
    kept = ("A_log", ".D", "dt_bias", "norm.weight", ".gate.weight", "correction_bias", *also)
    shutil.copytree(source, folder)
    edit_tensors(folder, lambda t: t.update({name: t[name].bfloat16() for name in t if not name.endswith(kept)}))
    edit_config(folder, dtype="bfloat16")
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and torch.equal(actual[name], tensor), name
