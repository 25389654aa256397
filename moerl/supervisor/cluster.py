"""A job on several nodes. Each runs the same command; node 0 leads, and the others do as it says.

They find each other through a private file beside the run directory. Each then keeps a connection to the leader, so
that either's end, however sudden, ends the job on both.
"""

import json
import logging
import os
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any, Self

import torch

from moerl.config.schema import Recipe
from moerl.errors import InputError, MoerlError, RunError
from moerl.runs.directory import RunDirectory
from moerl.runtime.background import in_thread
from moerl.runtime.job import Job
from moerl.supervisor.failures import first_error
from moerl.supervisor.node import Node
from moerl.supervisor.preflight import require_room_for_processes, require_software
from moerl.supervisor.processes import Children, free_ports, node_address
from moerl.supervisor.stopping import StopSignals

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
_GATHER_SECONDS = 900


@dataclass(frozen=True)
class _Hello:
    """A follower's first message to the leader."""

    node: int
    address: str
    gpus: int
    recipe: Recipe
    fault: str | None
    """Why the follower's machine cannot run the job, if it cannot."""


class Cluster:
    """The leader's connections to the other nodes. Leaving its context tells them how the job ended."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.address = recipe, node_address(recipe)
        self._followers: dict[int, tuple[Connection, str]] = {}
        self._connections: list[Connection] = []
        self._errors: dict[int, MoerlError] = {}

    def gather(self) -> None:
        """Wait until every other node has joined, with the same recipe and as many GPUs."""
        if (nodes := self._recipe.cluster.nodes) == 1:
            return
        log.info("Waiting for the other nodes." if nodes > 2 else "Waiting for the other node.")
        key, path = secrets.token_hex(32), _rendezvous_file(self._recipe)
        with Listener((self.address, 0), backlog=nodes, authkey=key.encode()) as listener:
            path.unlink(missing_ok=True)
            try:
                path.touch(mode=0o600, exist_ok=False)
                path.write_text(json.dumps({"address": listener.address, "key": key}))
                in_thread(self._admit, listener).result(_GATHER_SECONDS)
            except TimeoutError:
                absent = ", ".join(str(node) for node in range(1, nodes) if node not in self._followers)
                raise RunError(f"Node {absent} did not join within {_GATHER_SECONDS} seconds.") from None
            finally:
                path.unlink(missing_ok=True)

    def free_endpoints(self, nodes: list[int]) -> list[tuple[str, int]]:
        """An address and a free port for each entry of `nodes`, on that node."""
        ports = {0: free_ports(nodes.count(0), self.address)}
        for node, (connection, _) in self._followers.items():
            _send(connection, nodes.count(node))
            ports[node] = _receive(connection, node)
        return [(self._followers[node][1] if node else self.address, ports[node].pop()) for node in nodes]

    def announce(self, job: Job) -> None:
        """Send the job to the other nodes, which then start their processes."""
        for connection in self._connections:
            _send(connection, job)

    def errors(self) -> dict[int, MoerlError]:
        """The error of each node that has reported one or been lost so far."""
        for node, (connection, _) in self._followers.items():
            if node not in self._errors and connection.poll():
                try:
                    _receive(connection, node)
                except MoerlError as error:
                    self._errors[node] = error
        return self._errors

    def _admit(self, listener: Listener) -> None:
        faults = []
        while len(self._followers) < self._recipe.cluster.nodes - 1:
            try:
                connection = listener.accept()
                hello: _Hello = connection.recv()
            except (AuthenticationError, EOFError, OSError):  # not one of the job's nodes
                time.sleep(POLL_SECONDS)
                continue
            self._connections.append(connection)
            if hello.node in self._followers:
                raise InputError(f"Two nodes have MOERL_NODE={hello.node}.")
            if hello.recipe != self._recipe:
                raise InputError(f"Node {hello.node} has another recipe than node 0. Give each the same command.")
            if hello.fault:
                faults.append(f"on node {hello.node}, {hello.fault}")
            elif hello.gpus != (gpus := torch.cuda.device_count()):
                raise InputError(f"Node {hello.node} sees {hello.gpus} GPUs and node 0 sees {gpus}. They must match.")
            self._followers[hello.node] = connection, hello.address
        if faults:  # only now, so that every node hears of them
            raise InputError("\n".join(faults))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for connection in self._connections:
            _send(connection, error if isinstance(error, MoerlError | None) else RunError("Node 0 was stopped."))
            connection.close()


def node_index(recipe: Recipe) -> int:
    """This node's number, from MOERL_NODE or Slurm. A job on one node has only node 0."""
    nodes = recipe.cluster.nodes
    given = os.environ.get("MOERL_NODE", os.environ.get("SLURM_NODEID", "")) if nodes > 1 else "0"
    if given not in map(str, range(nodes)):
        raise InputError(f"cluster.nodes is {nodes}, so each needs its own MOERL_NODE, from 0 to {nodes - 1}.")
    return int(given)


def follow(recipe: Recipe, index: int) -> None:
    """Run the part of a node other than node 0, and end as the leader does."""
    address, run = node_address(recipe), RunDirectory(recipe.run_dir)
    signals, fault = StopSignals(), None
    try:
        require_software(recipe)
    except InputError as error:  # the leader must hear of it, or it would wait for this node
        fault = str(error)
    with signals.listening(), _find_leader(recipe) as leader, Children(run.logs) as children:
        _send(leader, _Hello(index, address, torch.cuda.device_count(), recipe, fault))
        if (port_count := _receive(leader, 0)) is None:  # the run has finished already
            return
        _send(leader, free_ports(port_count, address))
        job: Job = _receive(leader, 0)
        signals.job = job
        log.info(f"Node {index} has joined. Node 0 shows the progress.")
        try:
            require_room_for_processes(job.placement, index, job.teacher_url is not None)
            node = Node(job, index, address, children)
            node.start_trainer()
            while not leader.poll(POLL_SECONDS):
                signals.pass_on()
                node.poll()
                if node.has_failed():
                    raise first_error(run, children)
        except MoerlError as error:
            _send(leader, type(error)(f"on node {index}, {error}"))
        _receive(leader, 0)


def _rendezvous_file(recipe: Recipe) -> Path:
    run = Path(recipe.run_dir).resolve()
    return run.with_name(f".{run.name}.nodes")


def _find_leader(recipe: Recipe) -> Connection:
    deadline, path = time.monotonic() + _GATHER_SECONDS, _rendezvous_file(recipe)
    while time.monotonic() < deadline:
        with suppress(OSError, ValueError, EOFError, AuthenticationError):  # absent, half-written or a dead job's
            leader = json.loads(path.read_text())
            return Client(tuple(leader["address"]), authkey=leader["key"].encode())
        time.sleep(POLL_SECONDS)
    raise RunError(
        f"Node 0 was not found within {_GATHER_SECONDS} seconds. It must see the same {path.parent}, and be reachable "
        "at its host name or its MOERL_ADDRESS."
    )


def _send(connection: Connection, message: object) -> None:
    with suppress(OSError):  # the next read says that the node is lost
        connection.send(message)


def _receive(connection: Connection, node: int) -> Any:
    """The next message from `node`. An error that it sent is raised."""
    try:
        message = connection.recv()
    except (EOFError, OSError):
        raise RunError(f"Lost node {node}: its command has ended.") from None
    if isinstance(message, MoerlError):
        raise message
    return message
