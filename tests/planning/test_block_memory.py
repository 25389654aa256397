"""Each kind of block's estimate of its activations, against what its module holds."""

import json
import os
import subprocess
import sys

import pytest
import simulated_h100

from moerl.runtime.job import Layout
from tests.support.block_memory import planned_over_measured
from tests.support.jobs import ROOT
from tests.support.marks import slow
from tests.support.published import GLM_FLASH, GPT_OSS, NEMOTRON, QWEN35, save_config

LORA = {"lora": {"rank": 8}}
VOCAB = {"vocab_size": 256, "pad_token_id": 0, "eos_token_id": 0}
# One of each block, with few experts.
SHORT = {
    "qwen35": (QWEN35, {"num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 16}),
    "gpt-oss": (GPT_OSS, {"num_hidden_layers": 2, "num_local_experts": 8}),
    "glm": (GLM_FLASH, {"num_hidden_layers": 2, "n_routed_experts": 8}),
    "nemotron": (NEMOTRON, {"hybrid_override_pattern": "ME*-", "n_routed_experts": 8}),
    "latent": (
        NEMOTRON,
        {"hybrid_override_pattern": "ME", "n_routed_experts": 8, "moe_latent_size": 1024, "n_groups": 1},
    ),
}
_NEMOTRON = {"mamba_num_heads": 8, "moe_intermediate_size": 128, "moe_shared_expert_intermediate_size": 256}
NARROW = {
    "qwen35": {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_key_value_heads": 1, "head_dim": 128}
    | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128},
    "gpt-oss": {"intermediate_size": 256, "num_key_value_heads": 2, "sliding_window": 32},
    "glm": {"moe_intermediate_size": 128, "num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 64},
    "nemotron": _NEMOTRON | {"n_groups": 2},
    "latent": _NEMOTRON | {"moe_latent_size": 64},
}


def assert_close_or_above(ratios):
    """What is saved is counted exactly. The peak is a bound, which adds up scratch that is not all needed at once."""
    print({block: f"saved {saved - 1:+.0%}, peak {peak - 1:+.0%}" for block, (saved, peak) in ratios.items()})
    assert all(0.95 < saved < 1.05 and 0.97 < peak < 1.5 for saved, peak in ratios.values()), ratios


@pytest.mark.parametrize("model", SHORT)
@pytest.mark.parametrize(
    ("layout", "sections"), [(Layout(), {}), slow(Layout(), LORA), slow(Layout(2, 2, 2), {})], ids=["all", "lora", "tp"]
)
def test_on_a_cpu(ranks, tmp_path, model, layout, sections):
    (hub_name, changes), common = SHORT[model], {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 512}
    save_config(hub_name, tmp_path, **VOCAB | changes | common | NARROW[model])
    assert_close_or_above(ranks(layout.ranks).run(planned_over_measured, tmp_path, layout, 64, 241, **sections)[0])


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.timeout(1800)
@pytest.mark.skipif(bool(simulated_h100.obstacle()), reason=simulated_h100.obstacle() or "")
@pytest.mark.parametrize("gpus", [1, 4])
def test_at_full_width_on_simulated_h100s(tmp_path, gpus):
    folders = [save_config(hub_name, tmp_path / name, **VOCAB | changes) for name, (hub_name, changes) in SHORT.items()]
    command = [sys.executable, "-m", "tests.support.block_memory", str(gpus), *folders]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tools")}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    by_model = json.loads(done.stdout.splitlines()[-1])
    assert_close_or_above({f"{name}: {block}": pair for name, own in by_model.items() for block, pair in own.items()})
