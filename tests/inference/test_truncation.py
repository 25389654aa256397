"""Top-p, top-k and the likeliest tokens from both engines, against transformers' own logits processors."""

import json
import time
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from moerl.errors import SamplerError
from moerl.inference.engine import Completion, Prompt, Sampling
from moerl.inference.transformers_engine import TransformersEngine
from moerl.inference.vllm_candidates import with_candidates
from moerl.inference.vllm_http import GENERATE
from moerl.models.spec import ModelSpec
from moerl.runs.directory import Progress
from moerl.runtime.background import in_thread, on_loop
from moerl.supervisor.processes import Children
from tests.support.jobs import MOERL
from tests.support.models import make_tokenizer
from tests.support.oracle import Oracle
from tests.support.scripted import make_collector
from tests.support.servers import client, interpret_gpu_runner, start_server
from tests.support.training import make_recipe

PROMPTS = [Prompt([5, 6, 7] * 3, 0), Prompt(list(range(3, 40)), 10, max_new_tokens=5)]
TOP = 6
ASKING = Sampling(3, 12, 0.2, tuple(range(20)), top_p=0.8, top_k=9, returns_kept_sets=True, top_logprobs=TOP)


def truncated(oracle, prompt, ids, sampling):
    logits = oracle.distribution(prompt, ids, sampling.temperature).detach()
    for warper in (TopKLogitsWarper(sampling.top_k or 10**6), TopPLogitsWarper(sampling.top_p)):
        logits = warper(None, logits)
    return logits.log_softmax(-1)


def assert_candidates(expected, kept_sets, top_ids, top_logprobs):
    assert np.array_equal(kept_sets.mask(expected.shape[1]), expected.isfinite())
    np.testing.assert_allclose(np.sort(top_logprobs)[:, ::-1], expected.topk(TOP).values, atol=1e-3)
    is_used = np.isfinite(top_logprobs)
    np.testing.assert_allclose(
        np.take_along_axis(expected.numpy(), top_ids, 1)[is_used], top_logprobs[is_used], 0, 1e-3
    )


def assert_truncates(oracle, groups, sampling):
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for each in group:
            expected = truncated(oracle, prompt.ids, each.ids, sampling)
            np.testing.assert_allclose(each.logprobs, expected[range(len(each.ids)), each.ids], atol=1e-3)
            if sampling.returns_kept_sets:
                assert_candidates(expected, each.kept_sets, each.top_ids, each.top_logprobs)


def in_process(folder, oracle):
    engine = TransformersEngine(ModelSpec.read(folder), torch.float32, torch.device("cpu"), make_recipe().rollout, 64)
    engine.load_weights([oracle.weights()], 0)
    return engine


def test_the_in_process_engine_keeps_what_transformers_does(tiny_model):
    engine = in_process(tiny_model(), oracle := Oracle(tiny_model()))
    for sampling in (ASKING, replace(ASKING, top_p=1.0), Sampling(3, 12, 0.2, (), top_p=0.5)):
        assert_truncates(oracle, engine.generate(PROMPTS, sampling), sampling)


def test_an_episodes_candidates_stay_with_its_sampled_tokens(tiny_model, tmp_path, pool):
    """Many tokens end a turn here, and the template replaces them with its own, so that they are not trained."""
    (tmp_path / "environment.py").write_text("def step(reply): return 'more'")
    sections = {
        "rollout": {"prompts_per_step": 1, "group_size": 3, "temperature": 0.2, "top_p": 0.8, "top_k": 9},
        "train": {"updates_per_step": 1},
        "mismatch": {"score_centering": True, "centering_top_k": TOP},
        "environment": {"name": f"{tmp_path}/environment.py:step", "max_turns": 3},
    }
    make_tokenizer().save_pretrained(tokenizer := tmp_path / "tokenizer")
    (tokenizer / "config.json").write_bytes((tiny_model() / "config.json").read_bytes())
    (tokenizer / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 2, *range(60, 100)]}))
    engine = in_process(tiny_model(), oracle := Oracle(tiny_model()))
    rollouts = make_collector(tiny_model(), tmp_path, pool, engine, 80, tokenizer=tokenizer, **sections).collect(
        Progress()
    )
    assert rollouts.metrics["response/turns"] > 2 and 1 < rollouts.metrics["policy/kept_tokens"] < 9
    for each in rollouts.groups[0]:
        expected = truncated(oracle, each.prompt_ids, each.response_ids, ASKING)[each.response_mask]
        assert_candidates(expected, each.kept_sets, each.sampler_top_ids, each.sampler_top_logprobs)


def read(mask, likeliest=((4, 9), (8, 7, 3))):
    content = [{"top_logprobs": [{"token_id": at, "logprob": -1111.0 * at} for at in ids]} for ids in likeliest]
    reply = json.dumps({"choices": [{"index": 0, "sampling_mask": mask, "logprobs": {"content": content}}]})
    completion = Completion([4, 8], np.zeros(2), None, "stop", np.zeros(2))
    return with_candidates([completion], msgspec.Raw(reply), replace(ASKING, top_logprobs=2), "vllm")[0]


def test_a_replys_likeliest_tokens_do_not_depend_on_which_was_sampled():
    completion = read([[4], [3, 7, 8, 151_000]])
    assert (completion.kept_sets.sizes.tolist(), completion.kept_sets.ids.tolist()) == ([1, 4], [4, 3, 7, 8, 151_000])
    assert completion.top_ids.tolist() == [[4, 0], [7, 3]]
    assert completion.top_logprobs.tolist() == [[-4444, -np.inf], [-7777, -3333]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([None], "returned no kept sets"),
        ([[[4], []]], "no kept set for a token"),
        ([[[4]]], "not those of the tokens"),
        ([[[8], [4]]], "not those of the tokens"),
        ([[[4], [8]], [[4], [8]]], "1 likeliest tokens instead of 2"),
    ],
)
def test_candidates_that_do_not_fit_the_response_are_an_error(arguments, message):
    with pytest.raises(SamplerError, match=message):
        read(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [0, 2], ids=["cpu-runner", "speculating-gpu-runner"])
def test_vllm_returns_kept_sets_across_hand_overs_and_still_evaluates(tiny_model, tmp_path, monkeypatch, drafts):
    if drafts:
        interpret_gpu_runner(monkeypatch)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(tiny_model(), vocab_size=2500)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder := tmp_path / "model")
    make_tokenizer().save_pretrained(folder)
    spec, oracle, long = ModelSpec.read(folder), Oracle(folder), replace(ASKING, stop_ids=())
    rollout = {"top_p": 0.8, "max_concurrent": 8, "max_staleness": 1, "speculative_tokens": drafts}
    recipe = make_recipe(rollout=rollout, offload={"trainer": True})
    with Children(tmp_path) as children:
        server = start_server(spec, recipe, children, tmp_path)
        engine = client([server], spec, recipe, tmp_path)
        engine.load_weights([oracle.weights()], version := 0)
        sampled = in_thread(engine.generate, PROMPTS, replace(long, max_new_tokens=12 if drafts else 150))
        while not sampled.done():
            time.sleep(5 if drafts else 0.3)
            engine.sync.sleep()
            engine.load_weights([oracle.weights()], version := version + 1)
        assert len(set(sampled.result()[0][0].versions)) > 1
        assert_truncates(oracle, sampled.result(), long)

        assert_truncates(oracle, engine.generate(PROMPTS, whole := Sampling(1, 3, 0.7, ())), whole)
        ((greedy,),) = engine.generate(PROMPTS[:1], Sampling(1, 3, 0.0, ()))
        assert oracle.distribution(PROMPTS[0].ids, greedy.ids).argmax(-1).tolist() == greedy.ids
        body = {"token_ids": [5], "sampling_params": {"top_k": 2500, "max_tokens": 2, "detokenize": False}}
        (choice,) = on_loop(server.post(GENERATE, body)).result()["choices"]
        assert choice["sampling_mask"] == [[], []], "vLLM alone would return the whole vocabulary for each token"


@pytest.mark.slow
def test_a_job_at_top_p_has_the_trainers_log_probs_from_vllm(tiny_job):
    job = tiny_job("vllm")
    settings = ["rollout.top_p=0.8", "mismatch.score_centering=true", "train.passes=2", "train.steps=3"]
    status, output = job.execute(*MOERL, "train", job.recipe, *settings)
    assert status == 0, output
    steps = job.run.read_metrics()[1:]
    assert max(row["mismatch/max_abs"] for row in steps) < 1e-3 and "eval/held/accuracy" in steps[-1]
    assert all(1 < row["policy/kept_tokens"] < 100 and row["optim/grad_norm"] > 0 for row in steps)
