"""The life of a job, from its checks to its exit status.

`run_job` is all of `moerl train` and `moerl sft`. Other callers use `supervising`, and run the trainer themselves.
"""

import itertools
import logging
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from moerl import vllm_plugin
from moerl.analysis.comparison import judge_promotion
from moerl.config.loading import dump_recipe
from moerl.config.schema import Recipe
from moerl.errors import InputError, MoerlError, RunError, TerminatedError
from moerl.models.hf_folder import ADAPTER_STEM, TensorFiles
from moerl.planning import placement
from moerl.runs import files
from moerl.runs.directory import RunDirectory
from moerl.runtime import reporting
from moerl.runtime.job import Endpoints, Job, cause_of_shutdown
from moerl.supervisor.cluster import POLL_SECONDS, Cluster, follow, node_index
from moerl.supervisor.display import Display, bottleneck_observer, doctor_observer, split_observer, wandb_observer
from moerl.supervisor.failures import first_error, has_internal_fault
from moerl.supervisor.node import Node
from moerl.supervisor.preflight import PreflightResult, preflight
from moerl.supervisor.processes import Children
from moerl.supervisor.servers import claim_server, secret_from_environment
from moerl.supervisor.stopping import StopSignals, early_end_error, was_terminated
from moerl.tasks import TRAIN, TaskSpec

log = logging.getLogger(__name__)

_REPORT_WAIT_SECONDS = 1.0
_STOPPED_UNSAVED = "Stopped, but the job's other processes ended before they could save. The same command resumes."


@dataclass(frozen=True)
class Supervisor:
    """A running job as node 0 sees it: its processes, the other nodes, the display and the stop signals."""

    job: Job
    run: RunDirectory
    node: Node
    cluster: Cluster
    display: Display
    signals: StopSignals

    def run_trainer(self) -> None:
        """Start this node's trainer ranks, and watch the job until they have ended."""
        self.node.start_trainer()
        self.watch(self.node.has_trained)

    def watch(self, is_done: Callable[[], bool]) -> None:
        """Show progress until `is_done()`. Raises the first real error if the ranks cannot end in order."""
        while not is_done():
            self.signals.pass_on()
            self.node.poll()
            if self._has_failed():
                # The cause may still be writing its report, or another node may be about to send one.
                time.sleep(_REPORT_WAIT_SECONDS * (3 if self.job.recipe.cluster.nodes > 1 else 1))
                raise self._error()
            if not was_terminated(self.job):  # the terminal or `tee` may have ended too, and a write would end us
                self.display.refresh()
            time.sleep(POLL_SECONDS)

    def _has_failed(self) -> bool:
        """Whether the job must end at once, without saving.

        Once the ranks have steps to save, only the loss of a rank counts. Any other loss shuts the job down gracefully.
        """
        failed = [failure.process for failure in reporting.read_failures(self.run)]
        errors = self.cluster.errors()
        if not self.job.stepping.exists():
            return self.node.has_failed() or bool(failed or errors)
        for node, error in errors.items():
            if self.job.placement.ranks_on(node):
                return True
            self.node.shut_down(error)
        return self.node.has_failed() or any(process.startswith("rank") for process in failed)

    def _error(self) -> MoerlError:
        """The error to show the user for a job that has failed."""
        self.signals.pass_on()
        if was_terminated(self.job) and self.node.children.failed() and not has_internal_fault(self.run):
            return TerminatedError(_STOPPED_UNSAVED)
        error = first_error(self.run, self.node.children, list(self.cluster.errors().values()))
        cause = cause_of_shutdown(self.job)
        return type(error)(f"{cause}\nThen, while the job was ending: {error}") if cause else error


def run_job(recipe: Recipe, task: TaskSpec = TRAIN) -> None:
    """Run this node's part of the job to its end. Node 0 supervises, and any other follows it."""
    if index := node_index(recipe):
        follow(recipe, index)
        return
    with supervising(recipe, task=task) as supervisor:
        if supervisor is not None:
            supervisor.run_trainer()


@contextmanager
def supervising(
    recipe: Recipe, launched_ranks: int | None = None, task: TaskSpec = TRAIN
) -> Iterator[Supervisor | None]:
    """Check the job, lock its run directory, and run every process but the trainer ranks, which the caller starts.

    Yields None if the run has finished already. `launched_ranks` counts the ranks of a user's own torchrun.
    """
    run, signals = RunDirectory(recipe.run_dir), StopSignals()
    with ExitStack() as stack:
        stack.enter_context(signals.listening())
        scratch = _open_scratch(recipe, stack)
        cluster = stack.enter_context(Cluster(recipe))
        if existed := run.manifest.exists():
            stack.enter_context(run.locked())
        cluster.gather()  # first, so that the other nodes hear of bad input
        checked = preflight(recipe, scratch, task, launched_ranks)
        recipe = checked.recipe
        if task.engine(recipe) == "vllm":
            for url in recipe.rollout.servers:
                stack.enter_context(claim_server(url))
        if not existed:  # bad input leaves no folder behind
            stack.enter_context(run.locked())
            if run.manifest.exists():
                raise InputError(f"run_dir: another job has just used {run.path}. Try again, or choose another.")
        if run.has_finished(recipe):
            _require_readable_export(run, recipe)
            log.info(f"This run has finished its {recipe.train.steps} steps. {run.describe_exports()}")
            _judge_promotion(run, recipe, task)
            yield None
            return

        _open_run(run, recipe, checked)
        job = _describe_job(recipe, task, checked, scratch, cluster)
        signals.job = job if task.keeps_run else None
        job.save()
        display = _open_display(run, job, task, checked, stack)
        vllm_plugin.advertise(scratch)
        cluster.announce(job)
        children = stack.enter_context(Children(run.logs, stack.enter_context(files.holding_lock(run.logs))))
        yield Supervisor(job, run, Node(job, 0, cluster.address, children), cluster, display, signals)
        signals.pass_on()
        _require_finished(run, job, task, children)
    if task.keeps_run:
        log.info(f"Done. {run.describe_exports()}")
        _judge_promotion(run, recipe, task)


@contextmanager
def supervising_temporary_run(recipe: Recipe, task: TaskSpec) -> Iterator[Supervisor]:
    """Like `supervising`, on one node, in a temporary run directory that is removed unless the job fails."""
    if recipe.cluster.nodes > 1:
        raise InputError(f"`moerl {task.name}` runs on one node. Set cluster.nodes=1.")
    folder, keep_logs = Path(tempfile.mkdtemp(prefix=f"moerl-{task.name}-")), False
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


def _open_scratch(recipe: Recipe, stack: ExitStack) -> Path:
    """Make the job's scratch folder. It goes beside the run directory if other machines may have to see it."""
    if recipe.cluster.nodes == 1 and not recipe.rollout.servers:
        return stack.enter_context(files.scratch_folder())
    parent = Path(recipe.run_dir).resolve().parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return stack.enter_context(files.scratch_folder(parent, ".moerl-"))
    except OSError as error:
        raise InputError(f"run_dir: cannot write in {parent}: {error.strerror}.") from None


def _require_readable_export(run: RunDirectory, recipe: Recipe) -> None:
    folder = run.result(recipe)
    try:
        TensorFiles(folder, "model" if recipe.export.merged else ADAPTER_STEM)
    except InputError:
        has_source = recipe.train.steps in run.checkpoint_steps()
        cure = "Move that folder away, and the same command exports them again." if has_source else "Restore them."
        raise InputError(f"This run has finished, but the weights in {folder} are damaged. {cure}") from None


def _open_run(run: RunDirectory, recipe: Recipe, checked: PreflightResult) -> None:
    """Rewind the run directory to the checkpoint that the job resumes from, and write its manifest and recipe."""
    run.rewind(checked.resumes_after)
    files.write_json(run.manifest, checked.manifest)  # before any other file: it marks the folder as a run
    files.write_text(run.config, dump_recipe(recipe))
    run.logs.mkdir(exist_ok=True)
    reporting.clear_failures(run)


def _describe_job(recipe: Recipe, task: TaskSpec, checked: PreflightResult, scratch: Path, cluster: Cluster) -> Job:
    """Choose the job's addresses and secret, and gather all that its processes are told."""
    placed, attached = checked.placement, recipe.rollout.servers
    # The collector, the teacher and each server listen on the node of these GPUs.
    gpus = [0, placed.teacher_gpu, *(server_gpus[0] for server_gpus in placed.servers)]
    collector, *listeners = cluster.free_endpoints(list(map(placed.node_of, gpus)))
    teacher_url, *urls = (f"http://{address}:{port}" for address, port in listeners)
    names = ["vllm"] if len(urls) == 1 else [f"vllm-{index}" for index in range(len(urls))]
    endpoints = Endpoints(
        servers=dict(zip(attached or names, attached or urls, strict=True)),
        # An abstract Unix socket: no file to clean up, and no limit from a long temporary path.
        collector=collector if recipe.cluster.nodes > 1 else f"\0moerl-{secrets.token_hex(8)}",
    )
    has_vllm = task.engine(recipe) == "vllm"
    return Job(
        task=task.name,
        recipe=recipe,
        placement=placed,
        model_folder=checked.spec.folder,
        data=checked.prepared.dataset.save(scratch / "dataset"),
        max_length=checked.prepared.max_length,
        eval_length=checked.prepared.eval_length,
        created=checked.created,
        scratch=scratch,
        secret=secret_from_environment() if attached and has_vllm else secrets.token_hex(32),
        endpoints=endpoints if has_vllm else None,
        teacher_folder=checked.teacher.folder if checked.teacher else None,
        teacher_url=teacher_url if checked.teacher else None,
        stop_ids=checked.renderer.stop_ids,
    )


def _open_display(run: RunDirectory, job: Job, task: TaskSpec, checked: PreflightResult, stack: ExitStack) -> Display:
    """Say how the job is placed, and start the progress display with the task's observers."""
    recipe = job.recipe
    placed = placement.describe(job.placement, task.engine(recipe))
    if task.keeps_run:
        for line in checked.describe_data():
            log.info(line)
        placed += f" Logs are in {run.logs}."
    log.info(placed if task.builds_trainer else f"Evaluating {recipe.model.path} with {recipe.rollout.engine}.")
    observers = []
    if task.is_rl:
        prompt_tokens = fmean(itertools.chain.from_iterable(source.lengths for source in checked.prepared.train))
        split = split_observer(recipe, checked.work, checked.plan, prompt_tokens)
        observers += [split, bottleneck_observer(job, checked.spec.arch), doctor_observer(run, recipe)]
    if task.keeps_run and recipe.wandb.project:
        observers.append(stack.enter_context(wandb_observer(run, recipe)))
    steps = recipe.train.steps if task.keeps_run else None
    return stack.enter_context(Display(run, checked.resumes_after or 0, steps, observers, recipe.evaluates_in))


def _require_finished(run: RunDirectory, job: Job, task: TaskSpec, children: Children) -> None:
    """Raise if the ranks, which have ended in order, did so before the run's last step."""
    saved, cause = run.saved_progress(), cause_of_shutdown(job)
    if task.keeps_run and not run.has_finished(job.recipe) and (saved or job.shutting_down.exists()):
        raise early_end_error(job, saved.step if saved else None, children)
    if cause and not was_terminated(job):
        log.warning(f"The last step was finished in spite of this: {cause}")


def _judge_promotion(run: RunDirectory, recipe: Recipe, task: TaskSpec) -> None:
    """Record and show the promotion verdict, if the recipe asks for one."""
    if task.is_rl and recipe.promotion.validation:
        verdict = judge_promotion(run, recipe.promotion)
        files.write_json(run.promotion, asdict(verdict))
        log.info(verdict)
