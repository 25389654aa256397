import subprocess
import sys

import pytest

from moerl.runs.directory import RunDirectory
from moerl.supervisor.failures import first_error
from moerl.supervisor.processes import Children

pytestmark = pytest.mark.integration

VLLM_LOG = """\
(APIServer pid=1) WARNING 01-01 00:00:00 [base.py:4] Traceback (most recent call last):
(APIServer pid=1) WARNING 01-01 00:00:00 [base.py:4] ValueError: harmless
(EngineCore pid=2) ERROR 01-01 00:00:01 [core.py:9] Traceback (most recent call last):
(EngineCore pid=2) ERROR 01-01 00:00:01 [core.py:9]   File "worker.py", line 1
(EngineCore pid=2) ERROR 01-01 00:00:01 [core.py:9] OutOfMemoryError: the cause
(APIServer pid=1) Traceback (most recent call last):
(APIServer pid=1) EngineDeadError: an echo
"""
REPORT = """
from moerl.errors import *
from moerl.runs.directory import RunDirectory
from moerl.runtime import reporting
reporting._ECHO_DELAY_SECONDS = 0
with reporting.reporting(RunDirectory({run!r}), {name!r}):
    raise {error}
"""
GLOO = "RuntimeError('an echo: Connection closed by peer')"


@pytest.mark.parametrize(
    ("errors", "vllm_exits", "expected"),
    [
        ([GLOO, "KeyError('the cause')", "KeyError('an echo')"], False, "process 1 failed: Traceback"),
        (["PeerLostError('an echo')", GLOO], True, "vllm exited with status 0"),
        (["SamplerError('vllm answered 500')", GLOO], True, "process 0 failed: vllm answered 500"),
        (["DoctorStopError('The doctor found the cause')", GLOO], False, "The doctor found the cause"),
    ],
)
def test_the_cause_is_shown_and_its_echoes_are_not(tmp_path, errors, vllm_exits, expected):
    run = RunDirectory(tmp_path)
    run.logs.mkdir()
    (run.logs / "vllm.log").write_text("Traceback (most recent call last):\nOldError: an echo of an earlier attempt\n")
    scripts = {"vllm": f"print({VLLM_LOG!r}); exit(0)"} if vllm_exits else {}
    for index, error in enumerate(errors):
        scripts[f"process {index}"] = REPORT.format(run=str(tmp_path), name=f"process {index}", error=error)
    with Children(run.logs) as children:
        for name, script in scripts.items():
            children.start(name, [sys.executable, "-c", script], {}, is_server=name == "vllm")
            children[name].process.wait()
        message = str(first_error(run, children))
    assert message.startswith(expected) and "the cause" in message
    assert "echo" not in message and "harmless" not in message


def test_an_echo_is_not_blamed_while_torchrun_is_still_ending(tmp_path):
    run = RunDirectory(tmp_path)
    run.logs.mkdir()
    echo = REPORT.format(run=str(tmp_path), name="rank 0", error=GLOO)
    subprocess.run([sys.executable, "-c", echo], capture_output=True)
    with Children(run.logs) as children:
        torchrun = "import time; time.sleep(0.5); exit('failed (exitcode: -9) local_rank: 1')"
        children.start("trainer", [sys.executable, "-c", torchrun], {})
        assert str(first_error(run, children)).startswith("rank 1 was killed by signal 9")
