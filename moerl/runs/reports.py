"""How a job's processes tell the supervisor what is happening and what went wrong."""

import json
import logging
import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from moerl.errors import MoerlError, PeerLostError, SamplerError
from moerl.runs import files
from moerl.runs.directory import RunDirectory

# What gloo and NCCL say when the rank at the other end has died.
_LOST_RANK = re.compile("closed by peer|reset by peer|Broken pipe|remote process exited")


@dataclass(frozen=True)
class Failure:
    process: str
    time: float
    message: str
    exit_status: int
    origin: Literal["here", "sampler", "peer"] = "here"
    """Where the cause lies. `peer` only echoes another process's death."""


def events_path(run: RunDirectory) -> Path:
    return run.logs / "events.log"


@contextmanager
def reporting(run: RunDirectory, process: str, speaks: bool = True) -> Iterator[None]:
    """Send moerl's log messages to the supervisor if this process `speaks`. On an error, record it and exit."""
    logger = logging.getLogger("moerl")
    logger.handlers = [logging.FileHandler(events_path(run)) if speaks else logging.NullHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    except Exception as error:
        failure = _describe(process, error)
        print(failure.message, file=sys.stderr, flush=True)
        try:
            files.write_json(run.logs / "failures" / f"{process}.json", asdict(failure))
        finally:
            os._exit(failure.exit_status)  # an orderly exit can wait for ever on a broken process group


def read_failures(run: RunDirectory) -> list[Failure]:
    """Earliest first."""
    failures = [Failure(**json.loads(path.read_text())) for path in run.logs.glob("failures/*.json")]
    return sorted(failures, key=lambda failure: failure.time)


def clear_failures(run: RunDirectory) -> None:
    for path in run.logs.glob("failures/*.json"):
        path.unlink()


def _describe(process: str, error: Exception) -> Failure:
    if isinstance(error, MoerlError):
        failure = Failure(process, time.time(), str(error), error.exit_status)
    else:
        failure = Failure(process, time.time(), "".join(traceback.format_exception(error)).rstrip(), 1)
    if isinstance(error, SamplerError):
        return replace(failure, origin="sampler")
    lost_rank = isinstance(error, RuntimeError) and _LOST_RANK.search(str(error))
    return replace(failure, origin="peer") if isinstance(error, PeerLostError) or lost_rank else failure
