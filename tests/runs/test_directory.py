import errno
import math
import os
import subprocess
import sys

import pytest

from moerl.errors import InputError
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory


@pytest.fixture
def run(tmp_path):
    run = RunDirectory(tmp_path)
    files.write_json(run.manifest, {"format_version": 1, "packages": {}})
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
    run.rewind(2)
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


def test_a_new_job_waits_for_the_last_ones_dying_processes(run):
    run.logs.mkdir()
    with files.holding_lock(run.logs) as descriptor:
        script = f"sleep 0.5; touch {run.path}/late"
        dying = subprocess.Popen(["sh", "-c", script], pass_fds=[descriptor])
    with run.locked():
        assert (run.path / "late").exists()
    dying.wait()


def test_a_killed_jobs_scratch_folder_is_swept_but_not_a_live_ones(tmp_path):
    script = "import os, sys, pathlib; from moerl.runs.files import *\n"
    script += "with scratch_folder(pathlib.Path(sys.argv[1]), 'x-'): os._exit(0)"
    with files.scratch_folder(tmp_path, "x-") as live:
        subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
        (tmp_path / "x-users").mkdir()
        assert len(list(tmp_path.iterdir())) == 3
        with files.scratch_folder(tmp_path, "x-") as new:
            assert set(tmp_path.iterdir()) == {live, new, tmp_path / "x-users"}


def test_a_write_that_finds_no_room_leaves_no_half(run, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    monkeypatch.setattr(os, "fsync", no_room)
    for write in (lambda: run.append_metrics(5, {}), lambda: files.write_jsonl(run.rollouts(4), [{"new": 1}])):
        with pytest.raises(OSError) as caught:
            write()
        assert "Free some space" in files.lack_of_room(caught.value)
    assert {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("exists", [False, True])
def test_a_users_folder_is_filled_and_keeps_what_appears_in_it_meanwhile(tmp_path, exists):
    place = tmp_path / "place"
    if exists:
        place.mkdir()
    with files.filling_folder(place) as folder:
        files.write_text(folder / "result", "ours")
        files.write_text(place / "notes", "theirs")
        inode = place.stat().st_ino
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["notes", "place", "result"]
    assert place.stat().st_ino == inode
    with pytest.raises(InputError, match="the result is in"), files.filling_folder(place) as folder:
        files.write_text(folder / "notes", "ours")
    assert sorted(path.read_text() for path in place.rglob("notes")) == ["ours", "theirs"]


@pytest.mark.parametrize("exists", [False, True])
def test_what_a_killed_filling_leaves_neither_blocks_nor_outlasts_the_next(tmp_path, exists):
    place = tmp_path / "place"
    if exists:
        place.mkdir()
    dying = (
        "import os, pathlib, sys; from moerl.runs import files\n"
        "with files.filling_folder(pathlib.Path(sys.argv[1])) as folder: (folder / 'half').touch(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", dying, place], check=True)
    assert list(tmp_path.rglob("half")) and files.is_vacant(place)
    with files.filling_folder(place) as folder:
        files.write_text(folder / "whole", "")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["place", "whole"] and not files.is_vacant(place)


@pytest.mark.parametrize("exists", [False, True])
def test_a_second_filling_is_refused_and_leaves_the_first_whole(tmp_path, exists):
    place = tmp_path / "place"
    if exists:
        place.mkdir()
    with files.filling_folder(place) as folder:
        files.write_text(folder / "first", "")
        with pytest.raises(InputError, match="Another command is writing"), files.filling_folder(place):
            pass
        files.write_text(folder / "second", "")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["first", "place", "second"]
