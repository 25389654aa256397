"""Winding a job up: it does without its sampler from here on, saves its last finished step, and ends.

Any process may call for that, through a file that every node sees. The ranks then stop waiting for the sampler and
discard what it had begun, the supervisors end the servers and the collector, and node 0's reports the cause.
"""

import json
from contextlib import suppress

from moerl.config.job import Job
from moerl.errors import CutShort, GradingError, InputError, MoerlError, RunError, SamplerError

_CAUSE = "cause.json"
_KINDS = {kind.__name__: kind for kind in (InputError, GradingError, SamplerError)}


def wind_up(job: Job, cause: MoerlError | None = None) -> None:
    """Without a `cause`, the job was told to end. Only the first call counts, since later failures follow from it."""
    if job.winding_up.exists():
        return
    if cause is not None:
        with suppress(FileExistsError), (job.scratch / _CAUSE).open("x") as stream:
            json.dump({"kind": type(cause).__name__, "message": str(cause)}, stream)
    job.winding_up.touch()


def cause_of_winding_up(job: Job) -> MoerlError | None:
    try:
        noted = json.loads((job.scratch / _CAUSE).read_bytes())
    except (FileNotFoundError, ValueError):  # a full disk leaves it empty, and is reported as such
        return None
    return _KINDS.get(noted["kind"], RunError)(noted["message"])


def cut_short_if_winding_up(job: Job) -> None:
    if job.winding_up.exists():
        raise CutShort("The job is ending.")
