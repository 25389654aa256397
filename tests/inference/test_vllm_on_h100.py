"""moerl's servers as vLLM's CUDA code reads them, on a mocked H100. No kernel runs."""

import math
from importlib import util
from types import SimpleNamespace

import pytest
import torch
import transformers

from moerl.cli import serve
from moerl.config.loading import load_recipe
from moerl.inference import kv_cache, vllm_command
from moerl.models.spec import ModelSpec
from moerl.planning.placement import place
from moerl.planning.plan import Machine, Workload, make_plan
from tests.support.marks import slow
from tests.support.mocked_vllm import COMPILER, Launch, MockedVllm
from tests.support.published import GLM_FLASH, GPT_OSS, GPU_RECIPES, NEMOTRON, QWEN35, save_config

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(COMPILER is None, reason="the mocked H100 needs a C compiler, to build a false driver"),
    pytest.mark.skipif(util.find_spec("vllm") is None, reason="it needs vLLM"),
]

URL, PROMPT_TOKENS = "http://127.0.0.1:1", 260
FP8 = ["rollout.quantization=fp8"]
FP8_CACHE = ["rollout.kv_cache_dtype=fp8"]
SCALED_CACHE = ["rollout.kv_cache_dtype=fp8_per_token_head"]
SPECULATION = ["rollout.speculative_tokens=3"]
RESIDENT = ["cluster.colocate=true", "offload.trainer=false"]
TURNS = ["cluster.colocate=true", "offload.trainer=true"]
ATTENTION_LORA = ["lora.rank=4", "lora.targets=[attention]"]

GRANITE, OLMOE = "ibm-granite/granite-3.1-1b-a400m-instruct", "allenai/OLMoE-1B-7B-0125-Instruct"
QWEN, MOONLIGHT = "Qwen/Qwen3-30B-A3B", "moonshotai/Moonlight-16B-A3B-Instruct"
# The published heads' sizes decide vLLM's kernels, so those stay.
SMALL = {"vocab_size": 1003, "hidden_size": 256, "num_hidden_layers": 2, "intermediate_size": 128, "eos_token_id": 0}
FEW_ROUTED = {"n_routed_experts": 16, "moe_intermediate_size": 128}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
MODELS = {
    "granite": (GRANITE, {"num_local_experts": 16, "hidden_size": 1024}),
    "olmoe": (OLMOE, {"num_experts": 16, "num_attention_heads": 2, "num_key_value_heads": 2}),
    "qwen": (QWEN, {"num_experts": 16, "moe_intermediate_size": 128}),
    "moonlight": (MOONLIGHT, FEW_ROUTED),
    "deepseek": (MOONLIGHT, FEW_ROUTED | {"q_lora_rank": 256, "rope_parameters": YARN}),
    "mixtral": (GRANITE, {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "hidden_size": 1024}),
    "glm": (
        MOONLIGHT,
        FEW_ROUTED | {"model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"], "head_dim": 128},
    ),
    "glm-flash": (GLM_FLASH, FEW_ROUTED),
    "qwen35": (QWEN35, {"num_experts": 16, "moe_intermediate_size": 128, "full_attention_interval": 2}),
    "gpt-oss": (GPT_OSS, {"num_local_experts": 16, "pad_token_id": 0}),
    "nemotron": (NEMOTRON, FEW_ROUTED | {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3}),
}


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    mocked = MockedVllm(tmp_path_factory.mktemp("mocked"))
    yield mocked
    mocked.close()


@pytest.fixture(autouse=True)
def untidy_shell(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in {
        "VLLM_API_KEY": "another service's",
        "VLLM_USE_RUST_FRONTEND": "1",
        "VLLM_PLUGINS": "another_plugin",
        "VLLM_MLA_DISABLE": "1",
        "VLLM_RELOAD_MODE": "direct",
        "VLLM_PORT": "tcp://127.0.0.1:8000",
        "TORCH_COMPILE_DISABLE": "1",
        "MOERL_VLLM_CPU": "1",
    }.items():
        monkeypatch.setenv(name, value)


def launch(vllm, spec, recipe, placement, gpus, max_length=600):
    command = vllm_command.server_command(spec, recipe, placement, gpus, URL, max_length)
    return Launch(command, vllm_command.server_environment(spec, recipe, placement, gpus, vllm.scratch))


def assert_sound(settings, compilation="VLLM_COMPILE"):
    assert settings["needs_nvcc"] == [] and settings["logits"] == torch.float32
    assert not settings["api_key"] and not settings["rust_frontend"]
    assert (settings["compilation"], settings["graphs"]) == (compilation, "FULL_AND_PIECEWISE")
    assert settings["async_scheduling"] and settings["prefix_caching"]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *((name, []) for name in GPU_RECIPES),
        ("qwen3-30b-lora-4gpu", FP8 + FP8_CACHE),
        ("qwen3-30b-lora-4gpu", SCALED_CACHE + SPECULATION),
        slow("moonlight-4gpu", FP8 + FP8_CACHE),
        slow("moonlight-4gpu", SPECULATION),
        slow("qwen3-30b-lora-4gpu", ["rollout.top_p=0.9", *SPECULATION]),
        slow("granite-gsm8k", ["rollout.dtype=float32"]),
    ],
)
def test_vllm_accepts_each_shipped_recipes_servers(vllm, tmp_path, name, overrides):
    recipe = load_recipe(name, overrides)
    spec = ModelSpec.read(save_config(recipe.model.path, tmp_path))
    length = recipe.rollout.max_new_tokens + PROMPT_TOKENS
    machine = Machine(recipe.cluster.max_gpus, 79.6 * 2**30, math.inf)
    placement = make_plan(recipe, Workload(spec, length), machine).placement
    for gpus in {placement.servers[0], placement.servers[-1]}:  # one has CUDA IPC, and the others NCCL
        settings = vllm.run("settings", launch(vllm, spec, recipe, placement, gpus, length))
        assert_sound(settings, "NONE" if recipe.model.path == QWEN35 else "VLLM_COMPILE")  # its kernels come fused
        told = settings["told"]
        assert told["returns_routes"] and told["logprobs_mode"] == "processed_logprobs"
        assert (told["ranks"], told["max_length"], told["logits_dtype"]) == (len(gpus), length, "float32")
        assert told["returns_kept_sets"] == (recipe.rollout.top_p < 1)
        assert told["has_cache_scales"] == (SCALED_CACHE[0] in overrides)
        assert told["speculative_tokens"] == recipe.rollout.speculative_tokens
        assert settings["sleeps"] == placement.time_shared
        assert settings["scoring"] == ("sigmoid" if spec.config.model_type == "deepseek_v3" else None)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("qwen3.5-35b-lora-1gpu", []),
        ("gpt-oss-20b-lora-1gpu", []),
        ("nemotron-3-nano-lora-2gpu", []),
        slow("qwen3.5-35b-8gpu", FP8_CACHE),
        slow("qwen3.5-35b-8gpu", ["cluster.rollout_tensor=4"]),
        slow("glm-4.7-flash-lora-1gpu", FP8_CACHE),
        slow("qwen3-30b-lora-4gpu", []),
        ("qwen3-30b-lora-4gpu", SCALED_CACHE + SPECULATION),
        slow("gpt-oss-20b-lora-1gpu", SCALED_CACHE + SPECULATION),
        slow("glm-4.7-flash-lora-1gpu", SPECULATION),
        slow("qwen3.5-35b-8gpu", SCALED_CACHE),
        slow("nemotron-3-nano-lora-2gpu", SCALED_CACHE),
    ],
)
def test_the_smallest_cache_that_moerl_allows_is_paged_as_vllm_pages_it(vllm, tmp_path, name, overrides):
    recipe = load_recipe(name, [*overrides, "rollout.max_concurrent=40"])
    spec, length = ModelSpec.read(save_config(recipe.model.path, tmp_path)), recipe.rollout.max_new_tokens + 260
    placement = place(recipe, spec.arch, recipe.cluster.max_gpus)
    paging = kv_cache.sampler_paging(spec.arch, recipe, placement, length)
    least = kv_cache.least_cache_bytes(paging, recipe, placement)
    recipe = recipe.with_changes(rollout={"kv_cache_gib": least / 2**30})
    real = vllm.run("paging", launch(vllm, spec, recipe, placement, placement.servers[0], length))
    needed = max(real.pop("admission_blocks"), real.pop("sequences") * paging.has_states)
    assert real.pop("blocks") == needed + 1 and real.items() <= vars(paging).items()


@pytest.mark.slow
def test_a_hybrid_teachers_cache_has_a_block_for_each_of_its_sequences(vllm, tmp_path):
    spec = ModelSpec.read(save_config(QWEN35, tmp_path))
    placement = place(load_recipe("granite-gsm8k"), spec.arch, 1)
    command = vllm_command.teacher_command(spec.folder, 16, placement, URL, 600)
    real = vllm.run("paging", Launch(command, vllm_command.base_environment(placement, (0,), vllm.scratch)))
    assert real["blocks"] >= real["sequences"]


def test_vllm_accepts_a_teacher_and_moerl_serve(vllm, tmp_path):
    recipe = load_recipe("qwen3-30b-lora-4gpu", [])
    spec = ModelSpec.read(save_config(QWEN, tmp_path))
    placement = serve._place(recipe, spec, Machine(2, 79.6 * 2**30, math.inf))
    teacher = Launch(
        vllm_command.teacher_command(spec.folder, 16, placement, URL, 600),
        vllm_command.base_environment(placement, (0,), vllm.scratch),
    )
    for server in (teacher, launch(vllm, spec, recipe, placement, (0, 1))):
        assert_sound(vllm.run("settings", server))
    assert vllm.run("flashinfer_in_worker", teacher) == []


def synced(vllm, folder, model, overrides):
    """What the second of two GPUs' servers makes of two syncs."""
    hub_name, changes = MODELS[model]
    spec = ModelSpec.read(save_config(hub_name, folder, **SMALL | changes))
    recipe = load_recipe("granite-gsm8k", ["cluster.max_gpus=2", *overrides])
    placement = place(recipe, spec.arch, 2)
    server = launch(vllm, spec, recipe, placement, placement.servers[-1])
    return vllm.run("syncs", server, folder, recipe, placement.time_shared)


QUICK = [
    ("granite", RESIDENT),
    ("olmoe", TURNS + FP8),
    ("qwen", TURNS),
    ("qwen", RESIDENT + FP8 + ATTENTION_LORA),
    ("moonlight", TURNS),
    ("qwen35", TURNS),
    ("gpt-oss", RESIDENT + ATTENTION_LORA),
    ("nemotron", TURNS),
    ("deepseek", TURNS + FP8 + FP8_CACHE),
    ("qwen", TURNS + FP8 + SCALED_CACHE + SPECULATION),
]
VARIANTS = [TURNS, TURNS + FP8, TURNS + FP8_CACHE, RESIDENT + ATTENTION_LORA, RESIDENT + FP8 + ATTENTION_LORA]


@pytest.mark.parametrize(
    ("model", "overrides"),
    QUICK + [slow(model, variant) for model in MODELS for variant in VARIANTS if (model, variant) not in QUICK],
    ids=lambda value: value if isinstance(value, str) else " ".join(value[1:]),
)
def test_packed_syncs_reach_the_cuda_model_and_the_check_sees_one_that_is_skipped(vllm, tmp_path, model, overrides):
    facts, is_fp8 = synced(vllm, tmp_path, model, overrides), FP8[0] in overrides
    assert facts["first"] is None and facts["second"] is None
    assert "the weight sync was skipped" in facts["unsent"]
    assert facts["moved"] == facts["not_finite"] == [], "CUDA graphs hold the addresses"
    assert all(error <= (0.04 if is_fp8 else 0) for error in facts["latent_errors"])
    assert facts["logits"] == torch.float32
    assert not [kernel for kernel in facts["kernels"] if "flashinfer" in kernel.lower() or "deepgemm" in kernel.lower()]
    assert any("Triton" in kernel for kernel in facts["kernels"])

    assert facts["activation_scales"] == ({"token"} if is_fp8 else set()) and bool(facts["rounded"]) == is_fp8
    assert not [name for name in facts["rounded"] if name.endswith(("gate.weight", "lm_head.weight"))]
    counts = facts["counts"]
    assert counts["loads"] == counts["chunks"] < counts["tensors"]
    assert bool(counts["emptied"]) == (TURNS[1] in overrides), "a trainer that stays would take the memory"


def built(vllm, folder, family, sent, *flags, **settings):
    """What `cases.built` finds in a small model of a `family` of transformers'."""
    sizes = {"vocab_size": 272, "hidden_size": 64, "intermediate_size": 64, "eos_token_id": 0, "bos_token_id": 0}
    config = getattr(transformers, f"{family}Config")(**sizes, **settings, architectures=[f"{family}ForCausalLM"])
    config.save_pretrained(folder)
    command = ["serve", str(folder), "--tokens-only", "--load-format=dummy", "--moe-backend=triton", *flags]
    environment = vllm_command.base_environment(SimpleNamespace(device="cuda", gpus_per_node=1), (0,), vllm.scratch)
    return vllm.run("built", Launch([*command, "--dtype=bfloat16", "--max-model-len=64"], environment), sent)


@pytest.mark.parametrize("family", ["DeepseekV3", "Glm4MoeLite"])
def test_only_latent_attentions_norms_ignore_the_configs_epsilon(vllm, tmp_path, family):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32, "first_k_dense_replace": 1}
    sizes = {"num_hidden_layers": 2, "n_routed_experts": 16, "moe_intermediate_size": 32}
    epsilons, _ = built(vllm, tmp_path, family, {}, **heads, **sizes, rms_norm_eps=1e-3)
    assert {(name.rpartition(".")[2], epsilon) for name, epsilon in epsilons.items()} == {
        *((name, 1e-6) for name in ("q_a_layernorm", "kv_a_layernorm")),
        *((name, 1e-3) for name in ("input_layernorm", "post_attention_layernorm", "norm")),
    }


def test_mambas_decay_rates_are_rounded_correctly(vllm, tmp_path):
    a_log = torch.linspace(-5, 3, 1024)
    sizes = {"hybrid_override_pattern": "M*", "mamba_num_heads": len(a_log), "mamba_head_dim": 2}
    _, vectors = built(vllm, tmp_path, "NemotronH", {"backbone.layers.0.mixer.A_log": a_log}, **sizes)
    assert vectors["model.layers.0.mixer.A"] == torch.tensor([-math.exp(value) for value in a_log.tolist()]).tolist()


def test_gpt_oss_takes_plain_weights_once_its_quantisation_is_overridden(vllm, tmp_path):
    settings = {"num_hidden_layers": 2, "num_local_experts": 8, "quantization_config": {"quant_method": "mxfp4"}}
    sent, override = {"model.norm.weight": torch.full((64,), 3.0)}, '--hf-overrides={"quantization_config": null}'
    _, vectors = built(vllm, tmp_path, "GptOss", sent, override, **settings)
    assert vectors["model.norm.weight"] == [3.0] * 64
