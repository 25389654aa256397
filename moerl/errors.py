"""Errors whose message is written for the user and shown without a traceback."""


class MoerlError(Exception):
    """The base of moerl's errors. A command prints the message, and ends with `exit_status`."""

    exit_status = 1


class InputError(MoerlError):
    """The user's recipe, data or model cannot be used. The message names the place, the cause and the fix."""

    exit_status = 2


class RunError(MoerlError):
    """A run that started could not go on."""


class SamplerError(RunError):
    """The vLLM server refused or mangled a request. Its log may say why."""


class GradingError(RunError):
    """Too many responses could not be graded. The trainer is unharmed."""


class DoctorStopError(RunError):
    """The doctor stopped the run on purpose, after a fatal finding. No process is at fault."""


class JobEndingError(RunError):
    """Sampling was given up because the job is ending. The trainer is unharmed."""


class PeerLostError(RunError):
    """Another process of the job went away. The cause is in that process."""


class StoppedError(MoerlError):
    """The job was asked to stop, and has saved. The status is the shell's for SIGUSR1."""

    exit_status = 138


class TerminatedError(StoppedError):
    """The job was sent SIGTERM, and has saved if it could. Slurm does not requeue a job with this status."""

    exit_status = 143
