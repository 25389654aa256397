"""The signals that ask a job to save and end, and what the command then says."""

import logging
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from moerl.errors import MoerlError, SamplerError, StoppedError, TerminatedError
from moerl.runs import files
from moerl.runtime.job import Job, cause_of_shutdown, shut_down
from moerl.supervisor.failures import with_server_log
from moerl.supervisor.processes import Children

log = logging.getLogger(__name__)

_TERM = int(signal.SIGTERM)
# KILL follows TERM after 10 seconds under Docker and 30 under Slurm, and sampling may take far longer.
_GRACE_SECONDS = 3


class StopSignals:
    """The handlers of USR1, TERM, HUP and INT, which ask a job to save and end.

    A handler only takes note. The supervisor's loop passes that on, through a file that every node sees.
    """

    def __init__(self, job: Job | None = None) -> None:
        self.job = job
        self._received: int | None = None
        self._deadline, self._was_asked = math.inf, False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Install the handlers for this context. Off the main thread, which alone can have them, it does nothing."""
        numbers = [signal.SIGUSR1, signal.SIGTERM]
        # nohup ignores the first, and a shell's background job the second.
        numbers += [number for number in (signal.SIGHUP, signal.SIGINT) if signal.getsignal(number) != signal.SIG_IGN]
        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._note) for number in numbers if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def pass_on(self) -> None:
        """Tell the ranks of a signal that was noted, and shut the job down if its grace period is over."""
        if not self.job:
            return
        if self._received:
            received, self._received = self._received, None
            if not was_terminated(self.job):
                files.write_text(self.job.stop_request, str(received))
                soon = f", or before it if it still samples in {_GRACE_SECONDS} seconds" if received == _TERM else ""
                log.info(f"Stopping after this step{soon}, with a checkpoint. Ctrl-C now stops without one.")
        if time.monotonic() >= self._deadline:
            shut_down(self.job)

    def _note(self, number: int, frame: object) -> None:
        has_steps_to_save = self.job is not None and self.job.stepping.exists()
        if number == signal.SIGINT and (self._was_asked or not has_steps_to_save):
            raise KeyboardInterrupt
        self._was_asked = True
        if number == signal.SIGUSR1:
            self._received = self._received or int(number)
            return
        if not has_steps_to_save:
            sys.exit(128 + number)
        self._received, self._deadline = _TERM, min(self._deadline, time.monotonic() + _GRACE_SECONDS)


def was_terminated(job: Job) -> bool:
    """Whether TERM, HUP or Ctrl-C has asked the job to stop, as opposed to USR1's early warning."""
    return job.stop_request.exists() and job.stop_request.read_text() == str(_TERM)


def early_end_error(job: Job, step: int | None, children: Children) -> MoerlError:
    """The error for a job whose ranks ended in order, but before its last step. `step` is its newest checkpoint's."""
    cause = cause_of_shutdown(job)
    if cause is None or was_terminated(job):  # the signal may have reached the sampler first
        is_warned = job.stop_request.exists() and not was_terminated(job)
        saved = "before the first step" if step is None else f"and saved step {step}"
        kind = StoppedError if is_warned else TerminatedError
        return kind(f"Stopped as asked, {saved}. The same command resumes.")
    message = with_server_log(str(cause), children) if isinstance(cause, SamplerError) else str(cause)
    if step is not None:
        message += f"\nStep {step} is saved. Mend that, and the same command resumes."
    return type(cause)(message)
