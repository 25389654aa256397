"""The description of an architecture, whose hash a stored run must find again to resume."""

import json
from pathlib import Path

import pytest

from moerl.models.identity import describe_architecture
from moerl.models.spec import ModelSpec
from moerl.runs.manifest import sha256
from tests.support.models import VARIANTS

RELEASED = json.loads((Path(__file__).parents[1] / "formats/v1_architectures.json").read_text())


def describe(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return describe_architecture(ModelSpec.read(folder))


@pytest.mark.parametrize("variant", RELEASED)
def test_an_older_family_hashes_as_it_did_in_the_release(tiny_model, tmp_path, variant):
    config = json.loads((tiny_model(variant.removesuffix("-no-dense")) / "config.json").read_text())
    if variant.endswith("-no-dense"):
        config |= {"first_k_dense_replace": 0, "n_shared_experts": 0}
    assert sha256(describe(config, tmp_path)) == RELEASED[variant]


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("qwen35-text", {"layer_types": ["full_attention", "linear_attention"]}),
        ("qwen35-text", {"linear_conv_kernel_dim": 3}),
        ("qwen-next", {"norm_topk_prob": True}),
        ("gpt-oss", {"sliding_window": 7}),
        ("glm-flash", {"routed_scaling_factor": 1.0}),
        ("nemotron", {"hybrid_override_pattern": "ME-*ME"}),
        ("nemotron", {"moe_latent_size": 32}),
        ("granite-hybrid", {"position_embedding_type": "rope"}),
        ("llama", {"attention_bias": False}),
    ],
    ids=str,
)
def test_changing_a_block_of_a_newer_family_changes_the_description(tmp_path, variant, changes):
    config_class, arguments, _ = VARIANTS[variant]
    config = arguments | {"model_type": config_class.model_type}
    assert describe(config, tmp_path) == describe(config | {"use_cache": False}, tmp_path)
    assert describe(config, tmp_path) != describe(config | changes, tmp_path)
