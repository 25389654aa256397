"""Submitting a job through nemo-run, locally, in Docker or under Slurm.

Each node gets a single task, its supervisor, because nemo-run's tasks do not stop each other.
"""

import dataclasses
import difflib
import getpass
import io
import logging
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, Literal

from moerl.config.loading import load_recipe
from moerl.config.schema import Recipe
from moerl.errors import InputError, RunError, StoppedError, TerminatedError
from moerl.launchers import lifeline

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "starlette.middleware.wsgi is deprecated")  # from a dependency of a dependency
    import nemo_run

log = logging.getLogger(__name__)
for _client in ("httpx", "httpx2"):  # nemo-run sends every library's INFO to stdout, and these log each hub request
    logging.getLogger(_client).setLevel(logging.WARNING)

ExecutorName = Literal["local", "docker", "slurm"]

_STATUS_FILE = "exit_status"
_CPUS_PER_GPU = 8
_MEMORY_OPTIONS = {"mem", "mem_per_cpu", "mem_per_gpu"}
_FIXED_OPTIONS = {"nodes", "ntasks_per_node", "packager", "tunnel", "launcher"}
"""Fields of an executor that the user may not set."""


@dataclasses.dataclass(frozen=True)
class Task:
    """One job for nemo-run: its recipe, the shell script that runs it, and its executor."""

    recipe: Recipe
    script: str
    executor: Any

    def add_to(self, experiment: Any) -> None:
        name = "".join(letter if letter.isalnum() else "-" for letter in Path(self.recipe.run_dir).name)
        experiment.add(nemo_run.Script(inline=self.script), self.executor, name=f"moerl-{name}", tail_logs=True)


def train_task(recipe: str, overrides: Sequence[str], executor: ExecutorName = "local", **options: Any) -> Task:
    """Build the task that runs `moerl train` in this folder. `options` are fields of nemo-run's executor."""
    resolved = load_recipe(recipe, overrides)
    if resolved.cluster.nodes > 1 and executor != "slurm":
        raise InputError(f"--executor {executor} has one node. Use slurm, or run `moerl train` on each node.")
    kind, settings = {"local": _local, "docker": _docker, "slurm": _slurm}[executor](resolved, options)
    _apply_options(executor, kind, settings, options)
    if executor == "slurm":
        _require_time_before_signal(str(settings["time"]), str(settings["signal"]))
        if _MEMORY_OPTIONS.isdisjoint(settings):
            settings["mem"] = _slurm_memory(resolved, settings)

    python = "python" if settings.get("container_image") else shlex.quote(sys.executable)
    attached = f"{python} -m {lifeline.__name__} " if executor == "docker" else ""
    script = (
        f'status="$(dirname "$(realpath "$0")")/{_STATUS_FILE}"\n'
        f"export HF_HOME={shlex.quote(str(_hub_home()))}\n"
        f"cd {shlex.quote(str(Path.cwd()))} || exit\n"
        f'exec {attached}{python} -m moerl.cli.nemo_task "$status" train {shlex.join([recipe, *overrides])}\n'
    )
    return Task(resolved, script, kind(**settings))


def submit(tasks: Iterable[Task], title: str = "moerl") -> None:
    """Run the tasks as one experiment, and wait. Raises the kind of error that the first failed job did.

    Slurm gets them all at once; elsewhere they run in order.
    """
    tasks = list(tasks)
    if len({Path(task.recipe.run_dir).resolve() for task in tasks}) < len(tasks):
        raise InputError("Each task of an experiment needs its own run_dir.")
    kinds = {type(task.executor) for task in tasks}
    if nemo_run.SlurmExecutor in kinds:
        _require_slurm()
    _hub_home().mkdir(parents=True, exist_ok=True)  # it may be mounted
    lifelines = lifeline.Lifelines()
    with ExitStack() as stack:
        if nemo_run.DockerExecutor in kinds:
            is_rootless = "name=rootless" in _docker_info().get("SecurityOptions", ())
            _container_home().mkdir(parents=True, exist_ok=True)  # or Docker would make it, as root
            stack.enter_context(lifelines)
            tasks = [_attached(task, lifelines, is_rootless) for task in tasks]
        stack.enter_context(_without_stdin())
        experiment = stack.enter_context(nemo_run.Experiment(title, enable_goodbye_message=False))
        for task in tasks:
            Path(task.recipe.run_dir).resolve().parent.mkdir(parents=True, exist_ok=True)
            task.add_to(experiment)
        experiment.run(sequential=kinds != {nemo_run.SlurmExecutor}, tail_logs=True)

    # nemo-run itself ends with status 0 after a failed task.
    failed = [job for job in experiment.jobs if job.state.name != "SUCCEEDED"]
    if failed:
        lines = (f"The task '{job.id}' ended as {job.state.name}. Its logs: {job.executor.job_dir}" for job in failed)
        recorded = Path(failed[0].executor.job_dir, "scripts", _STATUS_FILE)
        status = recorded.read_text() if recorded.exists() else None
        by_status = {str(kind.exit_status): kind for kind in (InputError, StoppedError, TerminatedError)}
        if status is None and lifelines.were_cut:  # before the job began
            raise TerminatedError("\n".join(lines))
        raise by_status.get(status or "", RunError)("\n".join(lines))


def describe(task: Task) -> str:
    """What would be run, as shell text."""
    if isinstance(task.executor, nemo_run.DockerExecutor):
        return f"# In the image {task.executor.container_image}, with {', '.join(task.executor.volumes)}\n{task.script}"
    if not isinstance(task.executor, nemo_run.SlurmExecutor):
        return task.script
    with tempfile.TemporaryDirectory(prefix="moerl-") as folder, redirect_stdout(sys.stderr), _without_stdin():
        task.executor.tunnel = nemo_run.LocalTunnel(job_dir=f"{folder}/experiments")
        with nemo_run.Experiment("moerl", base_dir=folder, clean_mode=True) as experiment:
            task.add_to(experiment)
            experiment.dryrun(log=False, delete_exp_dir=False)
        batch = next(Path(folder).rglob("*_sbatch.sh")).read_text()
    commented = "".join(f"#   {line}\n" for line in task.script.splitlines())
    return f"{batch}\n# The script that srun runs on each node:\n{commented}"


def _apply_options(executor: str, kind: Any, settings: dict[str, Any], options: dict[str, Any]) -> None:
    """Merge the user's options into moerl's `settings`. A list or a mapping is extended, and not replaced."""
    known = sorted({field.name for field in dataclasses.fields(kind) if field.init} - _FIXED_OPTIONS)
    for key, value in options.items():
        if key not in known:
            choices = ", ".join(difflib.get_close_matches(key, known) or known)
            raise InputError(f"The {executor} executor has no option '{key}' to set. Try: {choices}.")
        if isinstance(settings.get(key), list) and not isinstance(value, list):
            raise InputError(f"The option '{key}' takes a list, such as '{key}=[{value}]'.")
        if isinstance(settings.get(key), dict) and not isinstance(value, dict):
            raise InputError(f"The option '{key}' takes a mapping, such as '{key}={{NAME: VALUE}}'.")
        if isinstance(settings.get(key), list):
            settings[key] += value
        elif isinstance(settings.get(key), dict):
            settings[key] |= value
        else:
            settings[key] = value


@contextmanager
def _without_stdin() -> Iterator[None]:
    """Hide stdin, which nemo-run's shell commands would swallow, and with it the rest of a `while read` loop."""
    kept, sys.stdin = sys.stdin, io.StringIO()
    try:
        yield
    finally:
        sys.stdin = kept


def _local(recipe: Recipe, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The local executor's class, and moerl's settings for it."""
    return nemo_run.LocalExecutor, {}


def _docker(recipe: Recipe, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The Docker executor's class, and moerl's settings for it."""
    home = _container_home()
    return nemo_run.DockerExecutor, {
        "container_image": "moerl",
        "num_gpus": recipe.cluster.max_gpus or -1,
        "ipc_mode": "host",  # NCCL and CUDA IPC need more shared memory than Docker's 64 MB
        "volumes": _mounts(recipe, home),
        # Triton and vLLM keep what they compile under HOME. USER is for a user whom the image does not know.
        "env_vars": {"HOME": str(home), "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor"), "USER": _user_name()},
        "additional_kwargs": {},
        "packager": nemo_run.Packager(),  # the default insists on a git repository
    }


def _attached(task: Task, lifelines: lifeline.Lifelines, is_rootless: bool) -> Task:
    """Make a Docker task run as this user and on a lifeline. Any other task is returned as it is."""
    if not isinstance(executor := task.executor, nemo_run.DockerExecutor):
        return task
    # Under a rootless engine the container's root is this user, and any other could not write here.
    user = {} if is_rootless else {"user": f"{os.getuid()}:{os.getgid()}", "group_add": list(map(str, os.getgroups()))}
    pipe = lifelines.add()
    changes = {
        "volumes": [*executor.volumes, f"{pipe.parent}:{pipe.parent}"],
        "env_vars": executor.env_vars | {lifeline.VARIABLE: str(pipe)},
        "additional_kwargs": user | {"entrypoint": lifeline.ENTRYPOINT} | executor.additional_kwargs,
    }
    return dataclasses.replace(task, executor=dataclasses.replace(executor, **changes))


def _slurm(recipe: Recipe, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The Slurm executor's class, and moerl's settings for it."""
    most = recipe.cluster.max_gpus
    default_gpus = None if "gpu" in str(options.get("gres")) else most
    gpus = options.pop("gpus_per_node", default_gpus) or None
    if not isinstance(gpus, int | None):
        raise InputError("The option 'gpus_per_node' takes a number. Choose a kind of GPU with 'constraint'.")
    if gpus and most and gpus > most:
        log.warning(f"The job asks for {gpus} GPUs on each node, but cluster.max_gpus={most} leaves the others idle.")
    cpus = options.get("cpus_per_task", _CPUS_PER_GPU * gpus if gpus else None)
    srun_args = ["--kill-on-bad-exit=0"]  # the supervisors end each other, and Slurm's kill would replace their status
    if cpus:
        srun_args.append(f"--cpus-per-task={cpus}")
    requeue = f"""trap '[ $? != {StoppedError.exit_status} ] || scontrol requeue "$SLURM_JOB_ID"' EXIT"""
    return nemo_run.SlurmExecutor, {
        "account": None,
        "job_name_prefix": "nemo.",
        "time": None,  # the partition's own, instead of nemo-run's ten minutes
        "nodes": recipe.cluster.nodes,
        "gpus_per_node": gpus,
        "cpus_per_task": cpus,
        "signal": "USR1@600",
        "setup_lines": "\n".join(filter(None, [requeue, options.pop("setup_lines", None)])),
        "srun_args": srun_args,
        "container_mounts": _mounts(recipe) if options.get("container_image") else [],
        "packager": nemo_run.Packager(),
        "poll_estimated_start_time": False,
    }


def _slurm_memory(recipe: Recipe, settings: dict[str, Any]) -> str | None:
    """The RAM to ask for on each node, from the plan. Under a site's smaller default the kernel would kill the job."""
    advice = "so the job gets the cluster's default, which may be too little. Choose with -o mem=SIZE"
    if not settings["gpus_per_node"] and (settings.get("gres") or settings.get("gpus_per_task")):
        log.warning(f"Without gpus_per_node there is no plan of the job's memory, {advice}.")
        return None
    try:
        return f"{math.ceil(_planned_host_bytes(recipe, settings['gpus_per_node'] or 0) / 2**30)}G"
    except InputError as error:
        if not settings.get("container_image"):  # an image has files that this machine may lack
            raise
        log.warning(f"The job's memory cannot be planned here, {advice}. The plan said: {error}")
        return None


def _planned_host_bytes(recipe: Recipe, gpus: int) -> float:
    from moerl.planning.plan import H100_BYTES, Machine, make_plan  # these import torch
    from moerl.planning.search import workload_of

    usual, node = workload_of(recipe), Machine(gpus, H100_BYTES, host_bytes=2**50)
    # The job plans again with its data's real lengths, and must then find room under Slurm's limit.
    most = min(recipe.train.max_tokens_per_microbatch + 1, usual.spec.arch.max_positions)
    works = usual, dataclasses.replace(usual, max_length=most)
    return max(make_plan(recipe, work, node).peak_bytes(on_gpu=False) for work in works)


def _require_time_before_signal(limit: str, signal: str) -> None:
    """Refuse a time limit within the signal's lead: the job would stop as it started, and requeue itself for ever."""
    clock, lead = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit), re.search(r"@(\d+)$", signal)
    if not clock and limit.upper() not in ("NONE", "UNLIMITED", "INFINITE"):
        raise InputError(f"Slurm cannot read time={limit}. Give minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS.")
    if clock and lead:
        parts = list(map(int, clock[2].split(":")))
        units = (3600, 60, 1) if clock[1] or len(parts) == 3 else (60, 1)
        seconds = 86400 * int(clock[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
        if 0 < seconds <= int(lead[1]):
            raise InputError(
                f"time={limit} leaves no time to train: signal={signal} stops the job {lead[1]} seconds before its "
                "limit. Ask for more time, or for a later signal, such as -o signal=USR1@60."
            )


def _cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()


def _hub_home() -> Path:
    return Path(os.environ.get("HF_HOME", _cache_home() / "huggingface")).expanduser()


def _container_home() -> Path:
    return _cache_home() / "moerl/docker"


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # this machine does not know the user either
        return str(os.getuid())


def _mounts(recipe: Recipe, *others: Path) -> list[str]:
    """The folders that a container needs, each mounted at its own path, so that the recipe means the same inside."""
    folders = {Path.cwd(), Path(recipe.run_dir).resolve().parent, _hub_home(), *others}
    return [f"{folder}:{folder}" for folder in sorted(folders) if folders.isdisjoint(folder.parents)]


def _require_slurm() -> None:
    if not (shutil.which("sbatch") and shutil.which("sacct")):
        raise InputError("Slurm's sbatch and sacct are not on this machine. Launch from the cluster's login node.")
    if (asked := subprocess.run(["sacct", "--noheader"], capture_output=True, text=True)).returncode:
        raise InputError(f"nemo-run follows a job through sacct, which fails here: {asked.stderr.strip()}")


def _docker_info() -> dict[str, Any]:
    import docker

    try:
        with closing(docker.from_env()) as client:
            return client.info()
    except docker.errors.DockerException as error:
        raise InputError(f"Docker does not answer on this machine ({error}). Start it, or use `moerl train`.") from None
