"""One machine's part of a job: its vLLM servers, its trainer ranks, and on node 0 the collector."""

import os
import sys
import time

from moerl import heartbeat
from moerl.errors import MoerlError, RunError
from moerl.inference import vllm_command
from moerl.inference.vllm_http import Server
from moerl.models.spec import ModelSpec
from moerl.runs.directory import RunDirectory
from moerl.runtime.job import SECRET_VARIABLE, Job, shut_down
from moerl.supervisor.failures import first_error, rank_stacks
from moerl.supervisor.processes import Children, announce_ignored, harmful_variables, interface_variables
from moerl.supervisor.reaper import SHIELD_VARIABLE
from moerl.supervisor.servers import ServerMonitor, monitor_server
from moerl.supervisor.stopping import was_terminated

_LONGEST_POLL_SECONDS = 2.0
_LAST_CHANCE_SECONDS = 5.0


class Node:
    """The processes of a job on one machine. It starts them, restarts dead servers, and notices hung ranks."""

    def __init__(self, job: Job, index: int, address: str, children: Children) -> None:
        """Start the teacher, the servers and the collector, where this node has them."""
        announce_ignored(harmful_variables())
        self._job, self._index, self.children = job, index, children
        self._environment = interface_variables(address) | {"OMP_NUM_THREADS": _threads(job, index)}
        self._trainer_name = f"trainer-{index}" if index else "trainer"
        self._monitors: list[ServerMonitor] = []
        self._last_beat, self._polled_at, self._silence = heartbeat.last_beat(job.heartbeat), time.monotonic(), 0.0
        self._hang: RunError | None = None
        if job.placement.node_of(job.placement.teacher_gpu) == index:
            self._start_teacher()
        self._start_servers()
        if job.endpoints is not None and index == 0:
            environment = job.to_environment() | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            children.start("collector", [sys.executable, "-m", "moerl.collector"], environment)

    def start_trainer(self) -> None:
        """Start this node's ranks under torchrun. A node that only has servers starts nothing."""
        if not (ranks := self._job.placement.ranks_on(self._index)):
            return
        # Both rendezvous go through files, because torch's TCP store listens on every interface.
        torchrun = [
            f"--nproc-per-node={len(ranks)}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={self._job.scratch / self._trainer_name}",
            "--rdzv-conf=store_type=file",
            "--local-addr=127.0.0.1",
            f"--log-dir={self._job.scratch}",  # it would leave an empty folder in TMPDIR
            "--signals-to-handle=SIGINT,SIGHUP,SIGQUIT",  # on TERM it would kill the ranks before they had saved
        ]
        command = [sys.executable, "-m", "torch.distributed.run", *torchrun, "-m", "moerl.tasks.main", str(ranks[0])]
        environment = self._job.to_environment() | self._environment | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        self.children.start(self._trainer_name, command, environment | {SHIELD_VARIABLE: "1"})

    def has_trained(self) -> bool:
        """Whether this node's ranks have all exited with status 0."""
        return self.children[self._trainer_name].process.poll() == 0

    def poll(self) -> None:
        """Check on the processes; call it often.

        If a server cannot be restarted, the collector has ended or the ranks hang, the job shuts down gracefully. This
        raises instead if the ranks have nothing to save, or do not answer the shutdown either.
        """
        job = self._job
        if not job.shutting_down.exists():
            try:
                self._monitor_samplers()
            except MoerlError as error:
                self.shut_down(error)
        if job.shutting_down.exists():
            self._end_samplers()
        self._require_heartbeat()

    def shut_down(self, cause: MoerlError) -> None:
        """Have the job save and end because of `cause`, or raise it if there is nothing to save yet."""
        if not self._job.stepping.exists():
            raise cause
        shut_down(self._job, cause)

    def has_failed(self) -> bool:
        """Whether one of this node's processes has failed in a way that `poll` does not deal with."""
        failed = [child.name for child in self.children.failed()]
        return self._trainer_name in failed if self._job.stepping.exists() else bool(failed)

    def _monitor_samplers(self) -> None:
        """Restart dead servers, and raise if the collector or the teacher has failed."""
        job = self._job
        if not was_terminated(job):  # a terminated job would end before a new server was up
            for monitor in self._monitors:
                monitor.poll(may_start=not job.gpus_taken.exists())
                if monitor.is_starting:
                    heartbeat.touch(job.heartbeat)
        if job.stepping.exists() and self.children.failed() and not self.has_failed():
            raise first_error(RunDirectory(job.recipe.run_dir), self.children)

    def _end_samplers(self) -> None:
        """Stop every process but the trainer, and tell the ranks once all have gone."""
        samplers = [child for child in self.children.values() if child.name != self._trainer_name]
        for child in samplers:
            child.release()
            if self._job.placement.time_shared:  # the trainer waits for their GPUs
                child.kill()
        if all(child.process.poll() is not None for child in samplers):
            self._job.servers_ended(self._index).touch()

    def _require_heartbeat(self) -> None:
        """Shut the job down after `cluster.hang_seconds` without a heartbeat, and raise if the silence goes on."""
        job = self._job
        beat, now, limit = heartbeat.last_beat(job.heartbeat), time.monotonic(), job.recipe.cluster.hang_seconds
        waited = min(now - self._polled_at, _LONGEST_POLL_SECONDS)  # more means that the whole machine was paused
        self._silence = self._silence + waited if beat is not None and beat == self._last_beat else 0.0
        self._last_beat, self._polled_at = beat, now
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
            variables = vllm_command.base_environment(placement, (placement.teacher_gpu,), job.scratch)
            self.children.start("teacher", command, self._environment | variables | secret, is_server=True)

    def _start_servers(self) -> None:
        job, placement, environment = self._job, self._job.placement, self._environment
        if job.endpoints is None or not placement.servers:
            return
        spec, length = ModelSpec.read(job.model_folder), max(job.max_length, job.eval_length)
        for (name, url), gpus in zip(job.endpoints.servers.items(), placement.servers, strict=True):
            if placement.node_of(gpus[0]) == self._index:
                server = Server(name, url, job.secret)
                monitor = monitor_server(
                    self.children, server, spec, job.recipe, placement, gpus, length, job.scratch, environment
                )
                self._monitors.append(monitor)


def _threads(job: Job, node: int) -> str:
    """OMP_NUM_THREADS for the node's processes, unless the user has set it.

    Those that work at the same time share the cores, since more threads than cores is several times slower.
    """
    placement = job.placement
    ranks = len(placement.ranks_on(node))
    server_gpus = sum(placement.node_of(gpu) == node for gpu in placement.server_gpus)
    overlaps = job.recipe.rollout.max_staleness and not placement.time_shared
    at_once = ranks + server_gpus if overlaps else max(ranks, server_gpus)
    return os.environ.get("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // max(1, at_once))))
