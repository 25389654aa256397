"""The whole loop with the in-process engine: what it writes, and that resuming changes nothing."""

import gzip
import json
import shutil
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from moerl.backend.checkpoints import convert
from moerl.config.loading import load_recipe
from moerl.errors import InputError
from moerl.runs import files
from moerl.supervisor.main import supervising
from tests.support.jobs import ONE_RANK
from tests.support.marks import slow
from tests.support.models import assert_identical, stored_tensors
from tests.support.oracle import Oracle

CONTRACT_METRICS = """reward/mean reward/correctness reward/tied_groups response/length response/truncated
policy/entropy policy/clip_fraction optim/lr optim/grad_norm mismatch/kl mismatch/max_abs router/flip_rate
router/load_entropy time/step eval/held/accuracy"""
CONTRACT_ROLLOUT = "problem_id group prompt response prompt_ids response_ids finish correctness reward advantage"


@pytest.mark.parametrize("variant", ["qwen-old-rope", slow("granite")])
def test_a_run_writes_its_directory_and_an_export_that_is_the_final_policy(ranks, tiny_job, tiny_model, variant):
    job = tiny_job(variant=variant)
    job.train_on(ranks(2), "checkpoint.every=2", "rollout.temperature=0.6")
    rows, run = job.run.read_metrics(), job.run

    assert [row["step"] for row in rows] == list(range(7))
    assert [row["step"] for row in rows if "eval/held/accuracy" in row] == [0, 2, 4, 6]
    assert rows[6].keys() >= set(CONTRACT_METRICS.split())
    assert all(row["mismatch/max_abs"] < 1e-4 and row["optim/grad_norm"] > 0 for row in rows[1:])
    assert job.rollouts(4)[0].keys() >= set(CONTRACT_ROLLOUT.split())
    assert {row["policy_version"] for row in job.rollouts(4)} == {3}
    assert [path.name for path in run.checkpoints()] == ["step_000004", "step_000006"]
    assert load_recipe(str(run.config)).rollout.temperature == 0.6
    logged = EventAccumulator(str(run.tensorboard)).Reload().Scalars("reward/mean")
    assert [event.value for event in logged] == pytest.approx([row["reward/mean"] for row in rows[1:]])
    manifest = run.read_manifest()
    assert manifest["format_version"] == 1 and manifest["packages"]["torch"] in torch.__version__
    assert manifest["hashes"].keys() >= {"tokenizer", "chat_template", "data", "reward_code"}
    for folder in (run.checkpoint(6), run.path / "eval/held", run.model):
        assert json.loads((folder / "manifest.json").read_text()) == manifest

    source, exported = stored_tensors(tiny_model(variant)), stored_tensors(run.model)
    assert {name: t.shape for name, t in exported.items()} == {name: t.shape for name, t in source.items()}
    assert not any(torch.equal(exported[name], source[name]) for name in source)
    configs = [json.loads((folder / "config.json").read_text()) for folder in (run.model, tiny_model(variant))]
    assert configs[0] == configs[1]
    oracle = Oracle(run.model)
    for row in map(json.loads, run.evaluation("held", 6).read_text().splitlines()):
        assert oracle.distribution(row["prompt_ids"], row["response_ids"]).argmax(-1).tolist() == row["response_ids"]
    convert(run.checkpoint(6), job.folder / "converted")
    assert_identical(stored_tensors(job.folder / "converted"), exported)

    # The same command again has nothing to do.
    with supervising(load_recipe(str(run.config))) as supervisor:
        assert supervisor is None


@pytest.mark.parametrize(
    ("size", "last_kept", "overrides"),
    [
        (2, 3, []),
        slow(1, 2, []),
        slow(2, 6, []),
        slow(2, 0, ["warm_start.max_updates=3", "warm_start.batch_size=4", "warm_start.lr=1e-3"]),
        slow(2, None, []),
    ],
    ids=["epoch-boundary", "mid-epoch", "before-export", "after-warm-start", "before-any-checkpoint"],
)
def test_a_resumed_run_is_bit_for_bit_the_uninterrupted_one(ranks, tiny_job, size, last_kept, overrides):
    job = tiny_job()
    overrides = [*overrides, f"cluster.trainer_ranks={size}", "checkpoint.every=1", "checkpoint.keep=9"]

    def results():
        job.train_on(ranks(size), *overrides)
        return stored_tensors(job.run.model), job.timeless_metrics(), [job.rollouts(step) for step in range(1, 7)]

    weights, metrics, rollouts = results()
    shutil.rmtree(job.run.model)
    for step in range(1 if last_kept is None else last_kept + 1, 7):
        job.run.checkpoint(step).rename(files.partial_path(job.run.checkpoint(step)))
    resumed_weights, resumed_metrics, resumed_rollouts = results()
    assert (resumed_metrics, resumed_rollouts) == (metrics, rollouts)
    assert_identical(resumed_weights, weights)


def test_a_finished_run_takes_more_steps_under_another_layout_but_no_other_change(ranks, tiny_job):
    job = tiny_job()
    job.train_on(ranks(2), "train.steps=2")
    job.train_on(ranks(1), "train.steps=3", "cluster.trainer_ranks=1")
    assert [row["step"] for row in job.run.read_metrics()] == [0, 1, 2, 3] and job.run.exported_step() == 3

    before = job.run.metrics.read_bytes()
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        job.train_on(ranks(2), "seed=1")
    with pytest.raises(InputError, match="is a run directory"):
        job.train_on(ranks(2), f"run_dir={job.folder}/next", f"model.path={job.run.path}")
    with pytest.raises(InputError, match="already at step 3"):
        job.train_on(ranks(2), "train.steps=2")
    with (job.folder / "data.jsonl").open("a") as stream:
        stream.write('{"prompt": "new", "answer": 1}')
    with pytest.raises(InputError, match="other contents of the data"):
        job.train_on(ranks(2))
    assert job.run.metrics.read_bytes() == before


def test_only_the_chosen_steps_leave_a_trace(ranks, tiny_job):
    job = tiny_job()
    job.train_on(ranks(1), ONE_RANK, "train.steps=2", "train.profile_steps=[2]", "rollout.max_new_tokens=2")
    assert list((job.run.path / "profiles").iterdir()) == [job.run.profile(2, 0)]
    events = json.loads(gzip.decompress(job.run.profile(2, 0).read_bytes()))["traceEvents"]
    assert "aten::_grouped_mm" in {event["name"] for event in events}


@pytest.mark.parametrize("background", [True, False])
def test_a_checkpoint_that_cannot_be_written_stops_the_run_and_keeps_the_last(ranks, tiny_job, monkeypatch, background):
    job, publish = tiny_job(), files.publish_folder

    def fail_at_step_2(path):
        if path == job.run.checkpoint(2):
            while background and len(job.run.read_metrics()) < 4:  # step 3 is trained meanwhile
                time.sleep(0.01)
            raise OSError("the disk is full")
        publish(path)

    monkeypatch.setattr(files, "publish_folder", fail_at_step_2)
    with pytest.raises(OSError, match="the disk is full"):
        job.train_on(
            ranks(1), ONE_RANK, "checkpoint.every=1", "checkpoint.keep=1", f"checkpoint.background={background}"
        )
    assert job.run.checkpoints() == [job.run.checkpoint(1)]
    assert job.run.read_metrics()[-1]["step"] == (3 if background else 2)


@pytest.mark.slow
def test_another_seed_gives_other_samples(ranks, tiny_job):
    first, second = tiny_job(), tiny_job()
    first.train_on(ranks(2), "train.steps=1")
    second.train_on(ranks(2), "train.steps=1", "seed=1")
    one, other = ({tuple(row["response_ids"]) for row in job.rollouts(1)} for job in (first, second))
    assert len(one) == 16 and not one & other
