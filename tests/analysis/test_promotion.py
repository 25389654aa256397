import json
import shlex

import pytest

from moerl.analysis.comparison import best_step, judge_promotion
from moerl.config.results import PromotionConfig
from moerl.runs import files
from moerl.runs.directory import RunDirectory
from tests.support.evaluations import write_evaluation
from tests.support.jobs import ONE_RANK

GATES = PromotionConfig(validation="dev", test="test", min_problems=100)


def row(step, dev, test=0.0, kl=0.1, tied=0.5, extracted=1.0):
    evaluated = {"dev/accuracy": dev, "dev/extracted": extracted, "dev/truncated": 0.0, "test/accuracy": test}
    health = {"policy/drift_kl": kl, "reward/tied_groups": tied}
    return {"step": step, **health} | {f"eval/{name}": value for name, value in evaluated.items()}


def test_the_best_step_is_the_first_healthy_one_that_validates_best_and_is_kept():
    rows = [row(0, 0.9), row(1, 0.6), row(2, 0.6, test=1), row(3, 0.8, kl=0.6), row(4, 0.8, extracted=0.9)]
    assert [best_step(rows, GATES, kept) for kept in (range(5), [2, 3], [3, 4], [0])] == [1, 2, 3, None]


@pytest.mark.parametrize(
    ("gained", "health", "failed"),
    [
        (15, {}, []),
        (2, {}, ["min_gain"]),
        (15, {"tied": 0.95, "extracted": 0.9}, ["max_tied_groups", "max_format_errors"]),
        (15, {"kl": None}, ["max_drift_kl"]),
    ],
)
def test_each_gate_can_block(tmp_path, gained, health, failed):
    run = RunDirectory(tmp_path)
    files.write_jsonl(run.metrics, [row(0, 0.3), row(5, 0.5, **health)])
    run.checkpoint(5).mkdir(parents=True)
    for step, right in ((0, 40), (5, 40 + gained)):
        write_evaluation(run.evaluation("test", step), [1] * right + [0] * (100 - right))
    verdict = judge_promotion(run, GATES)
    assert [gate.key for gate in verdict.gates if not gate.passed] == failed and verdict.promoted == (not failed)
    assert all(f"promotion.{key}=" in str(verdict) for key in failed)


def test_a_run_keeps_its_best_checkpoint_through_rotation_and_resuming(moerl, ranks, tiny_job):
    job = tiny_job()
    (job.folder / "test.jsonl").write_text('{"prompt": "one", "answer": 1}\n{"prompt": "two", "answer": 2}')
    # Every step scores alike, so the first is the best. It is no multiple of checkpoint.every.
    settings = [ONE_RANK, "optimizer.lr=0", "optimizer.min_lr=0", "checkpoint.keep=1", "rollout.max_new_tokens=3"]
    settings += [f"data.eval.test={job.folder}/test.jsonl", "promotion.validation=held", "promotion.test=test"]
    settings += ["router.probe_every=100", "promotion.min_problems=2"]
    for refused, message in (
        ("promotion.min_problems=3", "has 2 problems, so nothing could pass"),
        ("promotion.test=held", "must name another set"),
        ("promotion.test=tset", "data.eval has ['held', 'test']"),
        (f"data.eval.test={job.folder}/data.jsonl", "6 of its prompts are in promotion.validation too"),
    ):
        status, _, error = moerl("train", job.recipe, *settings, refused, "--dry-run")
        assert status == 2 and message in error

    job.train_on(ranks(1), *settings, "train.steps=3")
    stored = job.run.config.read_text()  # as 0.1.0 could store it, which counted a repeated prompt twice
    job.run.config.write_text(stored.replace("min_problems: 2", "min_problems: 3"))
    status, _, error = moerl("train", job.run.config, "train.steps=4", "--dry-run")
    way_out = shlex.split(" ".join(error.split()).partition("Go on without promotion: ")[2].removesuffix("."))
    assert status == 2 and moerl("train", job.run.config, "train.steps=4", *way_out, "--dry-run")[0] == 0
    job.run.config.write_text(stored)
    job.train_on(ranks(1), *settings, "train.steps=4")
    verdict = json.loads(job.run.promotion.read_text())
    assert job.run.checkpoint_steps() == [2, 4]
    assert (verdict["checkpoint"], verdict["promoted"]) == ("checkpoints/step_000002", False)
    assert (
        "promotion.max_drift_kl was 0.5"
        in moerl("train", job.recipe, *settings, "promotion.max_drift_kl=9", "--dry-run")[2]
    )
