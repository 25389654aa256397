"""A checkpoint or a stop never waits for an evaluation, and resuming makes up the evaluation."""

import itertools
import json
import signal
import time
from dataclasses import replace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from moerl.collector.collector import Collector
from moerl.config.loading import load_recipe
from moerl.errors import GradingError, RunError, StoppedError
from moerl.inference.transformers_engine import TransformersEngine
from moerl.supervisor.main import supervising
from moerl.tasks import SFT, sft
from moerl.tasks.rl import train
from moerl.training.metrics import MetricsLogger
from tests.support.jobs import MOERL, ONE_RANK, TinyJob
from tests.support.marks import slow
from tests.support.models import assert_identical, stored_tensors

WARM_START = ["warm_start.max_updates=2", "warm_start.batch_size=4", "warm_start.lr=1e-3"]


class Killed(BaseException):
    pass


def settings(job, *overrides):
    """Steps 0 to 3 are all evaluated, and 2 and 3 saved."""
    (job.folder / "test.jsonl").write_text('{"prompt": "one", "answer": 1}\n{"prompt": "two", "answer": 2}')
    promotion = ["promotion.validation=held", "promotion.test=test", "promotion.min_problems=2"]
    small = [ONE_RANK, "train.steps=3", "train.updates_per_step=1", "rollout.max_new_tokens=4"]
    saving = ["eval.every=1", "checkpoint.every=2", "checkpoint.keep=1"]
    return [*small, *saving, f"data.eval.test={job.folder}/test.jsonl", *promotion, *overrides]


def train_until(job, pool, overrides, step, disturb):
    """`disturb` is called once the evaluation of `step` has sampled a token of its second set."""
    evaluate, stream, tokens = Collector.evaluate, TransformersEngine.stream, itertools.count()

    def watched_evaluate(self, number, *rest):
        if number == step:
            patch.setattr(TransformersEngine, "stream", watched_stream)
        return evaluate(self, number, *rest)

    def watched_stream(self, prompts, sampling):
        def interrupt():
            if len(prompts) == 2 and next(tokens) == 1:
                disturb(supervisor.job, patch)
            sampling.interrupt()

        return stream(self, prompts, replace(sampling, interrupt=interrupt))

    with pytest.MonkeyPatch.context() as patch, supervising(load_recipe(job.recipe, overrides)) as supervisor:
        patch.setattr(Collector, "evaluate", watched_evaluate)
        pool.run(train, supervisor.job)


def ask_to_stop(job, _):
    job.stop_request.write_text(str(int(signal.SIGUSR1)))


def kill(job, patch):
    """As SIGKILL would, it leaves the rank no chance to record the step."""
    patch.setattr(MetricsLogger, "record_unevaluated", lambda *_: None)
    raise Killed


def break_the_reward(*_):
    raise GradingError("the planted fault")


def records(job):
    run = job.run
    files = {str(path.relative_to(run.path)): path.read_bytes() for path in run.records() if path.suffix == ".jsonl"}
    board = EventAccumulator(str(run.tensorboard)).Reload()
    return {
        "metrics": job.timeless_metrics(),
        "names": [sorted(row) for row in run.read_metrics()],
        "files": files,
        "board": [[event.step for event in board.Scalars(name)] for name in ("reward/mean", "eval/test/accuracy")],
        "checkpoints": run.checkpoint_steps(),
        "promotion": json.loads(run.promotion.read_text().replace(str(job.folder), "")),
    }


@pytest.fixture(scope="module")
def undisturbed(ranks, tiny_model, tmp_path_factory):
    jobs = {}

    def get(overrides):
        if (key := tuple(overrides)) not in jobs:
            jobs[key] = job = TinyJob(tmp_path_factory.mktemp("undisturbed"), tiny_model(), "transformers")
            job.train_on(ranks(1), *settings(job, *overrides))
        return jobs[key]

    return get


def assert_ends_as(job, other):
    assert records(job) == records(other)
    assert_identical(stored_tensors(job.run.model), stored_tensors(other.run.model))


def test_a_run_that_is_disturbed_in_every_evaluation_ends_as_if_undisturbed(ranks, tiny_job, undisturbed):
    job = tiny_job()
    for step, disturb, error, last_row in (
        (0, ask_to_stop, StoppedError, []),
        (1, break_the_reward, GradingError, [1]),
        (1, ask_to_stop, StoppedError, [1]),  # in the evaluation that it makes up
        (2, kill, Killed, [1]),
        (3, ask_to_stop, StoppedError, [3]),
    ):
        with pytest.raises(error):
            train_until(job, ranks(1), settings(job), step, disturb)
        assert job.run.saved_progress().step == step and not job.run.model.exists()
        assert job.run.evaluation("held", step).exists() and not job.run.evaluation("test", step).exists()
        assert [row["step"] for row in job.run.read_metrics()[-1:]] == last_row
    job.train_on(ranks(1), *settings(job))
    assert_ends_as(job, undisturbed([]))


@pytest.mark.parametrize(
    ("step", "disturb", "error", "overrides"),
    [
        slow(0, kill, Killed, WARM_START),
        slow(0, ask_to_stop, StoppedError, WARM_START),
        slow(3, kill, Killed, ["checkpoint.background=false"]),
    ],
)
def test_a_warm_start_and_a_last_step_are_kept_too(ranks, tiny_job, undisturbed, step, disturb, error, overrides):
    job = tiny_job()
    with pytest.raises(error):
        train_until(job, ranks(1), settings(job, *overrides), step, disturb)
    assert job.run.saved_progress().step == step
    job.train_on(ranks(1), *settings(job, *overrides))
    assert_ends_as(job, undisturbed(overrides))


def test_a_step_that_broke_the_run_keeps_its_way_back_and_stops_it_once_evaluated(ranks, tiny_job):
    job = tiny_job()
    overrides = settings(job, "checkpoint.every=1", "reward.correctness=exact", "doctor.zero_reward_steps=2")
    overrides = [override for override in overrides if not override.startswith("promotion.")]
    with pytest.raises(StoppedError):
        train_until(job, ranks(1), overrides, 2, ask_to_stop)
    with pytest.raises(RunError, match="No response has earned anything for 2 steps"):
        job.train_on(ranks(1), *overrides)
    assert job.run.checkpoint_steps() == [1, 2] and (job.run.incident(2) / "finding.json").exists()


def test_supervised_training_makes_up_an_evaluation_that_a_stop_cut_short(ranks, tiny_job, monkeypatch):
    monkeypatch.setattr(sft, "_EVALUATED_AT_ONCE", 4)  # of six
    job, other, overrides = tiny_job(), tiny_job(), [ONE_RANK, "train.steps=3", "sft.batch_size=2"]
    mean_loss, calls = sft.mean_loss, itertools.count(1)

    def stop_in_the_second_evaluation(*arguments):
        if next(calls) == 3:
            ask_to_stop(supervisor.job, None)
        return mean_loss(*arguments)

    monkeypatch.setattr(sft, "mean_loss", stop_in_the_second_evaluation)
    with pytest.raises(StoppedError), supervising(load_recipe(job.recipe, overrides), task=SFT) as supervisor:
        ranks(1).run(sft.sft, supervisor.job)
    assert job.run.checkpoint_steps() == [2] and "eval/held/loss" not in job.run.read_metrics()[-1]
    for each in (job, other):
        each.train_on(ranks(1), *overrides, task="sft")
    assert job.timeless_metrics() == other.timeless_metrics()
    assert_identical(stored_tensors(job.run.model), stored_tensors(other.run.model))


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], ["cluster.colocate=true", "offload.trainer=true"]], ids=["split", "turns"])
def test_a_signal_cuts_short_an_evaluation_that_vllm_would_take_minutes_over(tiny_job, overrides):
    job = tiny_job("vllm")
    rows = (json.dumps({"prompt": f"problem {number}", "answer": 1}) + "\n" for number in range(1000))
    (job.folder / "many.jsonl").write_text("".join(rows))
    command = [*MOERL, "train", job.recipe, "train.steps=1", *overrides]
    job.start(*command, "eval.samples=250", f"data.eval.held={job.folder}/many.jsonl")
    while not job.run.probe.exists():
        assert job.process.poll() is None, job.finish()[1]
        time.sleep(0.1)
    time.sleep(3)  # so that its requests are under way
    job.process.send_signal(signal.SIGUSR1)
    status, output = job.finish()
    assert status == 138 and "saved step 0" in output and job.run.evaluated_sets() == [], output
    status, output = job.execute(*command, "checkpoint.allow_changes=[eval.samples,data.eval]")
    assert status == 0 and job.run.evaluated_steps("held") == [0, 1], output
