"""Finding and wording the failure that came first. When one process of a job fails, the others soon do too."""

import re
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import psutil

from moerl.errors import DoctorStopError, InputError, MoerlError, RunError
from moerl.runs import files
from moerl.runs.directory import RunDirectory
from moerl.runtime.job import Job
from moerl.runtime.reporting import read_failures
from moerl.supervisor.processes import Child, Children

_EXCERPT_LINES, _SHOWN_FRAMES = 30, 14
_TORCHRUN_END_SECONDS = 40  # it waits 30 for ranks that are stuck in a collective with the dead one
# vLLM starts every line of a traceback with its process and logger. Those that it logs as warnings are harmless.
_VLLM_PREFIX = re.compile(r"^\(\w+ pid=\d+\) (?:ERROR [^\]]*\] ?)?", re.MULTILINE)
_TRACEBACK = re.compile(r"^Traceback \(most recent call last\):\n(?:[ \t].*\n|\n)*.*", re.MULTILINE)
_RANK_SIGNAL = re.compile(r"exitcode: -(\d+)\) local_rank: (\d+)")


def first_error(run: RunDirectory, children: Children, elsewhere: Sequence[MoerlError] = ()) -> MoerlError:
    """The error that began the job's failure. `elsewhere` has the errors that the other nodes have reported."""
    if full := files.full_disk(run.path):  # nobody could have recorded that
        return RunError(full)
    failures = read_failures(run)
    if cause := next((failure for failure in failures if failure.origin != "peer"), None):
        if cause.origin == "doctor":
            return DoctorStopError(cause.message)
        message = with_server_log(cause.message, children) if cause.origin == "sampler" else cause.message
        message = f"{cause.process} failed: {message}"
        return InputError(message) if cause.exit_status == InputError.exit_status else RunError(message)

    # Nobody recorded a cause, so it lies with a process that was killed or that is not ours.
    if not children.failed() and not elsewhere:
        for trainer in (child for child in children.values() if child.name.startswith("trainer")):
            with suppress(subprocess.TimeoutExpired):  # only torchrun's last lines name a rank that was killed
                trainer.process.wait(_TORCHRUN_END_SECONDS)
    for child in children.failed():
        if child.name.startswith("trainer") and (killed := _RANK_SIGNAL.search(child.output())):
            return RunError(_killed(f"rank {killed[2]}", int(killed[1])))
        if child.is_server or child.process.returncode < 0:
            return RunError(describe_exit(child))
    if elsewhere:
        return elsewhere[0]
    if failures:
        return RunError(f"{failures[0].process} failed: {failures[0].message}")
    return RunError(describe_exit(children.failed()[0]))


def with_server_log(message: str, children: Children) -> str:
    """Add a server's log to a `SamplerError`'s message, if that begins with the name of one of the job's servers."""
    server = children.get(message.split()[0])
    return f"{message}\nFrom {server.log}:\n{_excerpt(server)}" if server else message


def has_internal_fault(run: RunDirectory) -> bool:
    """Whether the job failed by itself, as opposed to its processes having been ended from outside."""
    origins = {failure.origin for failure in read_failures(run)}
    return bool(files.full_disk(run.path) or origins & {"here", "doctor"})


def describe_exit(child: Child) -> str:
    """Say how a child ended: by which signal, or with which status and log."""
    if (status := child.process.returncode) < 0:
        return _killed(child.name, -status)
    return f"{child.name} exited with status {status}. From {child.log}:\n{_excerpt(child)}"


def rank_stacks(job: Job, node: int) -> str:
    """Have this node's ranks dump their stacks, and return every rank's main thread, with equal stacks shown once."""
    suspended = set()
    for rank in job.placement.ranks_on(node):
        with suppress(OSError, ValueError, psutil.Error):
            process = psutil.Process(int(job.pid_file(rank).read_text()))
            if process.status() == psutil.STATUS_STOPPED:
                suspended.add(rank)
            process.send_signal(signal.SIGUSR2)
            process.resume()
    time.sleep(3 if job.recipe.cluster.nodes > 1 else 1)
    ranks_at = defaultdict(list)
    for rank in range(job.placement.layout.ranks):
        path = RunDirectory(job.recipe.run_dir).stack(rank)
        main_thread = path.read_text().strip().rpartition("\n\n")[2].splitlines()[1:] if path.exists() else []
        frames = "\n".join(main_thread[:_SHOWN_FRAMES]) or "  It did not answer."
        ranks_at[frames].append(f"{rank} (suspended by a signal)" if rank in suspended else str(rank))
    groups = sorted(ranks_at.items(), key=lambda group: len(group[1]))  # the odd one out is the likely cause
    return "\n".join(f"Rank {', '.join(ranks)}, innermost call first:\n{frames}" for frames, ranks in groups)


def _killed(name: str, number: int) -> str:
    hint = " That is usually the kernel, when memory runs out." if number == signal.SIGKILL else ""
    return f"{name} was killed by signal {number}.{hint}"


def _excerpt(child: Child) -> str:
    """The log's first traceback, or else its end."""
    text = _VLLM_PREFIX.sub("", child.output())
    traceback = _TRACEBACK.search(text)
    return "\n".join((traceback[0] if traceback else text).splitlines()[-_EXCERPT_LINES:])
