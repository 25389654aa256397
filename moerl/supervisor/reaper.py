"""The reaper: a wrapper that runs a command, and sees that none of its processes outlives it or the supervisor.

The supervisor holds the other end of stdin, so however it ends, stdin closes. A parent-death signal would reach only
the first process, and vLLM's engines would keep their GPUs.
"""

import ctypes
import json
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

import psutil

COMMAND_VARIABLE = "MOERL_COMMAND"
SHIELD_VARIABLE = "MOERL_SHIELDED"
"""If set, the command starts with TERM ignored, so that it outlives one that is sent to every process of the job."""
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_GRACE_SECONDS = 5


def main() -> None:
    """Run the command in MOERL_COMMAND, kill whatever it leaves behind, and end with its status or signal."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children, whatever their session
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # inherited. Slurm warns every process; only the supervisor may act
    if is_shielded := bool(os.environ.pop(SHIELD_VARIABLE, "")):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # inherited too
    command = subprocess.Popen(
        json.loads(os.environ.pop(COMMAND_VARIABLE)),
        stdin=subprocess.DEVNULL,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    signal.signal(signal.SIGTERM, lambda *_: _send(command.pid, signal.SIGTERM))
    threading.Thread(target=_stop_when_released, args=(command.pid, is_shielded), daemon=True).start()

    while (ended := os.wait())[0] != command.pid:
        pass
    while leftovers := psutil.Process().children(recursive=True):
        for process in leftovers:
            _send(process.pid, signal.SIGKILL)
        psutil.wait_procs(leftovers, timeout=0.1)

    if (status := os.waitstatus_to_exitcode(ended[1])) < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def _stop_when_released(pid: int, is_shielded: bool) -> None:
    """Wait for stdin to close, and then stop the command."""
    os.read(0, 1)
    if not is_shielded:
        _send(pid, signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
    _send(pid, signal.SIGKILL)


def _send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


if __name__ == "__main__":
    main()
