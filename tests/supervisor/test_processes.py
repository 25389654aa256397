"""The reaper and the monitor, on small scripts."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from moerl.config.resources import RolloutConfig
from moerl.errors import RunError
from moerl.supervisor.processes import Children
from moerl.supervisor.servers import ServerMonitor
from tests.support.jobs import ROOT, assert_all_end
from tests.support.servers import StandIn, poll_until

# Deaf to SIGTERM, with a grandchild that has left its session and its parent.
STUBBORN = "trap '' TERM; (setsid sleep 600 &); sleep 600 & echo ready; wait"
PARENT = f"""
import sys, time, pathlib
from moerl.supervisor.processes import Children
with Children(pathlib.Path(sys.argv[1])) as children:
    children.start("stubborn", ["bash", "-c", {STUBBORN!r}], {{}})
    while "ready" not in children["stubborn"].output():
        time.sleep(0.05)
    print(flush=True)
    time.sleep(600)
"""


def test_nothing_outlives_a_killed_parent(tmp_path):
    with subprocess.Popen([sys.executable, "-c", PARENT, tmp_path], cwd=ROOT, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        processes = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(processes) == 4
    assert_all_end(processes)


@pytest.mark.parametrize(
    ("script", "status"), [("exit 3", 3), ("kill -KILL $$", -9), ("kill -TERM $$", -15), ("kill -USR1 $$ $PPID", 0)]
)
def test_a_child_ends_as_its_command_does_and_takes_its_orphans_along(tmp_path, script, status):
    with Children(tmp_path) as children:
        children.start("child", ["bash", "-c", f"setsid sleep 600 & echo $!; {script}"], {})
        assert children["child"].process.wait() == status
        assert not psutil.pid_exists(int(children["child"].output()))


@pytest.fixture
def monitored(tmp_path, monkeypatch):
    """A monitor whose process sleeps, while a stand-in answers for it."""
    monkeypatch.setattr("moerl.supervisor.servers._ASK_EVERY_SECONDS", 0.01)
    starts = []

    def start():
        children.start("vllm", ["sleep", "600"], {}, is_server=True)
        starts.append(children["vllm"])
        while not psutil.Process(starts[-1].process.pid).children():
            time.sleep(0.02)
        return starts[-1]

    with Children(tmp_path) as children, StandIn() as stand_in:
        config = RolloutConfig(max_restarts=1).model_copy(update={"hang_seconds": 1})
        yield ServerMonitor(stand_in.server, start, config), stand_in, starts


def test_a_dead_or_hung_server_is_restarted_a_bounded_number_of_times(monitored):
    monitor, stand_in, starts = monitored
    poll_until(monitor, lambda: monitor.has_been_up)
    stand_in.is_dead = True
    poll_until(monitor, lambda: starts[0].process.poll() == -signal.SIGKILL, may_start=False)
    monitor.poll(may_start=False)
    assert len(starts) == 1, "the trainer has the GPUs"
    monitor.poll()
    starts[1].kill()
    with pytest.raises(RunError, match=r"(?s)vllm was killed by signal 9.*used up rollout.max_restarts=1"):
        poll_until(monitor, lambda: len(starts) > 2)


def test_a_server_that_never_came_up_is_not_restarted(monitored):
    monitor, _, starts = monitored
    starts[0].kill()
    starts[0].process.wait()
    with pytest.raises(RunError, match="killed by signal 9"):
        monitor.poll()
