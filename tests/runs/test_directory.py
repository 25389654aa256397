import math

import pytest

from moerl.errors import InputError
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory


@pytest.fixture
def run(tmp_path):
    run = RunDirectory(tmp_path)
    files.write_json(run.manifest, {})
    for step in range(5):
        run.append_metrics(step, {"x": math.nan})
        files.write_jsonl(run.rollouts(step), [{}])
        files.write_jsonl(run.evaluation("held", step), [{}])
    for step in (1, 2):
        with files.building_folder(run.checkpoint(step)) as folder:
            run.stamp(folder, Progress(step, 10 * step))
    return run


def test_rewinding_keeps_exactly_what_the_last_whole_checkpoint_covers(run):
    files.partial_path(run.checkpoint(4)).mkdir()
    with run.metrics.open("a") as stream:
        stream.write('{"step": 5, "x"')
    run.rewind()
    assert run.saved_progress() == Progress(2, 20)
    assert run.read_metrics() == [{"step": step, "x": None} for step in range(3)]
    assert sorted(path.name for path in run.path.glob("checkpoints/*")) == ["step_000001", "step_000002"]
    assert {path.stem for path in run.path.rglob("step_*.jsonl")} == {f"step_00000{step}" for step in range(3)}


def test_a_failed_write_leaves_the_old_folder_whole(run):
    with pytest.raises(OSError, match="disk"), files.building_folder(run.checkpoint(2)) as folder:
        run.stamp(folder, Progress(9, 9))
        raise OSError("disk full")
    assert run.saved_progress() == Progress(2, 20)


def test_rotation_removes_the_oldest_and_nothing_that_a_user_put_there(run):
    (run.path / "checkpoints/step_000001_best").mkdir()
    run.rotate_checkpoints(keep=1, best=None)
    assert sorted(path.name for path in run.path.glob("checkpoints/*")) == ["step_000001_best", "step_000002"]


def test_two_jobs_cannot_share_a_directory(run):
    with run.locked(), pytest.raises(InputError, match="another job"), RunDirectory(run.path).locked():
        pass
