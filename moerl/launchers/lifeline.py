"""A named pipe from `moerl launch` to the job in its container. It carries secrets in, and closing it stops the job.

It exists because nemo-run and Docker both store a container's environment on disk, and nemo-run can only kill a
container. Inside, `python -m moerl.launchers.lifeline COMMAND...` runs the command on the pipe's other end.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from moerl.errors import TerminatedError

log = logging.getLogger(__name__)

VARIABLE = "MOERL_LIFELINE"
# A token goes with the address that it is meant for.
_CARRIED = ("HF_TOKEN", "HF_ENDPOINT", "WANDB_API_KEY", "WANDB_BASE_URL")
# `docker stop` sends TERM to the container's first process alone, and nemo-run's shell would ignore it.
ENTRYPOINT = [
    "bash",
    "-c",
    f"""trap 'echo > "${VARIABLE}"' TERM
    "$@" &
    while wait $!; status=$?; kill -0 $! 2> /dev/null; do :; done
    exit $status""",
    "entrypoint",
]


class Lifelines:
    """The launcher's ends of the pipes.

    In this context, the first INT, TERM or HUP closes them, and only a second signal has its usual effect.
    """

    def __init__(self) -> None:
        self.were_cut = False
        self._stack, self._pipes, self._handlers = ExitStack(), ExitStack(), ExitStack()

    def add(self) -> Path:
        """Make a pipe for one container, alone in a private folder, and write the secrets to it."""
        path = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="moerl-")), "lifeline")
        os.mkfifo(path, 0o600)
        pipe = self._pipes.enter_context(path.open("r+b", buffering=0))  # "w" alone would wait for a reader
        pipe.write(json.dumps({name: os.environ[name] for name in _CARRIED if name in os.environ}).encode() + b"\n")
        return path

    def _cut(self, number: int, frame: object) -> None:
        self.were_cut = True
        self._handlers.close()
        self._pipes.close()
        log.info("The job stops once it has saved. Ctrl-C again stops it at once.")

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other can have handlers
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    self._handlers.callback(signal.signal, number, signal.signal(number, self._cut))
        return self

    def __exit__(self, *_: object) -> None:
        for stack in (self._handlers, self._pipes, self._stack):
            stack.close()


def _run_attached(command: list[str], path: Path) -> int:
    """Run the command with the secrets from the pipe at `path`, and return its exit status.

    It gets TERM when the launcher closes the pipe or dies, or when the entry point writes to it.
    """
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # or it would wait for a launcher that has gone
    os.set_blocking(descriptor, True)
    if not (carried := os.read(descriptor, 2**16)):
        print(f"The job was not started: `moerl launch` has closed {path}, or is on another machine.", file=sys.stderr)
        return TerminatedError.exit_status
    process = subprocess.Popen(command, env=json.loads(carried) | dict(os.environ))

    def stop_when_cut() -> None:
        os.read(descriptor, 1)
        process.terminate()

    signal.signal(signal.SIGTERM, lambda *_: process.terminate())  # the container would end with this process
    threading.Thread(target=stop_when_cut, daemon=True).start()
    status = process.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_run_attached(sys.argv[1:], Path(os.environ.pop(VARIABLE))))
