"""What only a real vLLM server can show: its guard, its sleep, and weights that change under running requests."""

import http.client
import re
import time
from contextlib import nullcontext
from itertools import chain
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch

from moerl.errors import InputError, RunError
from moerl.inference.engine import Sampling
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import in_chunks
from moerl.planning.placement import place
from moerl.runtime.background import in_thread
from moerl.supervisor.servers import claim_server, require_suitable_server
from moerl.vllm_plugin.guard import CLAIM
from tests.support.oracle import Oracle
from tests.support.servers import PROMPTS, SECRET, SERVED, client, shake
from tests.support.training import make_recipe


def gaps(oracle, prompt, completion):
    return np.abs(completion.logprobs - oracle.logprobs(prompt.ids, completion.ids).detach().numpy())


def largest_gap(engine, oracle):
    groups = engine.generate(PROMPTS, Sampling(2, 8, 1.0, ()))
    return max(
        gaps(oracle, prompt, each).max() for prompt, group in zip(PROMPTS, groups, strict=True) for each in group
    )


def status_of(server, method, route, secret=None):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)
    connection.request(method, route, headers={} if secret is None else {"Authorization": f"Bearer {secret}"})
    return connection.getresponse().status


def test_without_the_secret_every_route_but_health_answers_401(served):
    server, _, log = served("qwen")
    routes = {
        (method, re.sub(r"{.*?}", "x", route))
        for route, methods in re.findall(r"Route: (\S+), Methods: (.*)", log.read_text())
        for method in methods.split(", ")
    }
    assert {("POST", path) for path in ("/pause", "/collective_rpc", "/update_weights", "/sleep")} < routes
    for method, route in sorted(routes | {("OPTIONS", "/pause"), ("GET", "/metrics"), ("GET", "/health/../is_paused")}):
        statuses = {status_of(server, method, route, secret) for secret in (None, "", SECRET[:-1], SECRET + "x")}
        assert statuses == {200 if route == "/health" else 401}, route
    assert status_of(server, "GET", "/is_paused", SECRET) == 200 and SECRET not in log.read_text()


def test_after_sleep_has_poisoned_the_weights_waking_brings_the_new_ones(served, tmp_path):
    server, spec, _ = served("qwen")
    recipe = make_recipe(offload={"trainer": True}, model={"path": "x", "freeze": ["*.experts.*"]})
    engine, base, oracle = client([server], spec, recipe, tmp_path), Oracle(spec.folder), Oracle(spec.folder)
    engine.load_weights([oracle.weights()], version=0)
    for version in (1, 2):
        engine.generate(PROMPTS, Sampling(1, 2, 1.0, ()))  # fills the prefix cache
        engine.sync.sleep()
        (held,) = engine.fingerprints().values()
        assert held and all(np.isnan(tensor).all() for tensor in held.values())
        sync_plan = engine.sync.plan(whole=False)
        assert sync_plan.weights == spec.weights, "the frozen ones too"
        engine.load_weights(in_chunks([shake(oracle, version)], 100_000), version, sync_plan)
        assert largest_gap(engine, oracle) < 1e-4 and largest_gap(engine, base) > 0.01


@pytest.mark.parametrize("temperature", [1.0, 0.0])
def test_logits_that_are_not_finite_are_named_and_leave_the_server_alive(served, tmp_path, temperature):
    server, spec, _ = served("qwen")
    engine, oracle = client([server], spec, make_recipe(), tmp_path), Oracle(spec.folder)
    broken = {name: values.clone() for name, values in oracle.weights().items()}
    broken["lm_head.weight"][7] = torch.nan
    engine.load_weights([broken], version=0)
    with pytest.raises(RunError, match="The logits of vllm are not finite"):
        engine.generate(PROMPTS, Sampling(1, 4, temperature, ()))
    engine.load_weights([oracle.weights()], version=1)
    assert largest_gap(engine, oracle) < 1e-4


@pytest.mark.slow
def test_a_receiver_that_defers_its_loads_ends_three_syncs_of_tiny_chunks_like_a_fresh_load(served, tmp_path):
    server, spec, _ = served("granite")
    engine, oracle = client([server], spec, SERVED["granite"], tmp_path), Oracle(spec.folder)
    for version in range(3):
        # Sorted, so that one module's tensors arrive far apart.
        weights = dict(sorted(shake(oracle, version).items(), key=lambda pair: pair[0][::-1]))
        engine.load_weights(in_chunks([weights], 1), version)
        assert largest_gap(engine, oracle) < 1e-4


@pytest.mark.slow
def test_a_server_that_stayed_awake_keeps_its_frozen_weights(served, tmp_path):
    server, spec, _ = served("granite")
    engine, oracle = client([server], spec, SERVED["granite"], tmp_path), Oracle(spec.folder)
    assert engine.sync.plan(whole=False).weights == spec.weights, "a new job cannot know what the server holds"
    engine.load_weights([oracle.weights()], version=0)
    sync_plan = engine.sync.plan(whole=False)
    names = {name for entry in sync_plan.weights for name in entry.for_vllm.shapes}
    assert not any(".experts." in name for name in names)
    weights = shake(oracle, 1, names)
    engine.load_weights([{name: weights[name] for name in names}], 1, sync_plan)
    assert largest_gap(engine, oracle) < 1e-4


@pytest.mark.parametrize("sleeps", [False, True], ids=["paused", "asleep"])
def test_weights_change_under_a_running_response_and_each_token_knows_its_own(served, tmp_path, sleeps):
    server, spec, _ = served("qwen")
    engine = client([server], spec, make_recipe(rollout={"max_staleness": 1}, offload={"trainer": sleeps}), tmp_path)
    oracles = {version: Oracle(spec.folder) for version in (4, 5)}
    shake(oracles[5], 0)
    engine.load_weights([oracles[4].weights()], version=4)
    sampling, version = in_thread(engine.generate, PROMPTS[:1], Sampling(2, 200, 1.0, ())), 4
    while not sampling.done():  # versions alternate between the two models
        time.sleep(0.1)
        version += 1
        if sleeps:
            engine.sync.sleep()
        engine.load_weights([oracles[4 + version % 2].weights()], version)
    for completion in sampling.result()[0]:
        assert len(completion.ids) == 200 and len(set(completion.versions)) > 1
        by_model = [gaps(oracles[model], PROMPTS[0], completion) for model in (4, 5)]
        assert np.choose(completion.versions % 2, by_model).max() < 1e-4
        assert np.choose(1 - completion.versions % 2, by_model).max() > 0.01
        assert completion.routes.shape[0] == 202
        preferred = []
        for model in (4, 5):
            oracles[model].logprobs(PROMPTS[0].ids, completion.ids)
            preferred.append(np.sort(oracles[model].routes)[2:])
        expected = np.where((completion.versions % 2 == 0)[:, None, None], *preferred)
        assert (np.sort(completion.routes)[2:] == expected).all() and (preferred[0] != preferred[1]).any()


def test_under_unchanged_weights_a_hand_over_changes_no_response(served, tmp_path):
    server, spec, _ = served("qwen")
    engine = client([server], spec, make_recipe(rollout={"max_staleness": 1}, offload={"trainer": True}), tmp_path)
    weights, sampling, version = Oracle(spec.folder).weights(), Sampling(2, 100, 1.0, ()), 0
    engine.load_weights([weights], version)
    undisturbed = engine.generate(PROMPTS, sampling)
    engine.sync.sleep()
    carried = in_thread(engine.generate, PROMPTS, sampling)  # asked of a sleeping server, as an agent's next turn is
    while not carried.done():
        time.sleep(0.1)
        engine.sync.sleep()
        version += 1
        engine.load_weights([weights], version)
    for before, after in zip(chain(*undisturbed), chain(*carried.result()), strict=True):
        assert after.policy_version > 0 and len(set(after.versions)) > 1
        assert after.ids == before.ids and (np.sort(after.routes) == np.sort(before.routes)).all()
        assert np.abs(after.logprobs - before.logprobs).max() < 1e-4


@pytest.mark.parametrize(
    ("variant", "sections", "max_length", "secret", "message"),
    [
        ("qwen", {}, 500, SECRET, None),
        ("qwen", {}, 501, SECRET, "max_length=500, but this job needs 501"),
        ("qwen", {"rollout": {"dtype": "bfloat16"}}, 10, SECRET, "dtype=float32, but this job needs bfloat16"),
        ("olmoe", {}, 10, SECRET, "has a model with architectures"),
        ("qwen", {}, 10, SECRET.upper(), "(?s)status 401.*the same MOERL_SECRET"),
        ("qwen", {}, 10, "short", "at least 16"),
    ],
)
def test_a_job_attaches_only_to_a_server_that_suits_it(
    served, tiny_model, monkeypatch, variant, sections, max_length, secret, message
):
    monkeypatch.setenv("MOERL_SECRET", secret)
    spec, recipe = ModelSpec.read(tiny_model(variant)), make_recipe(**sections)
    with pytest.raises(InputError, match=message) if message else nullcontext():
        require_suitable_server(served("qwen")[0].url, spec, recipe, place(recipe, spec.arch, 0), max_length)


def test_one_job_at_a_time_claims_a_server(served, monkeypatch):
    monkeypatch.setenv("MOERL_SECRET", SECRET)
    server = served("qwen")[0]
    assert status_of(server, "POST", CLAIM) == 401
    for _ in range(2):
        with claim_server(server.url):
            assert status_of(server, "GET", "/is_paused", SECRET) == 200
            with pytest.raises(InputError, match="another job is using"):
                claim_server(server.url)
        status_of(server, "GET", "/is_paused", SECRET)  # by its answer, the server has seen the claim close
