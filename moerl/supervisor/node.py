"""One machine's part of a job: its servers, its trainer ranks, and on the first the collector."""

import os
import sys
import time
from pathlib import Path

from moerl import heartbeat
from moerl.config.schema import Recipe
from moerl.errors import MoerlError, RunError
from moerl.inference import vllm_command
from moerl.inference.vllm_http import Server
from moerl.models.spec import ModelSpec
from moerl.runs.directory import RunDirectory
from moerl.runtime.job import SECRET_VARIABLE, Job, Placement, shut_down
from moerl.supervisor.failures import first_error, rank_stacks
from moerl.supervisor.processes import Child, Children, announce_ignored, harmful_variables, interface_variables
from moerl.supervisor.reaper import SHIELD_VARIABLE
from moerl.supervisor.servers import ServerMonitor
from moerl.supervisor.stopping import was_terminated

_LONGEST_LOOK_SECONDS = 2.0
_LAST_CHANCE_SECONDS = 5.0


def monitor_server(
    children: Children,
    server: Server,
    spec: ModelSpec,
    recipe: Recipe,
    placement: Placement,
    gpus: tuple[int, ...],
    max_length: int,
    scratch: Path,
    environment: dict[str, str],
) -> ServerMonitor:
    command = vllm_command.server_command(spec, recipe, placement, gpus, server.url, max_length)
    own = vllm_command.server_environment(spec, recipe, placement, gpus, scratch) | {SECRET_VARIABLE: server.secret}

    def start() -> Child:
        children.start(server.name, command, environment | own, is_server=True)
        return children[server.name]

    return ServerMonitor(server, start, recipe.rollout)


class Node:
    def __init__(self, job: Job, index: int, address: str, children: Children) -> None:
        """Starts all but the trainer."""
        announce_ignored(harmful_variables())
        self._job, self._index, self.children = job, index, children
        self._environment = interface_variables(address) | {"OMP_NUM_THREADS": _threads(job, index)}
        self._trainer = f"trainer-{index}" if index else "trainer"
        self._monitors: list[ServerMonitor] = []
        self._beat, self._looked, self._silence = heartbeat.last_beat(job.heartbeat), time.monotonic(), 0.0
        self._hang: RunError | None = None
        if job.placement.node_of(job.placement.teacher_gpu) == index:
            self._start_teacher()
        self._start_servers()
        if job.endpoints is not None and index == 0:
            environment = job.to_environment() | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            children.start("collector", [sys.executable, "-m", "moerl.collector.main"], environment)

    def start_trainer(self) -> None:
        if not (ranks := self._job.placement.ranks_on(self._index)):
            return
        # Both rendezvous go through files, because torch's TCP store listens on every interface.
        torchrun = [
            f"--nproc-per-node={len(ranks)}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={self._job.scratch / self._trainer}",
            "--rdzv-conf=store_type=file",
            "--local-addr=127.0.0.1",
            f"--log-dir={self._job.scratch}",  # it would leave an empty folder in TMPDIR
            "--signals-to-handle=SIGINT,SIGHUP,SIGQUIT",  # on TERM it would kill the ranks before they had saved
        ]
        command = [sys.executable, "-m", "torch.distributed.run", *torchrun, "-m", "moerl.tasks.main", str(ranks[0])]
        environment = self._job.to_environment() | self._environment | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        self.children.start(self._trainer, command, environment | {SHIELD_VARIABLE: "1"})

    def has_trained(self) -> bool:
        return self.children[self._trainer].process.poll() == 0

    def tend(self) -> None:
        """Call it often. If a server is beyond saving, the collector has ended or the ranks hang, the job shuts down.

        It raises instead where the ranks have nothing to save, or do not answer that either.
        """
        job = self._job
        if not job.shutting_down.exists():
            try:
                self._tend_samplers()
            except MoerlError as error:
                self.shut_down(error)
        if job.shutting_down.exists():
            self._end_samplers()
        self._require_heartbeat()

    def shut_down(self, cause: MoerlError) -> None:
        if not self._job.stepping.exists():
            raise cause
        shut_down(self._job, cause)

    def has_failed(self) -> bool:
        """Whether one of its processes has, in a way that `tend` does not deal with."""
        failed = [child.name for child in self.children.failed()]
        return self._trainer in failed if self._job.stepping.exists() else bool(failed)

    def _tend_samplers(self) -> None:
        job = self._job
        for monitor in () if was_terminated(job) else self._monitors:  # the job would end before a new server was up
            monitor.tend(may_start=not job.gpus_taken.exists())
            if monitor.is_starting:
                heartbeat.touch(job.heartbeat)
        if job.stepping.exists() and self.children.failed() and not self.has_failed():
            raise first_error(RunDirectory(job.recipe.run_dir), self.children)

    def _end_samplers(self) -> None:
        samplers = [child for child in self.children.values() if child.name != self._trainer]
        for child in samplers:
            child.release()
            if self._job.placement.time_shared:  # the trainer waits for their GPUs
                child.kill()
        if all(child.process.poll() is not None for child in samplers):
            self._job.servers_ended(self._index).touch()

    def _require_heartbeat(self) -> None:
        job = self._job
        beat, now, limit = heartbeat.last_beat(job.heartbeat), time.monotonic(), job.recipe.cluster.hang_seconds
        waited = min(now - self._looked, _LONGEST_LOOK_SECONDS)  # more means that the whole machine was paused
        self._silence = self._silence + waited if beat is not None and beat == self._beat else 0.0
        self._beat, self._looked = beat, now
        if self._silence <= limit:
            return
        if self._hang:
            raise self._hang
        self._hang = RunError(
            f"No trainer rank has moved for cluster.hang_seconds={limit:g}.\n{rank_stacks(job, self._index)}"
        )
        self.shut_down(self._hang)  # ranks that only wait for a hung collector or server then move again
        self._silence = limit - _LAST_CHANCE_SECONDS

    def _start_teacher(self) -> None:
        job, placement = self._job, self._job.placement
        if job.teacher_folder and job.teacher_url:
            top_k, secret = job.recipe.distill.top_k, {SECRET_VARIABLE: job.secret}
            command = vllm_command.teacher_command(
                job.teacher_folder, top_k, placement, job.teacher_url, job.max_length
            )
            own = vllm_command.base_environment(placement, (placement.teacher_gpu,), job.scratch)
            self.children.start("teacher", command, self._environment | own | secret, is_server=True)

    def _start_servers(self) -> None:
        job, placement = self._job, self._job.placement
        if job.endpoints is None or not placement.servers:
            return
        spec = ModelSpec.read(job.model_folder)
        for (name, url), gpus in zip(job.endpoints.servers.items(), placement.servers, strict=True):
            if placement.node_of(gpus[0]) == self._index:
                server, settings = Server(name, url, job.secret), (job.max_length, job.scratch, self._environment)
                self._monitors.append(
                    monitor_server(self.children, server, spec, job.recipe, placement, gpus, *settings)
                )


def _threads(job: Job, node: int) -> str:
    """Processes that work at the same time share the cores: more threads than cores is several times slower."""
    placement = job.placement
    workers = len(placement.ranks_on(node)), sum(placement.node_of(gpu) == node for gpu in placement.server_gpus)
    at_once = sum(workers) if job.recipe.rollout.max_staleness else max(workers)
    return os.environ.get("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // max(1, at_once))))
