"""One command that starts, watches and stops a job's processes, and owns its exit status."""

import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from moerl.config.job import Endpoints, Job, Task
from moerl.config.loading import dump_recipe
from moerl.config.schema import Recipe
from moerl.errors import RunError
from moerl.launch.diagnosis import first_error
from moerl.launch.display import Display
from moerl.launch.preflight import Checked, engine_of, preflight
from moerl.launch.processes import Children
from moerl.planning import placement
from moerl.rollout import vllm_server
from moerl.runs import files, reports
from moerl.runs.directory import RunDirectory

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_LAST_WORDS_SECONDS = 1.0


@dataclass(frozen=True)
class Supervisor:
    job: Job
    run: RunDirectory
    children: Children
    display: Display
    scratch: Path
    checked: Checked

    def run_trainer(self) -> None:
        # Both rendezvous go through files, because torch's TCP store listens on every interface.
        torchrun = [
            f"--nproc-per-node={self.job.placement.layout.ranks}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={self.scratch / 'agents'}",
            "--rdzv-conf=store_type=file",
            "--local-addr=127.0.0.1",
        ]
        rank = ["-m", "moerl.training.rank", str(self.scratch / "ranks")]
        environment = self.job.to_environment() | _threads(self.job) | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        self.children.start("trainer", [sys.executable, "-m", "torch.distributed.run", *torchrun, *rank], environment)
        self.watch(lambda: self.children["trainer"].process.poll() == 0)

    def watch(self, is_done: Callable[[], bool]) -> None:
        """Show progress until `is_done()`. Raises the first real error if a process fails before that."""
        while not is_done():
            if self.children.failed() or reports.read_failures(self.run):
                time.sleep(_LAST_WORDS_SECONDS)  # the cause may still be writing its report
                raise first_error(self.run, self.children)
            self.display.refresh()
            time.sleep(_POLL_SECONDS)


def train(recipe: Recipe, task: Task = "train") -> None:
    with supervising(recipe, task=task) as supervisor:
        if supervisor is not None:
            supervisor.run_trainer()


@contextmanager
def supervising(recipe: Recipe, launched_ranks: int | None = None, task: Task = "train") -> Iterator[Supervisor | None]:
    """Check the job, take its run directory, and run all of it but the trainer. None if it has finished already."""
    run = RunDirectory(recipe.run_dir)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moerl-")))
        existed = run.path.is_dir()
        if existed:
            stack.enter_context(run.locked())
        checked = preflight(recipe, scratch, task, launched_ranks)
        if not existed:  # bad input leaves no folder behind
            stack.enter_context(run.locked())
        if run.exported_step() == recipe.train.steps:
            log.info(f"This run has finished its {recipe.train.steps} steps. The model is in {run.model}.")
            yield None
            return

        _open_run(run, recipe, checked)
        is_kept, engine, teacher_port = task in ("train", "sft"), engine_of(recipe, task), free_port()
        job = Job(
            task=task,
            recipe=recipe,
            placement=checked.placement,
            model_folder=checked.spec.folder,
            data=checked.intake.dataset.save(scratch / "dataset"),
            created=checked.created,
            endpoints=_endpoints() if engine == "vllm" else None,
            teacher_url=f"http://127.0.0.1:{teacher_port}" if checked.teacher else None,
        )
        logs = f" Logs are in {run.logs}." if is_kept else ""
        log.info(placement.describe(job.placement, engine) + logs)
        saved = run.saved_progress()
        steps = recipe.train.steps if is_kept else None
        display = stack.enter_context(Display(run, saved.step if saved else 0, steps))
        children = stack.enter_context(Children(run.logs))
        max_length = checked.intake.max_length
        if checked.teacher:
            top_k = recipe.distill.top_k
            command = vllm_server.teacher_command(checked.teacher, top_k, job.placement, teacher_port, max_length)
            environment = vllm_server.server_environment(job.placement, scratch, is_teacher=True) | _threads(job)
            children.start("teacher", command, environment, is_server=True)
        if job.endpoints is not None:
            port = job.endpoints.vllm_port
            command = vllm_server.server_command(checked.spec, recipe, job.placement, port, max_length)
            environment = vllm_server.server_environment(job.placement, scratch) | _threads(job)
            children.start("vllm", command, environment, is_server=True)
            collector = job.to_environment() | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            children.start("collector", [sys.executable, "-m", "moerl.training.collector_process"], collector)
        yield Supervisor(job, run, children, display, scratch, checked)
    if is_kept:
        log.info(f"Done. The model is in {run.model}.")


@contextmanager
def supervising_aside(recipe: Recipe, task: Task) -> Iterator[Supervisor]:
    """The recipe's processes and layout, in a run directory that is then removed."""
    folder, keep_logs = Path(tempfile.mkdtemp(prefix=f"moerl-{task}-")), False
    try:
        with supervising(recipe.model_copy(update={"run_dir": str(folder)}), task=task) as supervisor:
            assert supervisor is not None
            yield supervisor
    except RunError:
        keep_logs = True  # its message may point into them
        raise
    finally:
        if not keep_logs:
            shutil.rmtree(folder)


def _open_run(run: RunDirectory, recipe: Recipe, checked: Checked) -> None:
    files.write_json(run.manifest, checked.manifest)  # first: it marks the folder as a run
    files.write_text(run.config, dump_recipe(recipe))
    run.logs.mkdir(exist_ok=True)
    reports.clear_failures(run)
    run.rewind()


def _endpoints() -> Endpoints:
    # An abstract Unix socket: no file to clean up, and no limit from a long temporary path.
    return Endpoints(
        vllm_port=free_port(), collector_socket=f"\0moerl-{secrets.token_hex(8)}", collector_key=secrets.token_hex(16)
    )


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _threads(job: Job) -> dict[str, str]:
    """Ranks share the cores. vLLM gets as many as one rank: more threads than cores is several times slower."""
    share = max(1, len(os.sched_getaffinity(0)) // job.placement.layout.ranks)
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(share))}
