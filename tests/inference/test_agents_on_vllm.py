"""An agent with the stock OpenAI client, through the real vLLM and into the real trainer."""

import re
from collections import defaultdict

import numpy as np
import pytest
import torch

from moerl.batch.division import divide_update
from moerl.objectives.loss import Objective
from moerl.runs.directory import Progress
from moerl.training.metrics import MetricAccumulator, summarise_step
from moerl.training.update import Update
from tests.support.jobs import ONE_RANK
from tests.support.models import make_tokenizer
from tests.support.oracle import Oracle, assert_close_by_tensor
from tests.support.scripted import make_collector, rows_of
from tests.support.servers import SERVED, client
from tests.support.training import make_recipe, make_trainer, raw_gradients

# Each of its prompts begins with a mark of the episode, by which the oracle sorts the sampler's requests.
AGENT = """
import asyncio
import openai

async def run(episode):
    client = openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key)
    first = {"role": "user", "content": f"[{episode.api_key[-8:]}]"}

    async def ask(messages, text):
        messages = [*messages, {"role": "user", "content": text}]
        reply = await client.chat.completions.create(model=episode.model, messages=messages, max_tokens=7)
        choice = reply.choices[0]
        # After a stop token that the template lacks, going on would leave that token untrained.
        return [*messages, choice.message] if choice.finish_reason == "length" else [first]

    trunk = await ask(await ask([first], "Begin."), "Go on.")
    left, right = await asyncio.gather(ask(trunk, "Left."), ask(trunk, "Right."))
    shortened = await ask([first, *left[-2:]], "Without the past.")
    last = await ask(shortened, "And then?")
    return len(str(last) + str(right)) % 5
"""
TURNS = 6


def first_update(folder, recipe, sequences):
    trainer, accumulator = make_trainer(folder, recipe), MetricAccumulator()
    (share,) = divide_update(sequences, 1, 1000, share_prompts=True)
    Update(trainer, recipe, share, 0, accumulator, is_first=True).compute_gradient(Objective(recipe), entropy_bonus=0.0)
    return raw_gradients(trainer), summarise_step(accumulator.over_ranks(), updates=1)[0]


def test_forks_and_dropped_turns_have_the_gradient_of_what_vllm_sampled(served, ranks, tiny_model, tmp_path, pool):
    (tmp_path / "agent.py").write_text(AGENT)
    (server, spec, _), oracle, sampled = served("qwen"), Oracle(tiny_model()), []
    engine = client([server], spec, SERVED["qwen"], tmp_path)
    engine.load_weights([oracle.weights()], 0)

    async def recording(prompt, sampling, sample=engine.sample):
        sampled.append((prompt.ids, await sample(prompt, sampling)))
        return sampled[-1][1]

    engine.sample = recording
    sections = {
        "rollout": {"prompts_per_step": 2, "group_size": 3, "temperature": 0.8},
        "train": {"updates_per_step": 1},
        "environment": {"agent": f"{tmp_path}/agent.py:run", "max_turns": TURNS},
    }
    rollouts = make_collector(tiny_model(), tmp_path, pool, engine, 200, **sections).collect(Progress())
    assert len(sampled) == 6 * TURNS and rollouts.metrics["response/segments"] >= 3

    def mark(text):
        return re.search(r"\[\w{8}]", text)[0]

    advantages, logprobs = {mark(row["prompt"]): row["advantage"] for row in rows_of(tmp_path)}, defaultdict(list)
    for prompt_ids, completion in sampled:
        logprobs[mark(make_tokenizer().decode(prompt_ids))].append(oracle.logprobs(prompt_ids, completion.ids, 0.8))
    assert np.count_nonzero(list(advantages.values())) >= 3
    losses = [-advantages[name] * torch.cat(turns).mean() for name, turns in logprobs.items()]
    expected = oracle.gradients(torch.stack(losses).mean())

    sequences = [each for group in rollouts.groups for each in group]
    ((actual, metrics),) = ranks(1).run(first_update, tiny_model(), make_recipe(**sections), sequences)
    assert_close_by_tensor(actual, expected, 1e-4)
    assert metrics["mismatch/max_abs"] < 1e-3 and metrics["router/flip_rate"] == 0


def test_routes_are_received_once_in_64_turns(served, tiny_model, tmp_path, pool):
    (tmp_path / "agent.py").write_text(
        "import openai\n"
        "async def run(episode):\n"
        "    client = openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key)\n"
        "    messages = episode.messages\n"
        "    for _ in range(64):\n"
        "        reply = await client.chat.completions.create(model=episode.model, messages=messages, max_tokens=1)\n"
        "        messages += [reply.choices[0].message, {'role': 'user', 'content': ''}]\n"
    )
    server, spec, _ = served("qwen")
    engine = client([server], spec, SERVED["qwen"], tmp_path)
    engine.load_weights([Oracle(tiny_model()).weights()], 0)
    sections = {
        "rollout": {"prompts_per_step": 1, "group_size": 2},
        "train": {"updates_per_step": 1},
        "environment": {"agent": f"{tmp_path}/agent.py:run", "max_turns": 64},
    }
    rollouts = make_collector(tiny_model(), tmp_path, pool, engine, 480, **sections).collect(Progress())
    assert rollouts.metrics.items() >= {"response/turns": 64, "response/segments": 1}.items()
    assert engine.routes_received == sum(each.input_length for each in rollouts.groups[0])


@pytest.mark.slow
@pytest.mark.parametrize(("staleness", "lr", "offload"), [(0, 1e-3, "auto"), (2, 1e-7, "auto"), (2, 1e-7, "true")])
def test_a_whole_job_keeps_the_mismatch_small(tiny_job, moerl, staleness, lr, offload):
    """Stale tokens also differ by what has been learnt since, so that job learns next to nothing."""
    job = tiny_job("vllm")
    (job.folder / "agent.py").write_text(AGENT)
    settings = f"rollout.max_staleness={staleness}", f"optimizer.lr={lr}", "optimizer.min_lr=0"
    agent = f"environment.agent={job.folder}/agent.py:run", f"environment.max_turns={TURNS}"
    limits = "rollout.max_new_tokens=200", "train.max_tokens_per_microbatch=400", "eval.every=6"
    status, _, errors = moerl("train", job.recipe, ONE_RANK, f"offload.trainer={offload}", *settings, *agent, *limits)
    assert status == 0, errors
    steps = job.run.read_metrics()[1:]
    assert len(steps) == 6 and max(row["mismatch/max_abs"] for row in steps) < 1e-3
    assert all(row["response/segments"] >= 3 and row["optim/grad_norm"] > 0 for row in steps)
    assert max(row.get("staleness/max", 0) for row in steps) == staleness
