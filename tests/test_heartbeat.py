import os
import sys
from importlib.util import find_spec
from itertools import count

import pytest

from moerl import heartbeat
from tests.support.jobs import ONE_RANK


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "_file", None)
    monkeypatch.setattr(heartbeat, "_next_beat", 0.0)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    return tmp_path / "heartbeat"


def test_beats_reach_the_file_once_started_and_at_most_once_a_second(file, monkeypatch):
    heartbeat.beat()
    assert heartbeat.last_beat(file) is None
    heartbeat.start(file)
    monkeypatch.setattr(heartbeat, "monotonic", count(1, 0.4).__next__)
    was_touched = []
    for _ in range(5):
        os.utime(file, ns=(0, 0))
        heartbeat.beat()
        was_touched.append(heartbeat.last_beat(file) > 0)
    assert was_touched == [True, False, False, True, False]


def test_each_new_import_beats_once(file, monkeypatch):
    beats = []
    heartbeat.start(file)
    monkeypatch.setattr(heartbeat, "beat", lambda: beats.append(1))
    for name in ("absent_one", "absent_one", "absent_two"):
        assert find_spec(name) is None
    assert len(beats) == 2


def test_every_phase_that_grows_with_the_model_or_the_batch_beats(ranks, tiny_job, monkeypatch):
    callers = set()
    monkeypatch.setattr(heartbeat, "beat", lambda: callers.add(sys._getframe(1).f_code.co_qualname))
    job = tiny_job()
    for steps in (1, 2):
        job.train_on(ranks(1), ONE_RANK, f"train.steps={steps}", "offload.optimizer=true")
    phases = {
        "loading": "Weights._read",
        "syncing and exporting": "Weights.gather",
        "sampling": "TransformersEngine.",
        "grading": "Collector.",
        "training": "Trainer.",
        "Adam on the host": "HostAdam.",
        "writing a checkpoint": "_SavePlanner.",
        "loading it": "_LoadPlanner.",
        "its checksums": "_checksums",
        "flushing it": "publish_folder",
    }
    assert [phase for phase, name in phases.items() if not any(caller.startswith(name) for caller in callers)] == []
