"""Child processes that log to files and do not outlive their parent."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

import moerl
from moerl.launch import warden
from moerl.launch.environment import inherited


class Child:
    """`process` is its warden, which ends as it does."""

    def __init__(
        self,
        name: str,
        command: list[str],
        environment: dict[str, str],
        log: Path,
        is_server: bool,
        held: tuple[int, ...],
    ) -> None:
        self.name, self.log, self.is_server = name, log, is_server
        self.will_restart = self.is_released = False
        with log.open("ab") as stream:
            self._log_start = stream.tell()
            self.process = subprocess.Popen(
                [sys.executable, "-P", warden.__file__, name],
                env=child_environment(environment, is_server) | {warden.COMMAND_VARIABLE: json.dumps(command)},
                stdin=subprocess.PIPE,
                pass_fds=held,
                stdout=stream,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C reaches the parent alone, which then stops everything in order
            )

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for command in psutil.Process(self.process.pid).children():
                command.kill()

    def release(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()
        self.is_released = True

    def output(self) -> str:
        """What this process has logged, without earlier attempts' lines."""
        with self.log.open("rb") as stream:
            stream.seek(self._log_start)
            return stream.read().decode(errors="replace")


class Children(dict[str, Child]):
    def __init__(self, logs: Path, *held: int) -> None:
        """The wardens keep the descriptors `held` open until their last process has ended."""
        self._logs, self._held = logs, held

    def start(self, name: str, command: list[str], environment: dict[str, str], is_server: bool = False) -> None:
        if name in self:
            self[name].release()
        self[name] = Child(name, command, environment, self._logs / f"{name}.log", is_server, self._held)

    def failed(self) -> list[Child]:
        """A server has failed if it has ended at all, unless it was told to."""
        return [
            child
            for child in self.values()
            if child.process.poll() is not None
            and (child.process.returncode or child.is_server)
            and not (child.will_restart or child.is_released)
        ]

    def stop(self) -> None:
        for child in self.values():
            child.release()
        for child in self.values():
            child.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def child_environment(own: dict[str, str], is_server: bool) -> dict[str, str]:
    environment = inherited(is_server)
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"} | own
    root = Path(moerl.__file__).parents[1]
    if (root / "pyproject.toml").is_file():  # a checkout, which may not be installed
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), environment.get("PYTHONPATH")]))
    return environment
