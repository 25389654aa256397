"""Fatal findings in real runs."""

import json

import pytest
from safetensors.torch import load_file

from moerl.config.loading import load_recipe
from moerl.errors import RunError, StoppedError
from moerl.inference.transformers_engine import TransformersEngine
from moerl.supervisor.main import supervising
from moerl.tasks.rl import train
from tests.support import faults
from tests.support.jobs import ONE_RANK

QUICK = [ONE_RANK, "data.eval={}", "rollout.max_new_tokens=4", "checkpoint.every=1", "checkpoint.keep=1"]


def error_of_training(job):
    """Raising it would cost the pool its ranks."""
    with pytest.raises(RunError) as caught:
        train(job)
    return str(caught.value)


def assert_stopped(moerl, job, symptom, step):
    assert job.run.read_metrics()[-1]["step"] == step and not job.run.model.exists()
    assert job.run.checkpoint_steps() == [step - 1, step], "the way back is kept"
    incident = job.run.incident(step)
    assert (incident / "rollouts.jsonl").read_bytes() == job.run.rollouts(step).read_bytes()
    assert load_file(incident / "batch_rank_0.safetensors")["update_1.micro_batch_0.routes"].ndim == 3
    status, output, _ = moerl("doctor", job.run.path, "--json")
    first = json.loads(output)[0]
    assert (status, first["symptom"], first["severity"]) == (1, symptom, "fatal")
    assert first == json.loads((incident / "finding.json").read_text())
    return first


def test_gradients_that_stay_broken_stop_the_run(moerl, ranks, tiny_job):
    job = tiny_job()
    code = "def loss(logprobs): return logprobs * (1 if len(logprobs) == 5 else float('nan'))"  # 5: the trial batch
    (job.folder / "mine.py").write_text(code)
    with pytest.raises(RunError, match=r"(?s)doctor stopped the run after step 3: NaN gradient.*finite for 3 steps"):
        job.train_on(ranks(1), *QUICK, f"objective.name={job.folder}/mine.py:loss")
    assert assert_stopped(moerl, job, "NaN gradient", 3)["onset_step"] == 1


def test_a_sampler_that_only_claims_the_new_weights_stops_the_run_until_it_is_mended(moerl, ranks, tiny_job):
    job = tiny_job()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError, match="weights are not the trainer's"):
        faults.plant("skipped sync", TransformersEngine, patch.setattr)
        job.train_on(ranks(1), *QUICK)
    assert assert_stopped(moerl, job, "stale sampler weights", 3)["onset_step"] == 2
    job.train_on(ranks(1), *QUICK, "train.steps=4")
    assert moerl("doctor", job.run.path)[0] == 0


def test_no_reward_at_all_stops_every_rank_unless_that_is_turned_off(moerl, ranks, tiny_job, capsys):
    job, settings = tiny_job(), [*QUICK[1:], "reward.correctness=exact", "doctor.zero_reward_steps=2"]
    with pytest.raises(StoppedError), supervising(load_recipe(job.recipe, settings)) as supervisor:
        errors = ranks(2).run(error_of_training, supervisor.job)
    assert len(errors) == 2 and all("No response has earned anything for 2 steps" in error for error in errors)
    assert len(assert_stopped(moerl, job, "cold start", 2)["samples"]) == 3
    assert (job.run.incident(2) / "batch_rank_1.safetensors").exists()
    job.train_on(ranks(2), *settings, "doctor.stop_on_fatal=false", "train.steps=4")
    assert job.run.exported_step() == 4 and capsys.readouterr().err.count("FATAL: cold start") == 1
