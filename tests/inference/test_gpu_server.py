"""What a vLLM server does only on a GPU, as far as its own code can show that here."""

import json

import pytest
import torch

from moerl.inference import vllm_command
from moerl.models.spec import ModelSpec
from moerl.planning.placement import place
from moerl.runtime.fingerprints import fingerprints, served_fingerprints
from moerl.training.verification import check_weights
from tests.support.models import stored_tensors
from tests.support.training import make_recipe

pytestmark = pytest.mark.integration


def flags_on_one_gpu(folder, **sections):
    recipe, spec = make_recipe(offload={"trainer": True}, **sections), ModelSpec.read(folder)
    command = vllm_command.server_command(spec, recipe, place(recipe, spec.arch, 1), (0,), "http://127.0.0.1:1", 64)
    return dict(part.partition("=")[::2] for part in command)


def test_joined_latent_projections_pass_the_weight_check_unless_one_is_wrong(tiny_model):
    config, stored = ModelSpec.read(tiny_model("deepseek")).config, stored_tensors(tiny_model("deepseek"))
    layer = "model.layers.1.self_attn."
    apart = {name: stored[name] for name in (f"{layer}q_a_proj.weight", f"{layer}kv_a_proj_with_mqa.weight")}
    expected, joined = [fingerprints([pair]) for pair in apart.items()], torch.cat(list(apart.values()))

    def fault():
        held = served_fingerprints({f"{layer}fused_qkv_a_proj.weight": joined}, config, joined.dtype)
        return check_weights("now", "vllm", held, expected).fault

    assert fault() is None
    joined[-1] *= 2
    assert "kv_a_proj_with_mqa" in fault()


def test_a_teacher_on_the_gpu_fixes_the_size_of_the_samplers_cache(tiny_model):
    alone, taught = flags_on_one_gpu(tiny_model()), flags_on_one_gpu(tiny_model(), distill={"teacher": "any"})
    assert "--kv-cache-memory-bytes" not in alone and "--kv-cache-memory-bytes" in taught
    assert float(taught["--gpu-memory-utilization"]) < float(alone["--gpu-memory-utilization"])


def test_fp8_leaves_the_routers_alone_in_vllms_own_reading(tiny_model):
    from vllm.config.quantization import resolve_quantization_config
    from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer

    flags = flags_on_one_gpu(tiny_model(), rollout={"quantization": "fp8"})
    ignored = resolve_quantization_config(flags["--quantization"], json.loads(flags["--quantization-config"])).ignore
    for layer, is_left in (("gate", True), ("gate_up_proj", False), ("experts", False)):
        assert should_ignore_layer(f"model.layers.0.mlp.{layer}", ignored, use_fnmatch=True) == is_left
