"""The published models' configs and tensor names, without their weights."""

import json
import re

import pytest

from moerl.errors import InputError
from moerl.models.spec import ModelSpec

LATENT = {f"backbone.layers.N.mixer.fc{number}_latent_proj.weight" for number in (1, 2)}
UNLISTED = {"nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16": LATENT, "Qwen/Qwen3.5-27B": {"lm_head.weight"}}
"""Tensors that the reference names only in its notes, because its lists come from tiny models."""


@pytest.fixture
def models(shared_file):
    return json.loads(shared_file("reference/newer_model_shapes.json").read_text())


def read(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return ModelSpec.read(folder)


def supported(models):
    chosen = {name: model for name, model in models.items() if "parameters" in model and "gemma" not in name}
    assert len(chosen) >= 12
    return chosen


def pattern(name):
    return re.sub(r"experts\.\d+", "experts.E", re.sub(r"layers\.\d+", "layers.N", name))


def test_the_plan_prints_each_references_count(moerl, models, tmp_path):
    roomy = ["--gpus", 1, "--gpu-memory", 99999, "--host-memory", 99999]  # so that no overrides are searched for
    for name, model in supported(models).items():
        read(model["config"], tmp_path)
        _, out, error = moerl("plan", "quickstart", f"model.path={tmp_path}", "router.replay=none", *roomy)
        assert out.startswith(f"{model['parameters']['text']:,} parameters"), name + out + error


def test_the_weight_map_accounts_for_every_published_name_and_no_other(models, tmp_path):
    for name, model in supported(models).items():
        spec = read(model["config"], tmp_path)
        published = set(model["tensor_names"]) | UNLISTED.get(name, set())
        if spec.quantisation:
            parts = spec.quantisation.parts(dict.fromkeys(published))
            published = published.difference(*parts.values()) | parts.keys()
        shapes = {}
        for entry in spec.weights:
            if entry.by_expert and entry.layer != spec.arch.moe_layer_numbers[0]:
                continue  # every layer's experts have the same patterns, and listing them all takes seconds
            layouts = [layout.shapes for layout in (entry.in_memory, *entry.alternatives)]
            matching = [layout for layout in layouts if published.issuperset(map(pattern, layout))]
            assert matching, f"{name} has no tensors for {entry.name}"
            shapes |= matching[0]
        assert set(map(pattern, shapes)) == published, name
        assert len(spec.carried.claimed_layers) == model.get("mtp_layers", 0), name
        assert (spec.carried.vision is not None) == model["vision_tower"], name


def test_gemma_4_and_qwen4_are_refused_by_name_with_the_reason(models, tmp_path):
    with pytest.raises(InputError, match=r"'gemma4' is not supported, because Gemma 4's .* 512 wide"):
        read(models["google/gemma-4-26B-A4B"]["config"], tmp_path)
    with pytest.raises(InputError, match=r"'qwen4_moe' is not supported, because Qwen4 .* n-gram table"):
        read({"model_type": models["Qwen/Qwen4-35B-A3B"]["facts"][0]["model_type"]}, tmp_path)
