"""Whole runs with the stability features on: what they record, and what survives a resume."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from moerl.backend.weights import Weights
from moerl.config.objective import PRESETS
from tests.support.jobs import EVERY_FEATURE, ONE_RANK
from tests.support.models import assert_identical, stored_tensors
from tests.support.oracle import Oracle


@pytest.mark.parametrize("name", [*PRESETS, "{folder}/mine.py:loss"])
def test_every_objective_trains_and_only_grpo_keeps_a_reference(ranks, tiny_job, monkeypatch, name):
    job = tiny_job()
    (job.folder / "mine.py").write_text("def loss(logprobs, advantages): return -advantages * logprobs")
    if name != "grpo":
        monkeypatch.delattr(Weights, "read_changing")
    job.train_on(
        ranks(1), ONE_RANK, "train.steps=2", "data.eval={}", f"objective.name={name.format(folder=job.folder)}"
    )
    last = job.run.read_metrics()[-1]
    assert last["optim/grad_norm"] > 0 and last["policy/drift_kl"] > 0
    assert job.run.reference.exists() == (last.get("policy/reference_kl", 0) > 0) == (name == "grpo")


@pytest.mark.slow
def test_a_resumed_run_keeps_its_reference_probe_bonus_and_problem_order(ranks, tiny_job, tiny_model):
    job = tiny_job()
    warm_start = ["warm_start.max_updates=2", "warm_start.batch_size=4", "warm_start.lr=1e-3"]

    def results():
        job.train_on(ranks(2), *EVERY_FEATURE, *warm_start, "train.steps=4", "checkpoint.every=2")
        return job.timeless_metrics(), job.rollouts(4), job.run.router_statistics(4).read_bytes()

    first, weights, reference = results(), stored_tensors(job.run.model), stored_tensors(job.run.reference)
    assert [row["entropy/bonus"] for row in first[0][1:]] == pytest.approx([0, 0.005, 0.01, 0.015])
    for other in (weights, stored_tensors(tiny_model())):
        assert not any(reference[name].equal(other[name]) for name in reference), "it is the warm start's result"
    shutil.rmtree(job.run.model)
    shutil.rmtree(job.run.checkpoint(4))
    assert results() == first
    assert_identical(stored_tensors(job.run.model), weights)
    assert_identical(stored_tensors(job.run.reference), reference)


@pytest.mark.parametrize("lost", ["reference", "probe"])
def test_a_lost_record_of_the_initial_policy_is_not_replaced_by_a_later_one(moerl, ranks, tiny_job, lost):
    job, settings = tiny_job(), [ONE_RANK, "objective.name=grpo", "data.eval={}"]
    job.train_on(ranks(1), *settings, "train.steps=1")
    getattr(job.run, lost).rename(job.folder / "elsewhere")
    status, _, error = moerl("train", job.recipe, *settings, "train.steps=2", "--dry-run")
    assert status == 2 and f"{getattr(job.run, lost)} is missing" in error


def test_rollouts_show_the_advantages_that_a_kl_penalty_left(ranks, tiny_job, tiny_model):
    job = tiny_job()
    kl = ["objective.kl_coef=0.5", "objective.kl_in=reward", "objective.advantage=rloo", "router.replay=none"]
    job.train_on(ranks(2), *kl, "train.steps=1")
    assert {row["kl_penalty"] for row in job.rollouts(1)} == {0}
    old, initial = Oracle(job.run.model), Oracle(tiny_model())
    job.train_on(ranks(2), *kl, "train.steps=2")
    rows = job.rollouts(2)
    for row in rows:
        ids = row["prompt_ids"], row["response_ids"]
        assert row["kl_penalty"] == pytest.approx(
            0.5 * (old.logprobs(*ids) - initial.logprobs(*ids)).sum().item(), abs=1e-4
        )
        others = [
            other["reward"] - other["kl_penalty"]
            for other in rows
            if other["group"] == row["group"] and other is not row
        ]
        assert row["advantage"] == pytest.approx(row["reward"] - row["kl_penalty"] - np.mean(others))


def test_drift_is_the_distance_between_the_initial_and_the_exported_model(ranks, tiny_job, tiny_model):
    job = tiny_job()
    job.train_on(ranks(2), "train.steps=3", "router.probe_every=2", "rollout.temperature=0.8", "optimizer.lr=1e-2")
    stored = load_file(job.run.probe)
    prompts, responses = (stored[f"{p}_ids"].split(stored[f"{p}_lengths"].tolist()) for p in ("prompt", "response"))

    def view(folder):
        oracle, tokens, routers = Oracle(folder), [], []
        for prompt, response in zip(prompts, responses, strict=True):
            tokens.append(oracle.distribution(prompt.tolist(), response.tolist(), 0.8).exp())
            routers.append(oracle.router_logits[-len(response) :].softmax(-1))
        return torch.cat(tokens).detach(), torch.cat(routers).detach()

    (tokens_0, routers_0), (tokens, routers) = view(tiny_model()), view(job.run.model)
    rows, layers = job.run.read_metrics(), np.load(job.run.router_statistics(3))
    assert [row["step"] for row in rows if "router/drift" in row] == [2, 3]
    assert rows[3]["policy/drift_kl"] == pytest.approx(
        (tokens_0 * (tokens_0 / tokens).log()).sum(-1).mean().item(), rel=1e-3
    )
    still_chosen = (routers_0.topk(2).indices[..., None] == routers.topk(2).indices[..., None, :]).any(-1)
    for name, by_layer in {
        "drift": (2 * (routers_0 * routers).sqrt().sum(-1).arccos()).mean(0),
        "drift_kl": (routers_0 * (routers_0 / routers).log()).sum(-1).mean(0),
        "drift_flip_rate": 1 - still_chosen.double().mean((0, 2)),
    }.items():
        assert layers[name] == pytest.approx(by_layer.numpy(), rel=1e-3) and by_layer.min() > 0
        assert rows[3][f"router/{name}"] == pytest.approx(by_layer.mean().item(), rel=1e-3)

    tokens = sum(len(row["prompt_ids"]) + len(row["response_ids"]) - 1 for row in job.rollouts(3))
    assert layers["load"].shape == (2, 8) and layers["load"].sum(1).tolist() == [2 * tokens] * 2
    images = EventAccumulator(str(job.run.tensorboard), {"images": 0}).Reload().Images("router/load")
    assert [(image.step, image.width // image.height) for image in images] == [(1, 4), (2, 4), (3, 4)]

    job.run.rewind(None)
    assert not list((job.run.path / "router").iterdir())
