"""The sandbox for untrusted Python, under bubblewrap: no network, no files but Python's own, nothing writable."""

import functools
import importlib.util
import marshal
import os
import platform
import shutil
import signal
import struct
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from errno import ENOSYS, EPERM
from pathlib import Path
from typing import IO, Any

from moerl.config.task import SandboxConfig
from moerl.errors import InputError

OUTPUT_BYTES = 8 * 2**20
_PYTHON = Path(sys.executable).resolve()
_INSIDE = Path(__file__).resolve().with_name("inside")
_PACKAGES = ("numpy", "sortedcontainers")
"""The packages that the benchmarks' judges offer beside the standard library."""
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}  # a thread for each core would use up the address space


@dataclass(frozen=True)
class Outcome:
    """How a sandboxed program ended, and what it printed."""

    status: int | None
    """The exit status, or None if time ran out."""
    stdout: str
    stderr: str


class Sandbox:
    """A runner of untrusted programs, each in a new process. Creating one checks that it works on this machine."""

    def __init__(self, config: SandboxConfig) -> None:
        self.config = config
        if config.kind == "bubblewrap" and not (shutil.which("bwrap") and platform.machine() == "x86_64"):
            raise _refusal("bwrap is not installed, or this machine is not x86-64")
        trial = self.run("print('ready')", "", 60)
        if trial.stdout != "ready\n":
            raise _refusal(trial.stderr.strip() or f"exit status {trial.status}")

    def run(self, code: str, stdin: str, seconds: float) -> Outcome:
        """Run `code` as a script, for at most `seconds`."""
        return self.run_request({"role": "script", "code": code}, stdin, seconds)

    def run_request(self, request: dict[str, Any], stdin: str, seconds: float) -> Outcome:
        """Run a request (see `start`) to its end, for at most `seconds`."""
        with ExitStack() as stack:
            given, out, err = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
            given.write(stdin.encode(errors="replace"))
            given.seek(0)
            with self.start(request, given, out, err) as process:
                status = wait(process, seconds)
            return Outcome(status, read_back(out), read_back(err))

    @contextmanager
    def start(self, request: dict[str, Any], stdin: Any, stdout: Any, stderr: Any) -> Iterator[subprocess.Popen[bytes]]:
        """Start a sandboxed process, and kill it on leaving the context.

        `request` tells `inside.start` what to do. Output to a file stops at its `output`, or at `OUTPUT_BYTES`.
        """
        limits = {"memory": self.config.memory_mib * 2**20, "output": OUTPUT_BYTES, "seconds": self.config.timeout}
        with ExitStack() as stack:
            packages = {"packages": [str(folder.parent) for folder in _package_folders()]}
            descriptors = [stack.enter_context(_in_memory(marshal.dumps(limits | packages | request)))]
            entry = f"import sys; sys.path.append({str(_INSIDE.parent)!r}); from inside.start import main; main()"
            command, folder = [str(_PYTHON), "-I", "-S", "-B", "-X", "utf8", "-c", entry, str(descriptors[0])], "/"
            if self.config.kind == "bubblewrap":
                descriptors.append(stack.enter_context(_in_memory(_system_call_filter())))
                command = [*_bubblewrap(), "--seccomp", str(descriptors[1]), *command]
            else:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="moerl-code-"))
            process = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=descriptors,
                env=_ENVIRONMENT,
                cwd=folder,
                process_group=0,
            )
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    """Wait for a process, and return its exit status, or None if time ran out."""
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None


def read_back(file: IO[bytes]) -> str:
    """All that was written to a temporary file, as text."""
    file.seek(0)
    return file.read().decode(errors="replace")


def _refusal(cause: str) -> InputError:
    return InputError(
        f"The model's code needs a sandbox, and none can run here ({cause}). Install bubblewrap (apt install "
        "bubblewrap) and allow user namespaces. sandbox.kind=unsafe does without, and exposes your files and network."
    )


@contextmanager
def _in_memory(content: bytes) -> Iterator[int]:
    """The descriptor of a file in memory that holds `content`."""
    with os.fdopen(os.memfd_create("moerl"), "w+b") as file:
        file.write(content)
        file.seek(0)
        yield file.fileno()


@functools.cache
def _package_folders() -> list[Path]:
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    return [Path(spec.origin).parent for spec in specs if spec.origin]


def _bubblewrap() -> list[str]:
    """The `bwrap` command, which shows a program only Python, the libraries and `inside`."""
    stdlib = Path(sysconfig.get_path("stdlib")).resolve()
    libraries = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", stdlib.parent, _PYTHON, _INSIDE]
    libraries += [f"{folder}{suffix}" for folder in _package_folders() for suffix in ("", ".libs")]
    command = [shutil.which("bwrap") or "bwrap"]
    command += ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    for path in map(str, libraries):
        command += ["--ro-bind-try", path, path]
    return [*command, "--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]


def _system_call_filter() -> bytes:
    """A seccomp program for x86-64 that allows threads but no new process. RLIMIT_NPROC does not bind root."""
    load, if_equal, if_at_least, if_any_bit, ret = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, deny, absent = ((ret, 0, 0, verdict) for verdict in (0x7FFF0000, 0x50000 | EPERM, 0x50000 | ENOSYS))
    # fork, vfork and unshare; and shmget, semget, msgget and memfd_create, whose memory no limit counts.
    denied = (57, 58, 272, 29, 64, 68, 319)
    program = [(load, 0, 0, 4), (if_equal, 1, 0, 0xC000003E), deny]  # the architecture
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 2**30), deny]  # the call's number; these are x32's
    for number in denied:
        program += [(if_equal, 0, 1, number), deny]
    program += [(if_equal, 0, 1, 435), absent]  # clone3 hides its flags, and libc then falls back on clone
    program += [(if_equal, 0, 3, 56), (load, 0, 0, 16), (if_any_bit, 1, 0, 0x10000), deny]  # clone without CLONE_THREAD
    program.append(allow)
    return b"".join(struct.pack("HBBI", *step) for step in program)
