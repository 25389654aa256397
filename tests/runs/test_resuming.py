"""What the same command does with a run that was damaged, or whose recipe has changed."""

import json
import os
import shutil

import pytest

from moerl.config.loading import load_recipe
from moerl.errors import InputError, RunError
from moerl.runs.manifest import CHECKSUMS
from moerl.runs.resuming import find_resumable
from tests.support.jobs import ONE_RANK, TinyJob
from tests.support.models import assert_identical, edit_tensors, stored_tensors

SETTINGS = [ONE_RANK, "train.steps=3", "checkpoint.every=1", "rollout.max_new_tokens=3", "eval.max_problems=2"]


@pytest.fixture(scope="module")
def finished(ranks, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    job = TinyJob(folder, shutil.copytree(tiny_model(), folder / "base"), "transformers")
    job.train_on(ranks(1), *SETTINGS)
    return job, shutil.copytree(folder, tmp_path_factory.mktemp("copy") / "job")


@pytest.fixture
def job(finished):
    """It has checkpoints 2 and 3, and was killed before its export, which is in `expected`."""
    job, copy = finished
    shutil.rmtree(job.folder)
    shutil.copytree(copy, job.folder)
    job.run.model.rename(job.folder / "expected")
    return job


def earlier(job, *overrides):
    return find_resumable(job.run, load_recipe(job.recipe, [*SETTINGS, *overrides]), "train")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [flip_a_bit, os.unlink, lambda path: os.truncate(path, path.stat().st_size // 2)])
def test_harm_to_any_file_of_the_newest_checkpoint_is_found(job, harm):
    names = [path.name for path in job.run.checkpoint(3).iterdir()]
    assert {".metadata", "__0_0.distcp", "progress.json", CHECKSUMS} <= set(names)
    for path in (job.run.checkpoint(3) / name for name in names):
        assert earlier(job).step == 3
        content = path.read_bytes()
        harm(path)
        assert earlier(job).step == 2, path
        path.write_bytes(content)


def test_a_damaged_checkpoint_is_set_aside_and_the_run_ends_as_if_undisturbed(ranks, job, caplog):
    metrics = job.timeless_metrics()
    flip_a_bit(job.run.checkpoint(3) / "__0_0.distcp")
    job.train_on(ranks(1), *SETTINGS, "checkpoint.keep=1", "checkpoint.keep_rollouts=2")
    assert "step_000003 is damaged (__0_0.distcp is not as it was written), so the run goes back" in caplog.text
    assert job.timeless_metrics() == metrics
    assert_identical(stored_tensors(job.run.model), stored_tensors(job.folder / "expected"))
    assert sorted(path.name for path in job.run.path.glob("checkpoints/*")) == ["step_000003", "step_000003.damaged-1"]
    kept = {(path.parent.name, step) for path, step in job.run.records().items()}
    assert kept == {
        ("rollouts", 2),
        ("rollouts", 3),
        ("router", 2),
        ("router", 3),
        ("held", 0),
        ("held", 2),
        ("held", 3),
    }


def test_with_no_whole_checkpoint_the_run_is_not_started_over(job):
    for checkpoint in job.run.checkpoints():
        (checkpoint / ".metadata").unlink()
    with pytest.raises(InputError, match=r"step_000003 is damaged.*step_000002 is damaged.*move them all away"):
        earlier(job)
    (job.folder / "expected").rename(job.run.model)
    with pytest.raises(InputError, match="Restore a checkpoint, or choose a new run_dir"):
        earlier(job, "train.steps=4")


def test_a_damaged_export_is_not_called_finished_and_can_be_made_again(ranks, job):
    shutil.copytree(job.folder / "expected", job.run.model)
    os.truncate(job.run.model / "model.safetensors", 9000)
    with pytest.raises(InputError, match=r"are damaged\. Move that folder away"):
        job.train_on(ranks(1), *SETTINGS)
    shutil.rmtree(job.run.model)
    job.train_on(ranks(1), *SETTINGS)
    assert_identical(stored_tensors(job.run.model), stored_tensors(job.folder / "expected"))


@pytest.mark.parametrize("name", ["manifest.json", f"checkpoints/step_000003/{CHECKSUMS}"])
def test_a_newer_format_is_refused_and_not_taken_for_damage(job, name):
    path = job.run.path / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match="has format_version 2, and this moerl reads up to 1"):
        earlier(job)


def test_a_change_is_refused_with_the_override_that_allows_it_and_is_then_recorded(ranks, job, moerl):
    changed, allowed = [*SETTINGS, "train.steps=4", "optimizer.lr=2e-3"], []
    with (job.folder / "data.jsonl").open("a") as stream:
        stream.write('{"prompt": "new", "answer": 1}')
    edit_tensors(job.folder / "base", lambda tensors: tensors["lm_head.weight"].mul_(2))
    for difference in ("optimizer.lr was 0.001 and is now 0.002", "contents of the data", "the weights at model.path"):
        with pytest.raises(InputError, match=difference) as refusal:
            job.train_on(ranks(1), *changed, *allowed)
        allowed = [str(refusal.value).split("'")[-2]]
    job.train_on(ranks(1), *changed, *allowed)
    keys = {"optimizer.lr": {"was": 1e-3, "now": 2e-3}}
    assert job.run.read_manifest()["changes"] == [{"after_step": 3, "keys": keys, "contents": ["data", "base_weights"]}]
    assert job.run.read_metrics()[4]["optim/lr"] > 1e-4
    ends = [job.run.evaluation("held", step) for step in (0, 4)]
    assert "resumed with changes to: optimizer.lr, data, base_weights" in moerl("compare", *ends)[1]
    assert earlier(job, "train.steps=5", "optimizer.lr=2e-3").changes == {}


def test_a_run_whose_held_out_set_changed_is_still_diagnosed_and_reported(ranks, job, moerl):
    changed = [*SETTINGS, "train.steps=4", "eval.max_problems=3"]
    with pytest.raises(InputError, match="contents of the data"):
        job.train_on(ranks(1), *changed, "checkpoint.allow_changes=[eval.max_problems, data.system_prompt]")
    job.train_on(ranks(1), *changed, "checkpoint.allow_changes=[eval.max_problems, data.eval]")
    assert moerl("doctor", job.run.path)[0] == moerl("report", job.run.path)[0] == 0


def test_weights_that_broke_in_the_last_step_are_exported_only_on_request(job):
    job.run.incident(3).mkdir(parents=True)
    with pytest.raises(RunError, match="broke in its last step"):
        earlier(job)
    assert earlier(job, "doctor.stop_on_fatal=false").step == 3


@pytest.mark.parametrize("override", ["lora.rank=4", "model.dtype=bfloat16", "router.freeze_after=0"])
def test_what_the_checkpoint_depends_on_cannot_be_allowed(job, override):
    with pytest.raises(InputError, match="cannot change while a run's weights and optimizer go on"):
        earlier(job, override, f"checkpoint.allow_changes=[{override.partition('=')[0]}]")
