import json
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

from moerl.runs import files
from moerl.runs.directory import RunDirectory
from moerl.runs.manifest import evaluation_settings
from moerl.supervisor.main import Supervisor
from moerl.tasks.evaluate import evaluate as sample
from tests.support.jobs import ONE_RANK
from tests.support.marks import slow
from tests.support.models import edit_tensors
from tests.support.oracle import Oracle


@pytest.mark.parametrize("engine", ["transformers", slow("vllm")])
def test_eval_gives_the_responses_and_figures_of_a_runs_own_evaluation(moerl, ranks, tiny_job, monkeypatch, engine):
    if engine == "transformers":  # which saves starting a rank
        monkeypatch.setattr(Supervisor, "run_trainer", lambda self: ranks(1).run(sample, self.job))
    job, sampled = tiny_job(), ["eval.samples=5", "eval.temperature=0.7"]
    job.train_on(ranks(1), ONE_RANK, "train.steps=1", *sampled)
    exported = [f"model.path={job.run.model}", f"rollout.engine={engine}", "parallel.tensor=2"]
    status, output, error = moerl("eval", job.recipe, *exported, *sampled, "--json")
    assert status == 0, error
    result = json.loads(output)
    saved, summary = RunDirectory(result["folder"]), result["sets"]["held"]
    assert saved.path == job.run.path / "evaluations/1" and job.run.exported_step() == 1
    assert json.loads((saved.path / "summary.json").read_text()) == result["sets"]

    rows, by_problem = files.read_jsonl(saved.evaluation("held", 0)), defaultdict(list)
    for row in rows:
        by_problem[row["problem_id"]].append(row["correctness"])
    grades = np.array(list(by_problem.values()))
    assert grades.shape == (6, 5) and len({tuple(row["response_ids"]) for row in rows}) == 30
    assert summary["accuracy"]["value"] == pytest.approx(grades.mean())
    assert list(summary["pass_at"]) == ["1", "2", "4", "5"]
    assert summary["pass_at"]["5"]["value"] == pytest.approx((grades == 1).any(1).mean())
    assert summary["truncated"] == pytest.approx(np.mean([row["finish"] == "length" for row in rows]))

    comparison = json.loads(moerl("compare", saved.path, job.run.path, "--json")[1])
    assert comparison["caveats"] == []
    if engine == "transformers":  # vLLM draws other tokens from the same seed
        from_the_run = files.read_jsonl(job.run.evaluation("held", 1))
        assert [row["response_ids"] for row in rows] == [row["response_ids"] for row in from_the_run]
        assert job.run.read_metrics()[1]["eval/held/accuracy_low"] == summary["accuracy"]["interval"][0]


@pytest.mark.parametrize(("engine", "lora_rank"), [("transformers", 4), slow("transformers", 0), slow("vllm", 4)])
def test_a_checkpoint_is_evaluated_under_a_protocol_of_its_own(
    moerl, ranks, tiny_job, tiny_model, monkeypatch, engine, lora_rank
):
    if engine == "transformers":
        monkeypatch.setattr(Supervisor, "run_trainer", lambda self: ranks(1).run(sample, self.job))
    job = tiny_job()
    base = shutil.copytree(tiny_model(), job.folder / "base")
    edit_tensors(base, lambda tensors: tensors["lm_head.weight"][:3].zero_())  # so that responses go on
    training = [f"model.path={base}", f"lora.rank={lora_rank}", "optimizer.lr=0.01", "train.steps=1", "data.eval={}"]
    job.train_on(ranks(1), ONE_RANK, *training)
    protocol = ["eval.temperature=0.6", "eval.top_p=0.6", "eval.top_k=4", "eval.max_new_tokens=130"]
    sets = [f"data.eval.many={{path: {job.folder}/data.jsonl, samples: 3}}", "eval.max_problems=2"]
    checkpoint = [f"model.path={job.run.checkpoint(1)}", f"rollout.engine={engine}"]
    status, output, error = moerl("eval", job.recipe, *checkpoint, *protocol, *sets, "--json")
    assert status == 0, error
    result = json.loads(output)
    assert {name: summary["samples"] for name, summary in result["sets"].items()} == {"held": 1, "many": 3}
    saved = RunDirectory(result["folder"])
    rows = [row for name in result["sets"] for row in files.read_jsonl(saved.evaluation(name, 0))]
    assert max(len(row["response_ids"]) for row in rows) == 130, "longer than training's responses and micro-batches"

    def likelier(folder):
        """For each sampled token, how many of the model's top four are likelier, and their share of those four."""
        oracle, ids = Oracle(folder), [token for row in rows for token in row["response_ids"]]
        logprobs = torch.cat([oracle.distribution(row["prompt_ids"], row["response_ids"], 0.6) for row in rows])
        top = logprobs.topk(4).values
        is_likelier = top > logprobs[range(len(ids)), ids][:, None] + 1e-4
        return is_likelier.sum(-1), (top.softmax(-1) * is_likelier).sum(-1)

    places, shares = likelier(job.run.model)
    assert shares.max() < 0.6 + 1e-4 < likelier(base)[1].max()
    assert set(places.tolist()) == {0, 1, 2}, "of four tokens, the likeliest three always have 0.6"
    assert evaluation_settings(saved.read_manifest(), "many")["eval.samples"] == 3

    status, _, error = moerl("eval", job.recipe, *checkpoint, "model.init=random")
    assert status == 2 and "would ignore the weights" in error
    next(job.run.checkpoint(1).glob("*.distcp")).write_bytes(b"")
    status, _, error = moerl("eval", job.recipe, *checkpoint)
    assert status == 2 and "is damaged" in error


def test_eval_refuses_bad_input_before_it_samples(moerl, tiny_job):
    job = tiny_job()
    for arguments, message in (
        (["data.eval={}"], "nothing to evaluate"),
        (["eval.samples=4", "eval.temperature=0"], "would all be the same"),
        (["data.eval.held.samples=4", "eval.temperature=0"], "data.eval.held.samples would all be the same"),
        (["data.eval.held.samples=9", "rollout.max_concurrent=8"], "must not exceed rollout.max_concurrent"),
        (["data.train.samples=4"], "is for held-out sources"),
        (["eval.top_k=5", "eval.temperature=0"], "does nothing at eval.temperature=0"),
        (["eval.max_new_tokens=510"], "(eval.max_new_tokens) exceed the model's 512 positions"),
        (["--output", job.folder], "exists"),
        (["--output", Path(job.recipe) / "below"], "cannot write in"),
        ([f"run_dir={job.folder}"], "is not a moerl run"),
    ):
        status, _, error = moerl("eval", job.recipe, *arguments)
        assert status == 2 and message in error


def test_a_folder_that_only_eval_has_used_can_still_be_trained_in(moerl, tiny_job):
    job = tiny_job()
    (job.run.evaluations / "1").mkdir(parents=True)
    assert moerl("train", job.recipe, "--dry-run")[0] == 0
