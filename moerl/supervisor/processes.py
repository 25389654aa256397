"""A job's child processes, with the environment that they inherit and the addresses where they listen.

A child logs to a file and never outlives its parent. It inherits only some of the user's variables, because a shell or
a container that was set up for other work has many that would break a job, or quietly change its numbers. It listens on
loopback, unless the job spans machines.
"""

import atexit
import ipaddress
import json
import logging
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import psutil

import moerl
from moerl import vllm_plugin
from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.supervisor import reaper

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_ADDRESS_VARIABLE = "MOERL_ADDRESS"
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")

# vLLM has hundreds of variables and adds more, so the harmless ones are listed. They describe the machine, or the log.
_VLLM_HARMLESS = {
    "VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "VLLM_DISABLE_COMPILE_CACHE", "VLLM_TUNED_CONFIG_FOLDER",
    "VLLM_NCCL_SO_PATH", "VLLM_CUDART_SO_PATH", "VLLM_ENABLE_CUDA_COMPATIBILITY", "VLLM_CUDA_COMPATIBILITY_PATH",
    "VLLM_SKIP_P2P_CHECK", "VLLM_ALLREDUCE_USE_SYMM_MEM", "VLLM_WSL2_ENABLE_PIN_MEMORY", "VLLM_RPC_BASE_PATH",
    "VLLM_ENGINE_READY_TIMEOUT_S", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS",
    "VLLM_LOGGING_LEVEL", "VLLM_LOG_STATS_INTERVAL",
}  # fmt: skip
_HARMFUL = {
    "TRITON_INTERPRET",  # every kernel would run in Python
    "PYTORCH_NO_CUDA_MEMORY_CACHING",  # CUDA graphs and IPC need the caching allocator
    "NCCL_COMM_ID",  # every group would meet at that one address
    "NVIDIA_TF32_OVERRIDE",  # with this or the next, float32 would not be float32
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    vllm_plugin.CPU_VARIABLE,
}
_NOT_FOR_SERVERS = {
    *_ALLOCATOR_VARIABLES,  # vLLM maps its own memory to sleep, and shares it between its ranks
    "TORCHDYNAMO_DISABLE",  # this and the next: vLLM's CUDA graphs are cut from the compiled model
    "TORCH_COMPILE_DISABLE",
    "PROMETHEUS_MULTIPROC_DIR",  # another service's folder
}
# A child that saw the variables of a torchrun around us would try to join it. `PET_` ones are torchrun's own options.
_TORCHRUN_VARIABLE = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|(TORCHELASTIC|MASTER|GROUP|ROLE|PET)_.*")


class Child:
    """One command of a job, run under a reaper. `process` is the reaper, which ends with the command's status."""

    def __init__(
        self,
        name: str,
        command: list[str],
        environment: dict[str, str],
        log: Path,
        is_server: bool,
        held_fds: tuple[int, ...],
    ) -> None:
        self.name, self.log, self.is_server = name, log, is_server
        self.will_restart = self.is_released = False
        with log.open("ab") as stream:
            self._log_start = stream.tell()
            self.process = subprocess.Popen(
                [sys.executable, "-P", reaper.__file__, name],
                env=child_environment(environment, is_server) | {reaper.COMMAND_VARIABLE: json.dumps(command)},
                stdin=subprocess.PIPE,
                pass_fds=held_fds,
                stdout=stream,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C reaches the parent alone, which then stops everything in order
            )

    def kill(self) -> None:
        """Kill the command at once. Its reaper then kills all that it started."""
        with suppress(psutil.NoSuchProcess):
            for command in psutil.Process(self.process.pid).children():
                command.kill()

    def release(self) -> None:
        """Tell the reaper to stop the command, without waiting for it."""
        assert self.process.stdin is not None
        self.process.stdin.close()
        self.is_released = True

    def output(self) -> str:
        """What this process has logged, without earlier attempts' lines."""
        with self.log.open("rb") as stream:
            stream.seek(self._log_start)
            return stream.read().decode(errors="replace")


class Children(dict[str, Child]):
    """A supervisor's child processes by name. Leaving its context stops them all."""

    def __init__(self, logs: Path, *held_fds: int) -> None:
        """The reapers keep the descriptors `held_fds` open until their last process has ended."""
        self._logs, self._held_fds = logs, held_fds

    def start(self, name: str, command: list[str], environment: dict[str, str], is_server: bool = False) -> None:
        """Start a command, in place of any earlier child of that name."""
        if name in self:
            self[name].release()
        self[name] = Child(name, command, environment, self._logs / f"{name}.log", is_server, self._held_fds)

    def failed(self) -> list[Child]:
        """The children that have failed. A server fails by ending at all, unless it was told to or will restart."""
        return [
            child
            for child in self.values()
            if child.process.poll() is not None
            and (child.process.returncode or child.is_server)
            and not (child.will_restart or child.is_released)
        ]

    def stop(self) -> None:
        """Stop every child, and wait for them."""
        for child in self.values():
            child.release()
        for child in self.values():
            child.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def child_environment(variables: dict[str, str], is_server: bool) -> dict[str, str]:
    """A child's whole environment: what it may inherit from this process, with `variables` on top."""
    withheld = set(harmful_variables())
    if is_server:
        withheld |= _NOT_FOR_SERVERS
    environment = {
        name: _on_native_allocator(value) if name in _ALLOCATOR_VARIABLES else value
        for name, value in os.environ.items()
        if name not in withheld and not _TORCHRUN_VARIABLE.fullmatch(name)
    }
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"} | variables
    root = Path(moerl.__file__).parents[1]
    if (root / "pyproject.toml").is_file():  # a checkout, which may not be installed
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), environment.get("PYTHONPATH")]))
    return environment


def harmful_variables() -> list[str]:
    """The variables of this process that no process of a job may have.

    vLLM's are kept from the trainer too, since it runs vLLM's code to send weights.
    """
    return sorted(
        name for name in os.environ if name in _HARMFUL or (name.startswith("VLLM_") and name not in _VLLM_HARMLESS)
    )


def announce_ignored(ignored: list[str]) -> None:
    """Tell the user which of their variables the job ignores, if any."""
    if ignored:
        log.info(f"Ignoring {', '.join(ignored)} from the environment; docs/running.md says why.")


def node_address(recipe: Recipe) -> str:
    """The address at which this node listens: loopback, unless the job or its servers span machines."""
    servers = [resolve_host(urlsplit(url).hostname or "") for url in recipe.rollout.servers]
    if recipe.cluster.nodes == 1 and all(map(_is_loopback, servers)):
        return _LOOPBACK
    address = resolve_host(os.environ.get(_ADDRESS_VARIABLE) or socket.gethostname())
    interface_variables(address)  # raises unless the address is this machine's
    return address


def resolve_host(host: str) -> str:
    """The host's IPv4 address."""
    try:
        return socket.gethostbyname(host)
    except OSError as error:
        raise InputError(f"The host name '{host}' has no IPv4 address: {error.strerror}.") from None


def interface_variables(address: str) -> dict[str, str]:
    """The variables that keep gloo and NCCL to that address's interface. Between machines, the user's choice stands."""
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    if _is_loopback(address):
        return dict.fromkeys(names, "lo")
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return {name: os.environ.get(name, interface) for name in names}
    raise InputError(
        f"{address} is not an address of this machine. Name one that is, with {_ADDRESS_VARIABLE} or --host."
    )


def free_ports(count: int, address: str = _LOOPBACK) -> list[int]:
    """Distinct ports that, while this process lives, only a server which asks for one by number can take.

    A server takes minutes to start, or to start again, and meanwhile the ranks open many sockets on any free port.
    """
    sockets = [socket.socket() for _ in range(count)]
    for each in sockets:
        atexit.register(each.close)
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as the servers do, which lets them listen there
        each.bind((address, 0))
    return [each.getsockname()[1] for each in sockets]


def _on_native_allocator(settings: str) -> str:
    """Drop `backend` from torch's allocator settings: `cudaMallocAsync` cannot share memory with a server."""
    return ",".join(field for field in settings.split(",") if field.partition(":")[0].strip() != "backend")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
