import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from moerl.runs import files
from moerl.runs.directory import RunDirectory
from moerl.supervisor.main import Supervisor
from moerl.tasks.evaluate import evaluate as sample
from tests.support.jobs import ONE_RANK
from tests.support.marks import slow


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


def test_eval_refuses_bad_input_before_it_samples(moerl, tiny_job):
    job = tiny_job()
    for arguments, message in (
        (["data.eval={}"], "nothing to evaluate"),
        (["eval.samples=4", "eval.temperature=0"], "would all be the same"),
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
