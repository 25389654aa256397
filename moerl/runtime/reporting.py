"""How a job's processes report their messages and failures to the supervisor, and a command to its user."""

import errno
import json
import logging
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from threading import Event
from typing import Literal

from moerl.config.redaction import redact
from moerl.errors import DoctorStopError, InputError, MoerlError, PeerLostError, RunError, SamplerError, StoppedError
from moerl.runs import files
from moerl.runs.directory import RunDirectory

# What gloo and NCCL say when the rank at the other end has died.
_LOST_RANK = re.compile("closed by peer|reset by peer|Broken pipe|remote process exited")
# torchrun ends a job as soon as a rank exits. An echo waits, so that the supervisor can show the cause first.
_ECHO_DELAY_SECONDS = 5
_UNUSABLE_PATH = (errno.EACCES, errno.EROFS, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.ELOOP)


@dataclass(frozen=True)
class Failure:
    """The record that a failed process leaves in the run's logs, for the supervisor."""

    process: str
    time: float
    message: str
    exit_status: int
    origin: Literal["here", "sampler", "peer", "doctor"] = "here"
    """Where the cause lies. `peer` only echoes another process's death, and `doctor` is a deliberate stop."""


def events_path(run: RunDirectory) -> Path:
    """The file of log messages that the supervisor relays to the user."""
    return run.logs / "events.log"


@contextmanager
def reporting(run: RunDirectory, process: str, relays_logs: bool = True, ended: Event | None = None) -> Iterator[None]:
    """Send moerl's log messages to the supervisor if this process `relays_logs`. On an error, record it and exit.

    An error that only echoes another process's first waits a little, or until `ended` is set.
    """
    try:
        with _logging_to(logging.FileHandler(events_path(run)) if relays_logs else logging.NullHandler()):
            yield
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:  # torch's CheckpointException is not an Exception
        failure = _describe(process, error)
        with suppress(OSError):  # the disk may be full; the message is printed too
            files.write_json(run.logs / "failures" / f"{process}.json", asdict(failure))
        if failure.origin == "peer":
            (ended or Event()).wait(_ECHO_DELAY_SECONDS)
        with suppress(OSError):
            print(f"error: {failure.message}", file=sys.stderr, flush=True)
        os._exit(failure.exit_status)  # an orderly exit can wait for ever on a broken process group


@contextmanager
def user_facing() -> Iterator[None]:
    """Show moerl's messages, and turn its errors into one message and an exit status."""
    for stop in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that children are stopped and scratch files removed
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, lambda number, frame: sys.exit(128 + number))
    try:
        with _logging_to(logging.StreamHandler()):
            yield
    except MoerlError as error:
        print(error if isinstance(error, StoppedError) else f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _UNUSABLE_PATH and error.filename:
            print(f"error: cannot use {error.filename}: {error.strerror}.", file=sys.stderr)
            sys.exit(InputError.exit_status)
        if lack := files.lack_of_room(error):
            print(f"error: {lack}", file=sys.stderr)
            sys.exit(RunError.exit_status)
        raise


def read_failures(run: RunDirectory) -> list[Failure]:
    """The failures that the job's processes have recorded, earliest first."""
    failures = [Failure(**json.loads(path.read_text())) for path in run.logs.glob("failures/*.json")]
    return sorted(failures, key=lambda failure: failure.time)


def clear_failures(run: RunDirectory) -> None:
    for path in run.logs.glob("failures/*.json"):
        path.unlink()


def as_moerl_error(error: BaseException) -> MoerlError:
    """Any error as the `MoerlError` that the user is to see, fit to be sent to another process."""
    if isinstance(error, MoerlError):
        return type(error)(str(error))  # its traceback would keep its frames' tensors alive
    return RunError(files.lack_of_room(error) or redact("".join(traceback.format_exception(error)).rstrip()))


@contextmanager
def _logging_to(handler: logging.Handler) -> Iterator[None]:
    """Send moerl's log messages to `handler` and nowhere else."""
    logger = logging.getLogger("moerl")
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before
        handler.close()


def _describe(process: str, error: BaseException) -> Failure:
    shown = as_moerl_error(error)
    failure = Failure(process, time.time(), str(shown), shown.exit_status)
    if isinstance(error, DoctorStopError):
        return replace(failure, origin="doctor")
    if isinstance(error, SamplerError):
        return replace(failure, origin="sampler")
    lost_rank = isinstance(error, RuntimeError) and _LOST_RANK.search(str(error))
    return replace(failure, origin="peer") if isinstance(error, PeerLostError) or lost_rank else failure
