"""Whole jobs on other people's data and rewards, with several turns, with a teacher, and supervised."""

import json
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch

from moerl.config.loading import load_recipe
from moerl.errors import InputError
from moerl.runs import files
from moerl.supervisor.main import supervising
from tests.support.jobs import MOERL, ONE_RANK
from tests.support.models import assert_identical, make_tokenizer, stored_tensors
from tests.support.oracle import Oracle

VERL_REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "mine/sums" and ground_truth == {"target": extra_info["index"]}
    return {"score": len(solution_str) % 3 / 2, "acc": False}
"""
TRL_REWARD = """
def reward_func(completions, parity, **kwargs):
    return [float(len(completion[0]["content"]) % 2 == wanted) for completion, wanted in zip(completions, parity)]
"""


def test_verls_and_trls_data_and_rewards_train_unchanged_in_one_mixture(ranks, tiny_job):
    job = tiny_job()
    chats = [[{"role": "user", "content": f"{index} plus"}] for index in range(6)]
    verl = [
        {
            "data_source": "mine/sums",
            "prompt": chat,
            "ability": "math",
            "extra_info": {"split": "train", "index": index},
        }
        | {"reward_model": {"style": "rule", "ground_truth": {"target": index}}}
        for index, chat in enumerate(chats)
    ]
    trl = [{"prompt": chat, "parity": index % 2} for index, chat in enumerate(chats)]
    sources = []
    for name, rows, weight, code, function in (
        ("verl", verl, 3, VERL_REWARD, "compute_score"),
        ("trl", trl, 1, TRL_REWARD, "reward_func"),
    ):
        (folder := job.folder / name).mkdir()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train.parquet")
        (folder / "reward.py").write_text(code)
        sources.append(
            {"path": f"{folder}/train.parquet", "weight": weight, "reward": f"{folder}/reward.py:{function}"}
        )
    job.train_on(ranks(1), ONE_RANK, f"data.train={json.dumps(sources)}", "data.eval={}", "train.steps=2")

    for step, metrics in enumerate(job.run.read_metrics(), start=1):
        by_source = {
            name: [r for r in job.rollouts(step) if r["problem_id"].startswith(name)] for name in ("verl", "trl")
        }
        assert [len(rows) for rows in by_source.values()] == [12, 4] and metrics["optim/grad_norm"] > 0
        assert all(row["reward"] == len(row["response"]) % 3 / 2 for row in by_source["verl"])
        assert all(row["reward"] == (len(row["response"]) % 2 == int(row["prompt"][7]) % 2) for row in by_source["trl"])
        assert metrics["reward/source/trl/train.parquet"] == np.mean([row["reward"] for row in by_source["trl"]])


@pytest.mark.slow
def test_turns_through_vllm_and_a_teacher_match_transformers(tiny_job, tiny_model):
    """One job, because each server takes long to start. The teacher is of another family."""
    job = tiny_job("vllm")
    talkative = job.make_talkative(tiny_model())
    teacher = [f"distill.teacher={tiny_model('granite')}", "distill.top_k=5"]
    status, output = job.execute(
        *MOERL, "train", job.recipe, *talkative, *teacher, "train.steps=2", "train.updates_per_step=1"
    )
    assert status == 0, output
    metrics = job.run.read_metrics()[1:]
    assert all(row["mismatch/max_abs"] < 1e-3 and row["router/flip_rate"] < 1e-3 for row in metrics)
    assert all(row["response/turns"] > 2 for row in metrics)

    student, teacher, kls = Oracle(tiny_model()), Oracle(tiny_model("granite")), []
    for row in job.rollouts(1):
        is_sampled = torch.tensor(row["response_mask"]).bool()
        p, q = (
            model.distribution(row["prompt_ids"], row["response_ids"])[is_sampled].exp() for model in (student, teacher)
        )
        p, q = (each.gather(1, q.topk(5).indices) for each in (p, q))
        p, q = (torch.column_stack([each, 1 - each.sum(1)]) for each in (p, q))
        kls.append((p * (p / q).log()).sum(1))
    assert metrics[0]["distill/kl"] == pytest.approx(torch.cat(kls).mean().item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("more", [[], ["rollout.top_p=0.8", "mismatch.score_centering=true"]], ids=["whole", "top_p"])
def test_smollm2_passes_verify_and_takes_gspo_steps_through_vllm(tiny_job, more):
    """With its published weights, tokenizer and chat template. Run with `-s` to see the figures."""
    job, model = tiny_job("vllm"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    sums = [{"prompt": f"What is {a} + {b}?", "answer": a + b} for a in (3, 5, 8, 12) for b in (2, 4, 7)]
    files.write_jsonl(job.folder / "data.jsonl", sums)
    (job.folder / "reward.py").write_text(
        "def compute_score(solution_str, ground_truth):\n    return float(str(ground_truth) in solution_str)"
    )
    settings = [job.recipe, f"model.path={model}", ONE_RANK, "data.eval={}", "objective.name=gspo", "train.steps=3"]
    settings += ["rollout.max_new_tokens=16", "optimizer.lr=2e-6", "optimizer.min_lr=1e-6", *more]
    status, output = job.execute(*MOERL, "verify", *settings)
    print(output)
    assert status == 0 and "PASSED" in output.splitlines()[-1], output

    status, output = job.execute(*MOERL, "train", *settings)
    assert status == 0, output
    metrics = job.run.read_metrics()
    print(json.dumps(metrics, indent=1))
    assert [row["step"] for row in metrics] == [1, 2, 3]
    assert all(row["optim/grad_norm"] > 0 and row["mismatch/max_abs"] < 1e-3 for row in metrics)
    base, trained = (Oracle(folder).weights() for folder in (model, job.run.model))
    assert not any(torch.equal(base[name], trained[name]) for name in base if name.endswith("proj.weight"))


@pytest.mark.slow
def test_a_resumed_run_with_several_turns_is_the_uninterrupted_one(ranks, tiny_job, tiny_model):
    job = tiny_job()
    settings = [*job.make_talkative(tiny_model()), "train.steps=2", "checkpoint.every=1", "router.jitter=1e-6"]

    def results():
        job.train_on(ranks(2), *settings)
        return job.timeless_metrics(), job.rollouts(2)

    first = results()
    assert first[0][2]["response/turns"] > 2 and first[0][2]["mismatch/max_abs"] < 1e-3
    shutil.rmtree(job.run.model)
    shutil.rmtree(job.run.checkpoint(2))
    assert results() == first


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tokenizer: tokenizer.add_tokens(["new"]), "has another tokenizer than"),
        (lambda tokenizer: setattr(tokenizer, "chat_template", "{{ messages }}"), "has another chat template than"),
    ],
)
def test_a_teacher_that_reads_text_differently_is_refused(moerl, tiny_job, tiny_model, change, message):
    job, tokenizer = tiny_job(), make_tokenizer()
    change(tokenizer)
    tokenizer.save_pretrained(shutil.copytree(tiny_model(), job.folder / "teacher"))
    status, _, error = moerl("train", job.recipe, f"distill.teacher={job.folder}/teacher")
    assert status == 2 and message in error and not job.run.path.exists()


def test_sft_trains_on_the_assistants_tokens_alone_and_resumes_exactly(ranks, tiny_job, tiny_model):
    job, tokenizer = tiny_job(), make_tokenizer()
    chats = [["2+2", "4", "and 3?", "it is 7"], ["a long question", "x"], ["b", "c d e"]]
    rows = [[{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(chat)] for chat in chats]
    files.write_jsonl(job.folder / "data.jsonl", [{"messages": messages} for messages in rows])
    settings = ["sft.batch_size=3", "train.steps=4", "checkpoint.every=2"]
    job.train_on(ranks(2), *settings, task="sft")

    def loss(folder):
        oracle, logprobs = Oracle(folder), []
        for messages in rows:
            for turn in range(1, len(messages), 2):
                before = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
                whole = tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"]
                logprobs.append(oracle.logprobs(before, whole[len(before) :]))
        return -torch.cat(logprobs).mean().item()

    metrics, weights = job.timeless_metrics(), stored_tensors(job.run.model)
    assert [metrics[0]["eval/held/loss"], metrics[1]["sft/loss"]] == pytest.approx([loss(tiny_model())] * 2, rel=1e-5)
    assert metrics[4]["eval/held/loss"] == pytest.approx(loss(job.run.model), rel=1e-5)
    assert metrics[4]["eval/held/loss"] < metrics[0]["eval/held/loss"] - 0.3
    shutil.rmtree(job.run.model)
    shutil.rmtree(job.run.checkpoint(4))
    job.train_on(ranks(2), *settings, task="sft")
    assert job.timeless_metrics() == metrics
    assert_identical(stored_tensors(job.run.model), weights)
    with pytest.raises(InputError, match="holds a run of `moerl sft`"), supervising(load_recipe(job.recipe, settings)):
        pass
