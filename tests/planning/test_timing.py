"""The estimate of a step's time: its FLOPs and bytes against counts of real passes, and what is done with it."""

import itertools
import json
import math
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from moerl.backend import cpu_matmul, parallel
from moerl.batch import TokenSequence, divide_step
from moerl.config.loading import load_recipe
from moerl.errors import InputError
from moerl.models.blocks import Attention
from moerl.models.spec import ModelSpec
from moerl.planning.placement import place
from moerl.planning.plan import H100_BYTES, Machine, Workload, make_plan
from moerl.planning.search import fitting_overrides, workload_of
from moerl.planning.timing import (
    Lengths,
    Sampling,
    StepTime,
    Training,
    estimate_step,
    least_step_seconds,
    response_lengths,
)
from moerl.runs.directory import Progress
from moerl.supervisor.display import split_observer
from moerl.training.step import Learner
from tests.support.jobs import ONE_RANK
from tests.support.marks import slow
from tests.support.models import EXPERTS, LAYERS, TOP_K, edit_config
from tests.support.published import save_config
from tests.support.training import make_recipe, make_trainer

PROMPT, RESPONSE = 20, 100


@pytest.fixture
def job(tmp_path):
    """job(recipe, *overrides) is a shipped recipe at its real size, with its workload and its H100s."""

    def load(name, *overrides):
        folder = save_config(load_recipe(name).model.path, tmp_path)
        recipe = load_recipe(name, [f"model.path={folder}", *overrides])
        return recipe, workload_of(recipe), Machine(recipe.cluster.max_gpus, H100_BYTES, math.inf)

    return load


def estimate(recipe, work, machine, response=1800, tied=0.0):
    return estimate_step(recipe, work, make_plan(recipe, work, machine), Lengths(256, response, tied))


def _grouped_flops(left, right, *_, out_shape, **__):
    """Each row meets one expert's matrix, or in a weight's gradient adds to one."""
    return 2 * math.prod(left) * right[-1]


def _counted_step(folder, recipe, placement):
    """A rank's matmul FLOPs in a real step, and the bytes that it sends to other ranks' experts."""
    trainer, rng = (
        make_trainer(folder, recipe, placement.layout, recomputed=placement.recomputed),
        np.random.default_rng(0),
    )

    def sequence(group, advantage):
        routes = rng.random((PROMPT + RESPONSE - 1, LAYERS, EXPERTS)).argsort(-1)[..., :TOP_K].astype(np.uint8)
        routes[:PROMPT] = np.arange(TOP_K) + 2 * group  # a prompt is shared only with the same routes
        logprobs = np.full(RESPONSE, -5, np.float32)
        return TokenSequence([group] * PROMPT, rng.integers(99, size=RESPONSE).tolist(), advantage, logprobs, routes)

    groups = [[replace(sequence(group, sign), group=group) for sign in (-1.0, 1.0)] for group in range(4)]
    batches = divide_step(groups, 2, placement.layout.data, 1024, True)[parallel.rank()]
    sent, all_to_all = Counter(), dist.all_to_all_single

    def counting(arrived, rows, received=None, counts=None, **options):
        if counts and rows.is_floating_point():
            sent["bytes"] += rows[0].nbytes * (sum(counts) - counts[parallel.rank()])
        return all_to_all(arrived, rows, received, counts, **options)

    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten._grouped_mm: _grouped_flops})
    without_onednn = patch.object(cpu_matmul, "suits", return_value=False)  # the counter cannot see its matmuls
    with patch.object(dist, "all_to_all_single", counting), without_onednn, counter:
        Learner(trainer, recipe).step(batches, Progress(step=1), [0.0] * recipe.train.all_updates)
    products = counter.get_flop_counts()["Global"]
    return sum(flops for operator, flops in products.items() if "attention" not in str(operator)), sent["bytes"]


@pytest.mark.parametrize(
    ("recompute", "freeze", "passes"), [(True, [], 1), slow(False, ["*.experts.*"], 1), slow(True, [], 3)]
)
def test_flops_and_exchanged_bytes_are_those_of_a_real_step(ranks, tiny_model, tmp_path, recompute, freeze, passes):
    """Attention's own products are left out here. The test of the MFU's count covers them."""
    shutil.copy(tiny_model() / "config.json", tmp_path)
    edit_config(tmp_path, vocab_size=256, initializer_range=0.02)
    recipe = make_recipe(
        model={"init": "random", "freeze": freeze},
        rollout={"engine": "transformers", "prompts_per_step": 4, "group_size": 2, "max_new_tokens": RESPONSE},
        train={"updates_per_step": 2, "recompute": recompute, "passes": passes},
    )
    work = Workload(ModelSpec.read(tmp_path), PROMPT + RESPONSE)
    placement = place(recipe, work.spec.arch, 0)
    flops, sent = np.sum(ranks(2).run(_counted_step, tmp_path, recipe, placement), axis=0)
    with patch.object(Attention, "mixing_flops", return_value=0):
        training = Training(recipe, work, placement, Lengths(PROMPT, RESPONSE))
    assert training.flops() == pytest.approx(flops, rel=0.015)
    assert 2 * training.exchanged_bytes() == pytest.approx(sent, rel=0.04)


@pytest.mark.parametrize("variant", ["qwen", "gpt-oss", slow("glm-flash"), slow("qwen35"), slow("nemotron")])
def test_a_tokens_bytes_are_the_weights_in_use_and_transformers_cache(tiny_model, variant):
    model, rows, context = AutoModelForCausalLM.from_pretrained(tiny_model(variant)), 3, 90
    with torch.no_grad():
        (cache,) = (part for part in model(torch.ones(rows, context, dtype=int)).values() if hasattr(part, "layers"))
    held = 0
    for layer in cache.layers:
        held += sum(
            states.nbytes
            for states in (getattr(layer, name, None) for name in ("keys", "values"))
            if states is not None
        )
        for name in ("conv_states", "recurrent_states"):  # which are read and written
            held += 2 * sum(states.nbytes for states in getattr(layer, name, {}).values() if states is not None)
    spec, recipe = ModelSpec.read(tiny_model(variant)), make_recipe(rollout={"engine": "transformers"})
    choices = np.random.default_rng(0).random((2000, rows, spec.arch.experts)).argsort(-1)[..., : spec.arch.top_k]
    in_use = np.mean([len(np.unique(batch)) for batch in choices]) / spec.arch.experts
    weights = sum(
        weight.nbytes * (in_use if ".experts." in name else 1)
        for name, weight in model.named_parameters()
        if weight is not model.get_input_embeddings().weight or spec.arch.tied_embeddings
    )
    sampling = Sampling(recipe, Workload(spec, 128), place(recipe, spec.arch, 0), None, Lengths(1, 1))
    (estimated,) = sampling.token_bytes(np.array([rows]), np.array([context]))
    assert estimated == pytest.approx(weights + held, rel=0.015)


@pytest.mark.parametrize(("mean", "longest", "count"), [(1800, 8192, 256), (8000, 8192, 64), (1, 5, 2), (4, 4, 8)])
def test_the_lengths_have_the_mean_that_was_asked_for(mean, longest, count):
    lengths = response_lengths(mean, longest, count)
    assert lengths.mean() == pytest.approx(mean) and lengths.min() >= 1 and lengths.max() <= longest


@pytest.mark.parametrize(("concurrency", "tolerance"), [(256, 0.03), (32, 0.15)])
def test_sampling_takes_as_long_as_a_queue_that_is_served_token_by_token(job, concurrency, tolerance):
    recipe, work, _ = job("qwen3-30b-lora-1gpu", f"rollout.max_concurrent={concurrency}", "rollout.max_new_tokens=400")
    sampling = Sampling(recipe, work, place(recipe, work.spec.arch, 1), None, Lengths(0, 150))
    lengths = response_lengths(150, 400, recipe.rollout.prompts_per_step * recipe.rollout.group_size).round()
    lengths, done, batches = np.random.default_rng(0).permutation(lengths), np.zeros(len(lengths)), []
    while len(running := np.flatnonzero(done < lengths)[:concurrency]):
        batches.append((len(running), done[running].mean()))
        done[running] += 1
    assert sampling.seconds() == pytest.approx(sampling.token_seconds(*np.array(batches).T).sum(), rel=tolerance)


def test_what_saves_work_shortens_its_own_phase(job):
    def changed(*overrides, **lengths):
        return estimate(*job("qwen3-30b-lora-4gpu", *overrides), **lengths)

    usual, tied, scored_twice = changed(), changed(tied=0.5), changed("objective.kl_coef=0.1", tied=0.5)
    assert tied.collect == usual.collect and tied.update < 0.6 * usual.update < usual.update < scored_twice.update
    assert changed("train.recompute=true").update > usual.update
    assert changed("rollout.kv_cache_dtype=fp8").collect < usual.collect < changed(response=3600).collect
    split = ["offload.trainer=false", "cluster.colocate=false"]
    waiting, overlapping = changed(*split), changed(*split, "rollout.max_staleness=1")
    assert overlapping.update == waiting.update and overlapping.collect < waiting.collect - waiting.update
    assert waiting.sync < usual.sync


@pytest.mark.slow
def test_no_settings_that_fit_are_much_faster_than_those_that_the_search_finds(job):
    given = ["qwen3-30b-lora-4gpu", "cluster.trainer_ranks=1", "train.recompute=false"]
    recipe, work, machine = job(*given)
    assert make_plan(recipe, work, machine).overfull
    lengths = Lengths(256, 1800)
    found, seconds = fitting_overrides(recipe, work, machine, lengths), []
    choices = {
        "cluster.trainer_ranks": (1, 2, 4),
        "parallel.tensor": (1, 2),
        "parallel.context": (1, 2),
        "cluster.rollout_tensor": (1, 2, 4),
        "offload.trainer": ("true", "false"),
        "train.recompute": ("true", "auto"),
    }
    for values in itertools.product(*choices.values()):
        with suppress(InputError):
            other = job(*given, *map("{}={}".format, choices, values))[0]
            if not (plan := make_plan(other, work, machine)).overfull:
                seconds.append(estimate_step(other, work, plan, lengths).total)
                assert least_step_seconds(other, work, place(other, work.spec.arch, 4), lengths) <= seconds[-1]
    assert estimate(*job(*given, *found)).total < 1.05 * min(seconds) < 0.5 * max(seconds)


def test_the_search_recomputes_before_it_offloads_and_changes_nothing_else(job):
    assert fitting_overrides(*job("gpt-oss-20b-lora-1gpu", "train.recompute=false")) == ["train.recompute=auto"]


def test_the_command_gives_the_estimate_as_one_and_takes_the_expected_length(moerl, job):
    recipe, *_ = job("olmoe-2gpu")
    command = ["plan", "olmoe-2gpu", f"model.path={recipe.model.path}", "--gpus", 2, "--gpu-memory", 79]
    command += ["--host-memory", 999]
    usual, longer = (json.loads(moerl(*command, *more, "--json")[1]) for more in ([], ["--response-tokens", 900]))
    assert (usual["response_tokens"], longer["response_tokens"]) == (256, 900)
    assert list(usual["step_seconds"]) == ["collect", "update", "sync"] and min(usual["step_seconds"].values()) > 0
    assert all(longer["step_seconds"][phase] > 1.5 * usual["step_seconds"][phase] for phase in ("collect", "update"))
    assert "Estimated time of a step on H100s" in (out := moerl(*command)[1]) and "not a measurement" in out
    status, _, error = moerl(*command, "--response-tokens", 1025)
    assert status == 2 and "rollout.max_new_tokens, which is 1024" in error


@pytest.mark.parametrize(("steps", "measured"), [(9, "36 s (25 s waiting"), (2, "31 s (20 s waiting")])
def test_a_run_shows_its_split_once_beside_the_estimate_for_its_own_lengths(job, steps, measured):
    recipe, work, machine = job("olmoe-2gpu", f"train.steps={steps}", "optimizer.warmup_steps=0")
    observe = split_observer(recipe, work, make_plan(recipe, work, machine), 256)
    row = {"time/step": 99, "time/update": 7, "time/sync": 4, "response/length": 700, "reward/tied_groups": 0.25}
    rows = [{"step": 0}, *(row | {"step": step, "time/collect": 10 * step} for step in range(1, steps + 1))]
    (shown,) = filter(None, map(observe, rows))
    assert measured in shown and "7 s updating and 4 s syncing" in shown
    assert f"Estimated time of a step: {estimate(recipe, work, machine, 700, 0.25)}" in shown


def test_a_real_run_prints_the_times_that_it_recorded(ranks, tiny_job, capfd):
    job = tiny_job()
    job.train_on(ranks(1), ONE_RANK, "train.steps=2", "data.eval={}")
    row, shown = job.run.read_metrics()[-1], capfd.readouterr().err
    assert f"Measured time of a step:  {StepTime(row['time/collect'], row['time/update'], row['time/sync'])}" in shown
    assert f"for responses of {row['response/length']:.0f} tokens" in shown
