"""`tools/simulate_h100.py`, and the plan against what it finds."""

import json
import re
import subprocess
import sys

import pytest
import simulated_h100
from made_up_job import with_layers

from moerl.config.loading import load_recipe
from moerl.errors import InputError
from moerl.models.spec import ModelSpec
from tests.support.jobs import ROOT
from tests.support.published import GPU_RECIPES, NEMOTRON, save_config

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(bool(simulated_h100.obstacle()), reason=simulated_h100.obstacle() or ""),
]


def simulate(folder, recipe, *arguments):
    model = save_config(load_recipe(recipe).model.path, folder)
    command = [sys.executable, ROOT / "tools/simulate_h100.py", recipe, f"model.path={model}", *arguments, "--json"]
    process = subprocess.run(command, capture_output=True, text=True)
    return json.loads(process.stdout) if process.returncode == 0 else pytest.fail(process.stderr[-4000:])


def test_two_layers_of_a_real_recipe_stay_within_the_plan_and_compile_every_kernel_for_the_h100(tmp_path):
    report = simulate(tmp_path, "olmoe-2gpu", "--layers=2", "rollout.prompts_per_step=8")
    assert report["reserved_gib"] <= report["planned_gib"]
    # Each rank's half of the experts and of Adam's state leaves. The other weights are 0.45 GiB.
    assert report["to_host_gib"] == pytest.approx((0.806 + 0.24 * 2) * 1e9 / 2**30 + 6 * 1.045e9 / 2**30, rel=0.02)
    assert report["pageable_gib"] < 0.001 and report["host_waits_per_layer"] == 0 and report["launches"] > 1000
    launched = set(re.findall(r"\b(_\w+)\[", (ROOT / "moerl/backend/ops/fused.py").read_text()))
    assert report["triton_variants"].keys() == launched and max(report["triton_variants"].values()) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("settings", [["rollout.top_p=0.9"], ["rollout.top_k=200", "entropy.bonus_coef=0.01"]], ids=str)
def test_kept_sets_and_score_centering_stay_within_the_plan_and_never_wait(tmp_path, settings):
    more = ["rollout.prompts_per_step=8", "mismatch.score_centering=true", "train.passes=2", *settings]
    report = simulate(tmp_path, "olmoe-2gpu", "--layers=2", *more)
    assert report["reserved_gib"] <= report["planned_gib"]
    assert report["pageable_gib"] < 0.001 and report["host_waits_per_layer"] == 0


def test_every_published_config_can_be_cut_to_its_first_layers(shared_file, tmp_path):
    models = json.loads(shared_file("reference/newer_model_shapes.json").read_text())
    configs = [model["config"] for name, model in models.items() if "config" in model and "gemma" not in name]
    (cut := tmp_path / "cut").mkdir()
    recipe = load_recipe("olmoe-1gpu", [f"model.path={tmp_path}"])
    for config in configs:
        (tmp_path / "config.json").write_text(json.dumps(config))
        for layers in (2, 7):
            with_layers(recipe, layers, cut)
            assert ModelSpec.read(cut).arch.stack == ModelSpec.read(tmp_path).arch.stack[:layers]
    save_config(NEMOTRON, tmp_path)
    with pytest.raises(InputError, match="must reach a layer with experts"):
        with_layers(recipe, 1, cut)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["qwen3.5-35b-lora-1gpu", "nemotron-3-nano-lora-2gpu"])
def test_two_layers_of_a_hybrid_stay_within_the_plan_although_neither_has_attention(tmp_path, recipe):
    report = simulate(tmp_path, recipe, "--layers=2", "rollout.prompts_per_step=8")
    assert report["layers"] == 2 and report["reserved_gib"] <= report["planned_gib"]


@pytest.mark.slow
def test_a_pipelines_stages_exchange_their_scores(tmp_path):
    layout = ["cluster.max_gpus=2", "cluster.colocate=true", "parallel.pipeline=2"]
    report = simulate(tmp_path, "granite-gsm8k", "--layers=4", *layout)
    assert "pipeline" in report["placement"] and report["reserved_gib"] <= report["planned_gib"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("recipe", GPU_RECIPES)
@pytest.mark.parametrize("recompute", ["auto", "true"])
def test_each_recipe_at_full_size_is_within_its_plan_and_copies_little(tmp_path, recipe, recompute):
    report = simulate(tmp_path, recipe, f"train.recompute={recompute}")
    print(recipe, {name: value for name, value in report.items() if isinstance(value, int | float)})
    assert report["reserved_gib"] <= report["planned_gib"]
    # Under auto the activations fill the GPU, and the allowance for uneven experts is half of them.
    assert report["planned_gib"] <= 1.15 * report["reserved_gib"] or recompute == "auto"
    assert report["pageable_gib"] <= 0.1
    assert report["to_host_gib"] < 1 or recipe not in ("granite-gsm8k", "qwen3-30b-lora-1gpu")


def test_without_a_compiler_it_says_so(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    process = subprocess.run([sys.executable, ROOT / "tools/simulate_h100.py", "olmoe-1gpu"], capture_output=True)
    assert process.returncode == 2 and b"needs a C compiler" in process.stderr


@pytest.mark.slow
def test_an_expert_parallel_layer_never_waits_and_takes_at_most_120_launches(tmp_path):
    options = "cluster.max_gpus=2", "lora.rank=0", "train.recompute=true", "rollout.prompts_per_step=4"
    two, four = (simulate(tmp_path, "qwen3-30b-lora-4gpu", f"--layers={layers}", *options) for layers in (2, 4))
    assert four["host_waits_per_layer"] == 0
    assert 60 < (four["microbatch_launches"] - two["microbatch_launches"]) / 2 <= 120


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_qwen3_30b_with_lora_trains_responses_of_32768_tokens_on_one_gpu(tmp_path):
    long = "rollout.max_new_tokens=32768", "train.max_tokens_per_microbatch=33792"
    report = simulate(tmp_path, "qwen3-30b-lora-1gpu", *long)
    assert "host memory" in report["placement"] and report["reserved_gib"] <= report["planned_gib"] < 77
