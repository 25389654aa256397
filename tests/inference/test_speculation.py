"""n-gram speculation: the check of its drafts, and vLLM's own GPU runner and kernels on Triton's interpreter."""

import re
import time
import urllib.request

import numpy as np
import pytest
import torch

from moerl.errors import InputError
from moerl.inference import speculation, vllm_command
from moerl.inference.engine import Prompt, Sampling
from moerl.models.spec import ModelSpec
from moerl.planning.placement import place
from moerl.runtime.background import in_thread
from moerl.supervisor.processes import Children
from moerl.training.verification import check_drafts
from tests.support.oracle import Oracle
from tests.support.servers import SECRET, client, interpret_gpu_runner, start_server
from tests.support.training import make_recipe


def test_a_draft_follows_the_longest_match_and_then_the_latest():
    assert list(speculation.drafts([1, 2, 3, 9, 2, 4], [1, 2, 5, 2, 7])) == [4, 2, 3, 5, 5]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("favour", "is_sound"), [(1.0, True), (0.5, False), (2.0, False)])
def test_the_check_tells_a_sampler_that_favours_or_shuns_its_drafts(seed, favour, is_sound):
    dice = np.random.default_rng(seed)
    chances = dice.beta(0.5, 1.0, 1024)
    is_taken = dice.random(len(chances)) < favour * chances
    assert (check_drafts("now", torch.tensor(chances), torch.tensor(is_taken)).fault is None) == is_sound


@pytest.mark.parametrize(
    ("variant", "gpus", "rollout", "message"),
    [
        ("qwen", 0, {"speculative_tokens": 2}, "no kernels on a CPU"),
        ("nemotron", 1, {"speculative_tokens": 2}, "recurrent layers"),
        ("deepseek", 1, {"kv_cache_dtype": "fp8_per_token_head"}, "no kernel for latent attention"),
    ],
)
def test_what_vllm_cannot_serve_is_refused(tiny_model, variant, gpus, rollout, message):
    arch, recipe = ModelSpec.read(tiny_model(variant)).arch, make_recipe(rollout=rollout)
    with pytest.raises(InputError, match=message):
        vllm_command.require_servable(arch, recipe, place(recipe, arch, gpus), 100)


@pytest.mark.slow
def test_speculation_keeps_each_tokens_log_prob_and_routes_across_hand_overs(tiny_model, tmp_path, monkeypatch):
    interpret_gpu_runner(monkeypatch)
    spec, oracle, temperature = ModelSpec.read(tiny_model()), Oracle(tiny_model()), 0.2
    recipe = make_recipe(
        rollout={"speculative_tokens": 3, "max_concurrent": 8, "max_staleness": 1}, offload={"trainer": True}
    )
    prompts = [Prompt([5, 6, 7] * 3, 0), Prompt(list(range(3, 40)), 10)]
    with Children(tmp_path) as children:
        server = start_server(spec, recipe, children, tmp_path)
        engine = client([server], spec, recipe, tmp_path)
        engine.load_weights([oracle.weights()], version := 0)
        sampling = in_thread(engine.generate, prompts, Sampling(2, 40, temperature, ()))
        while not sampling.done():
            time.sleep(5)
            engine.sync.sleep()
            engine.load_weights([oracle.weights()], version := version + 1)
        asked = urllib.request.Request(f"{server.url}/metrics", headers={"Authorization": f"Bearer {SECRET}"})
        counters = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(asked).read().decode()
    drafted, accepted = (
        float(re.search(rf"^vllm:spec_decode_num_{kind}_tokens_total\S* (\S+)", counters, re.MULTILINE)[1])
        for kind in ("draft", "accepted")
    )
    assert 10 < accepted < drafted - 10
    for prompt, group in zip(prompts, sampling.result(), strict=True):
        for completion in group:
            assert len(set(completion.versions)) > 1
            expected = oracle.logprobs(prompt.ids, completion.ids, temperature).detach()
            np.testing.assert_allclose(completion.logprobs, expected, atol=1e-3)
            assert np.array_equal(np.sort(completion.routes), np.sort(oracle.routes))
