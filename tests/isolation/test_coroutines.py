"""The coroutine pool, with real workers. Calls prove that they run together by waiting for each other."""

import os
import resource
import shutil
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from moerl.errors import InputError, RunError
from moerl.isolation.coroutines import Clock
from moerl.isolation.pool import WorkerPool
from moerl.isolation.process import Fault
from moerl.runtime.background import on_loop
from tests.support.coroutine_calls import Calls, die, refuse

pytestmark = pytest.mark.integration

TIMEOUT = "it took more than 0.5 seconds (reward.timeout)"


@pytest.fixture(scope="module")
def one():
    with WorkerPool(1, seconds=60) as workers:
        yield workers.coroutines


def start(pool, *item, clock=None, attempts=None):
    def prepare():
        if attempts is not None:
            attempts.append(item)
        return item

    return on_loop(pool.run(Calls, prepare, clock or Clock(120)))


def until(condition):
    for _ in range(2400):
        if condition():
            return
        time.sleep(0.05)
    raise AssertionError("it never happened")


def is_gone(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def test_hundreds_of_calls_of_each_kind_are_in_flight_together_and_spread_over_the_workers(tmp_path):
    kinds = ["meet", "meet_in_thread", "meet_through_to_thread", "meet_through_coroutine"]
    with WorkerPool(2, seconds=60) as workers:
        calls = [start(workers.coroutines, kinds[index // 80], tmp_path, index, 320) for index in range(320)]
        by_worker = Counter(call.result() for call in calls)
    assert list(by_worker.values()) == [160, 160]
    assert all(map(is_gone, by_worker))


@pytest.mark.parametrize(
    ("culprit", "cause", "runs_others_again"),
    [
        ("fail", "ValueError: 401 for https://***@judge.example", False),
        ("leave", "SystemExit: 4", False),
        ("leave_in_task", "SystemExit: 4", False),
        ("leave_in_thread", "SystemExit: 4", False),
        ("cancel_itself", "CancelledError", False),
        ("unpicklable", "lambda", False),
        ("never", TIMEOUT, False),
        ("swallow", TIMEOUT, False),
        ("hang_in_thread", TIMEOUT, False),
        ("sleep_on_loop", TIMEOUT, True),
        ("spin_in_task", TIMEOUT, True),
        ("exit_on_loop", "its process ended with status 3", True),
        ("segfault_in_thread", "its process ended with status -11", True),
    ],
)
def test_a_failing_call_costs_only_itself(tmp_path, culprit, cause, runs_others_again):
    attempts = []
    with WorkerPool(1, seconds=60) as workers:
        others = [start(workers.coroutines, "meet", tmp_path, index, 3, attempts=attempts) for index in range(2)]
        until(lambda: len(list(tmp_path.iterdir())) == 2)
        fault = start(workers.coroutines, culprit, clock=Clock(0.5 if cause == TIMEOUT else 120)).result()
        assert cause in fault.cause
        (tmp_path / "go").touch()
        assert all(isinstance(other.result(), int) for other in others)
    assert (len(attempts) > 2) == runs_others_again


def test_a_thread_that_freezes_the_interpreter_is_found():
    with WorkerPool(1, seconds=60) as workers:
        others = [start(workers.coroutines, "nap", 0.6, clock=Clock(1)) for _ in range(2)]
        assert start(workers.coroutines, "hold_interpreter", clock=Clock(0.5)).result() == Fault(TIMEOUT)
        assert [other.result() for other in others] == ["rested"] * 2


def test_calls_do_not_time_out_while_others_block_their_loop_and_one_warning_gives_the_fix(one, caplog, monkeypatch):
    monkeypatch.setattr("moerl.isolation.coroutines._WARNING_SECONDS", 0.1)
    attempts = []
    calls = [start(one, "block_then_nap", 0.9, clock=Clock(2), attempts=attempts) for _ in range(4)]
    assert [call.result() for call in calls] == ["rested"] * 4
    assert len(attempts) == 4
    assert caplog.text.count("asyncio.to_thread") == 1


def test_a_worker_that_gets_no_cpu_times_nothing_out(one, tmp_path):
    attempts = []
    pid = start(one, "pid").result()
    os.kill(pid, signal.SIGSTOP)
    waiting = start(one, "nap", 0, clock=Clock(0.5), attempts=attempts)
    time.sleep(1.5)
    os.kill(pid, signal.SIGCONT)
    assert (waiting.result(), len(attempts)) == ("rested", 1)


@pytest.mark.slow
@pytest.mark.skipif(os.cpu_count() > 16, reason="it starts 12 processes for each core")
def test_calls_that_overload_the_machine_do_not_time_out(one):
    """Each needs a sixth of its limit in CPU time, and gets a twelfth of a CPU."""
    calls = [start(one, "compute_in_child", 0.5, clock=Clock(3)) for _ in range(12 * os.cpu_count())]
    assert {call.result() for call in calls} == {0}


def test_a_paused_clock_stands_still_until_its_last_pause_ends(one):
    clock = Clock(0.2)
    with clock.paused():
        waiting = start(one, "never", clock=clock)
        with clock.paused():
            pass
        assert isinstance(start(one, "never", clock=Clock(0.6)).result(), Fault)
        assert not waiting.done()
    assert "0.2 seconds" in waiting.result().cause


def test_a_pause_starts_the_clock_afresh():
    clock = Clock(10)
    assert not clock.spend(9)
    with clock.paused():
        assert not clock.spend(100)
    assert [clock.spend(9), clock.spend(9)] == [False, True]


def test_cancelling_a_run_cancels_the_call_and_keeps_the_worker(one, tmp_path):
    waiting = start(one, "never_until_cancelled", tmp_path)
    until((tmp_path / "begun").exists)
    waiting.cancel()
    until((tmp_path / "cancelled").exists)
    assert start(one, "pid").result() == int((tmp_path / "begun").read_text())


def test_a_worker_with_a_hung_thread_is_replaced_and_its_children_die(one, tmp_path):
    pid, clock = start(one, "pid").result(), Clock(0.5)
    with clock.paused():
        hung = start(one, "hang_with_child", tmp_path, clock=clock)
        until(lambda: (tmp_path / "child").exists() and (tmp_path / "child").read_text())
    assert hung.result() == Fault(TIMEOUT)
    until(lambda: is_gone(pid) and is_gone(int((tmp_path / "child").read_text())))
    assert start(one, "pid").result() != pid


def test_loading_gives_the_description_or_says_why_it_failed(one):
    assert one.describe(Calls) == "calls by name"
    with pytest.raises(InputError, match="there is no such tool"):
        one.describe(refuse)
    with pytest.raises(InputError, match=r"Loading .* failed: its process ended with status 3"):
        one.describe(die)


def test_closing_the_pool_fails_the_waiting_calls(tmp_path):
    with WorkerPool(1, seconds=60) as workers:
        waiting = start(workers.coroutines, "never_until_cancelled", tmp_path)
        until((tmp_path / "begun").exists)
    for call in (waiting, start(workers.coroutines, "pid")):
        with pytest.raises(RunError, match="The workers have been stopped"):
            call.result()


def test_workers_may_open_many_files_and_reach_loopback_without_a_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "intranet")
    monkeypatch.delenv("no_proxy", raising=False)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        with WorkerPool(1, seconds=60) as workers:
            settings = start(workers.coroutines, "settings").result()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert settings == ("intranet,127.0.0.1", "intranet,127.0.0.1", min(hard, 65536))


@pytest.mark.skipif(not shutil.which("openssl"), reason="it needs openssl")
def test_certificates_are_parsed_late_and_still_checked(one, tmp_path):
    certificate, key = str(tmp_path / "certificate.pem"), str(tmp_path / "key.pem")
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-out", certificate, "-keyout", key]
    subprocess.run([*command, *subject], check=True, capture_output=True)
    assert start(one, "shake_hands", certificate, key).result() == [0, "trusted", "refused"]
