"""Child processes that log to files and do not outlive their parent."""

import ctypes
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

import moerl

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 5
# A child that saw the variables of a torchrun around us would try to join it.
_TORCHRUN_PREFIXES = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class Child:
    def __init__(self, name: str, command: list[str], environment: dict[str, str], log: Path, is_server: bool) -> None:
        self.name, self.log, self.is_server = name, log, is_server
        prctl = ctypes.CDLL(None).prctl
        with log.open("ab") as stream:
            self._log_start = stream.tell()
            self.process = subprocess.Popen(
                command,
                env=_child_environment(environment),
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C reaches the parent alone, which then stops everything in order
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )

    def output(self) -> str:
        """What this process has logged, without earlier attempts' lines."""
        with self.log.open("rb") as stream:
            stream.seek(self._log_start)
            return stream.read().decode(errors="replace")


class Children(dict[str, Child]):
    def __init__(self, logs: Path) -> None:
        self._logs = logs

    def start(self, name: str, command: list[str], environment: dict[str, str], is_server: bool = False) -> None:
        """Call from the main thread: the kernel's parent-death signal follows the thread that started the child."""
        self[name] = Child(name, command, environment, self._logs / f"{name}.log", is_server)

    def failed(self) -> list[Child]:
        """A server has failed if it has ended at all."""
        return [
            child
            for child in self.values()
            if child.process.poll() is not None and (child.process.returncode or child.is_server)
        ]

    def stop(self) -> None:
        running = [child.process for child in self.values() if child.process.poll() is None]
        descendants = []
        for process in running:
            with suppress(psutil.NoSuchProcess):
                descendants += psutil.Process(process.pid).children(recursive=True)
            process.terminate()
        for process in running:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        for child in self.values():  # the group also holds what a dead child left behind
            with suppress(ProcessLookupError):
                os.killpg(child.process.pid, signal.SIGKILL)
            child.process.wait()
        for descendant in descendants:  # torchrun puts each rank in a group of its own
            with suppress(psutil.NoSuchProcess):
                descendant.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _child_environment(own: dict[str, str]) -> dict[str, str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("RANK", "WORLD_SIZE") and not name.startswith(_TORCHRUN_PREFIXES)
    }
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"} | own
    root = Path(moerl.__file__).parents[1]
    if (root / "pyproject.toml").is_file():  # a checkout, which may not be installed
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), environment.get("PYTHONPATH")]))
    return environment
