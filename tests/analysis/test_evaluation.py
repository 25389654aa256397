"""What counts as a problem and as a right answer, wherever accuracy is shown."""

import shutil

import numpy as np
import pytest
from scipy import stats

from moerl.analysis.evaluation import Evaluation
from moerl.doctor.diagnosis import diagnose
from moerl.doctor.history import History
from moerl.report.page import describe_run
from moerl.rewards.audit import judge_rollouts
from moerl.runs import files
from tests.support.histories import made_up_run
from tests.support.jobs import ONE_RANK


def repeated(scores, times, **fields):
    """As a file that lists all its problems, and then lists them again."""
    return [
        {"problem_id": f"test.jsonl:{line}", "prompt": f"Q{line % len(scores)}", "correctness": score, **fields}
        for line, score in enumerate(list(scores) * times)
    ]


def wilson(right, problems):
    return pytest.approx(tuple(stats.binomtest(right, problems).proportion_ci(method="wilson")))


def test_thirty_problems_repeated_have_the_interval_of_thirty():
    summary = Evaluation(repeated([1] * 12 + [0] * 18, 32)).summarise()
    assert (summary.problems, summary.samples) == (30, 32)
    assert summary.accuracy.interval == summary.pass_at[32].interval == wilson(12, 30)


def test_one_repeated_row_neither_weighs_double_nor_raises_k():
    rows = repeated([1, 0, 0, 0], 1)
    summary = Evaluation([*rows, rows[0] | {"problem_id": "test.jsonl:9"}]).summarise()
    assert (summary.problems, summary.accuracy.value, list(summary.pass_at)) == (4, 0.25, [1])


def test_in_an_environment_one_prompt_may_open_different_tasks():
    rows = [row | {"prompt": "Guess.", "answer": str(n % 3)} for n, row in enumerate(repeated([1, 0, 0], 2, turns=2))]
    assert Evaluation(rows).summarise().problems == 3


@pytest.mark.parametrize(("wrong", "right"), [(-1, 1), (0, 100), (-3, 2)])
def test_accuracy_is_a_share_under_any_range(wrong, right):
    rows = repeated([right] * 3 + [wrong] * 7, 1, finish="stop")
    metrics = Evaluation(rows).metrics("test")
    assert (metrics["eval/test/accuracy_low"], metrics["eval/test/accuracy_high"]) == wilson(3, 10)
    assert metrics["eval/test/score"] == pytest.approx(0.3 * right + 0.7 * wrong)
    findings, verdict = judge_rollouts([row | {"group": 0} for row in rows], 10)
    assert (findings[0].figures["rate"], verdict) == (0.3, "go")


def test_the_report_restates_what_a_run_logged_from_its_stored_responses(tmp_path):
    run = made_up_run(tmp_path, {"eval/test/accuracy": -0.2}, onset=0, steps=20)
    for step, right in ((0, 6), (10, 9), (20, 12)):
        files.write_jsonl(run.evaluation("test", step), repeated([1] * right + [-1] * (30 - right), 4))
    shown = describe_run(History.read(tmp_path), 1, 1e6)["evaluations"]["test"]
    assert shown["values"] == [0.2, 0.3, 0.4] and shown["gain"]["problems"] == 30
    assert np.round(stats.binomtest(9, 30).proportion_ci(method="wilson").high, 4) == shown["high"][1]


def test_the_doctor_sees_a_cold_start_under_a_reward_of_minus_one(tmp_path):
    never = {"reward/mean": -1.0, "reward/correctness": -1.0, "reward/accuracy": 0, "reward/tied_groups": 1}
    made_up_run(tmp_path, never, onset=1)
    assert ("cold start", "fatal") in [(found.symptom, found.severity) for found in diagnose(History.read(tmp_path))]


def test_a_run_logs_accuracy_and_the_rewards_other_numbers(ranks, tiny_job, shared_file, tmp_path):
    job, reward = tiny_job(), shutil.copy(shared_file("cases/reward_plus_minus_one.py"), tmp_path)
    settings = "train.steps=1", "rollout.max_new_tokens=2", f"reward.correctness={reward}:compute_score"
    job.train_on(ranks(1), ONE_RANK, *settings)
    row, (name,) = job.run.read_metrics()[-1], job.run.evaluated_sets()
    for prefix, score in (("reward", "correctness"), (f"eval/{name}", "score")):
        assert (
            row[f"{prefix}/accuracy"] == row[f"{prefix}/extra/acc"] == pytest.approx((row[f"{prefix}/{score}"] + 1) / 2)
        )
