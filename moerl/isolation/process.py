"""What both pools share: a `WorkerProcess` that can be killed, and the `Fault` of a call that failed in one."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from moerl.config.redaction import redact, redact_output
from moerl.config.user_code import describe_crash
from moerl.errors import InputError, MoerlError, RunError

LOAD_SECONDS = 600
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Fault:
    """The failure of a call, which stands in place of its result."""

    cause: str

    @classmethod
    def of_error(cls, error: BaseException) -> Self:
        if isinstance(error, MoerlError):
            return cls(redact(str(error)))
        return cls(f"it raised an exception:\n{describe_crash(error)}")

    @classmethod
    def of_timeout(cls, seconds: float) -> Self:
        return cls(f"it took more than {seconds:g} seconds (reward.timeout)")

    @classmethod
    def of_exit(cls, status: int | None) -> Self:
        return cls(f"its process ended with status {status}")

    def while_loading(self) -> InputError:
        return InputError(f"Loading a reward or an environment failed: {self.cause}")


class PoolClosedError(RunError):
    """A call was waiting when its pool was closed."""

    def __init__(self, message: str = "The workers have been stopped.") -> None:
        super().__init__(message)


class WorkerProcess(subprocess.Popen[bytes]):
    """A fresh interpreter that runs `module` with `descriptors` as its arguments, in a process group of its own.

    The kernel's parent-death signal follows the thread that starts it, so that thread must outlive it.
    """

    def __init__(self, module: str, *descriptors: int) -> None:
        super().__init__(
            [sys.executable, "-P", "-m", module, *map(str, descriptors)],
            pass_fds=descriptors,
            env={"OMP_NUM_THREADS": "1"} | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            stdout=2,  # a print must not spoil a command's JSON
            start_new_session=True,
        )
        self._killed = threading.Lock()

    def kill_group(self) -> None:
        """Kill the process and its children, without waiting for their end."""
        if self._killed.acquire(blocking=False):  # only once, as the group's number may be given out again
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)


def become_worker() -> list[int]:
    """Set up a process that a `WorkerProcess` started, and return its descriptors."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a hung call would never notice its parent's end
    redact_output()
    descriptors = list(map(int, sys.argv[1:]))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)  # a child that held the channel would hide this process's end
    return descriptors
