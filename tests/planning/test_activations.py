"""What the plan decides for the activations: which blocks are recomputed, and where their inputs wait."""

import math

import pytest

from moerl.config.loading import load_recipe
from moerl.planning.memory import FULLEST
from moerl.planning.plan import GIB, H100_BYTES, Machine, make_plan
from moerl.planning.search import workload_of
from tests.support.published import save_config

LONG = "rollout.max_new_tokens=32768", "train.max_tokens_per_microbatch=33792"


@pytest.fixture
def planned(tmp_path):
    def plan(name, *overrides, gpu_bytes=H100_BYTES):
        recipe = load_recipe(name, [f"model.path={save_config(load_recipe(name).model.path, tmp_path)}", *overrides])
        return make_plan(recipe, workload_of(recipe), Machine(recipe.cluster.max_gpus, gpu_bytes, math.inf))

    return plan


def test_auto_recomputes_less_the_more_memory_there_is_and_fills_it(planned):
    plans = [planned("qwen3-30b-lora-4gpu", gpu_bytes=gib * GIB) for gib in (48, 64, 79, 200)]
    shares = [plan.placement.recomputed for plan in plans]
    assert 1 > shares[0] > shares[1] > shares[2] > shares[3] == 0
    for training in (plan.phases[0] for plan in plans[:3]):
        assert FULLEST * training.limit - 2 * GIB < training.total <= FULLEST * training.limit


@pytest.mark.parametrize(("setting", "share"), [("true", 1), ("false", 0)])
def test_the_recipes_own_choice_stands(planned, setting, share):
    assert planned("qwen3-30b-lora-4gpu", f"train.recompute={setting}").placement.recomputed == share


def test_inputs_wait_in_host_memory_only_where_the_gpu_cannot_hold_them(planned):
    assert not planned("qwen3-30b-lora-4gpu", *LONG).placement.offloads_activations
    offloaded, kept = (planned("qwen3-30b-lora-1gpu", *LONG, f"offload.activations={on}") for on in ("auto", "false"))
    assert offloaded.placement.offloads_activations and not offloaded.overfull and kept.overfull
    blocks = 96 * offloaded.placement.recomputed
    assert offloaded.phases[-1].rows["activations"] == pytest.approx(blocks * 33792 * 2048 * 2)


def test_context_ranks_divide_the_activations(planned):
    whole, halved = (
        planned("qwen3-30b-8gpu", *LONG, "train.recompute=true", f"parallel.context={size}").phases[0].rows
        for size in (1, 2)
    )
    assert 0.5 < halved["activations"] / whole["activations"] < 0.6 and halved["weights"] == whole["weights"]
