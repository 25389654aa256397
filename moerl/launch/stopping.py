"""The signals that ask a job to finish its step, save and end."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from moerl.config.job import Job
from moerl.errors import MoerlError, StoppedError, TerminatedError
from moerl.runs import files

log = logging.getLogger(__name__)


class StopSignals:
    """Handlers only take note. The supervisor's loop passes that on, through a file that every node sees."""

    def __init__(self, job: Job | None = None) -> None:
        self.job = job
        self._received: int | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Only a program's main thread can have handlers."""
        numbers = (signal.SIGUSR1, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def pass_on(self) -> None:
        if self._received and self.job:
            received, self._received = self._received, None
            if not was_terminated(self.job):
                files.write_text(self.job.stop_request, str(received))
                log.info("Stopping after this step, once it is saved. Ctrl-C stops at once.")

    def _note(self, number: int, frame: object) -> None:
        if number == signal.SIGTERM and not (self.job and self.job.stepping.exists()):
            sys.exit(TerminatedError.exit_status)  # there is nothing new to save
        self._received = int(number)


def was_terminated(job: Job) -> bool:
    return job.stop_request.exists() and job.stop_request.read_text() == str(int(signal.SIGTERM))


def stopped(job: Job, step: int) -> MoerlError:
    kind = TerminatedError if was_terminated(job) else StoppedError
    return kind(f"Stopped as asked, and saved step {step}. The same command resumes.")
