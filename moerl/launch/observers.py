"""What the supervisor remarks on as a run's metrics arrive."""

from moerl.config.job import Job
from moerl.config.schema import Recipe
from moerl.doctor.advice import describe
from moerl.doctor.alarms import Alarms
from moerl.doctor.history import History
from moerl.launch.display import Observer, Row
from moerl.models.architecture import Architecture
from moerl.planning import bottleneck
from moerl.runs.directory import RunDirectory

_STEPS_BEFORE_ADVICE = 10


def bottleneck_adviser(job: Job, arch: Architecture) -> Observer:
    timed: list[Row] = []

    def observe(row: Row) -> str | None:
        if "time/sampler_idle" not in row or len(timed) == _STEPS_BEFORE_ADVICE:
            return None
        timed.append(row)
        return bottleneck.advise(timed, job, arch) if len(timed) == _STEPS_BEFORE_ADVICE else None

    return observe


def doctor_on_call(run: RunDirectory, recipe: Recipe) -> Observer:
    alarms = Alarms(History(run, recipe, run.read_metrics()))

    def observe(row: Row) -> str:
        # The ranks report a finding that stops the run, once they have saved.
        told = [own for own in alarms.after(row) if own.severity != "fatal" or not recipe.doctor.stop_on_fatal]
        return "\n".join(describe(finding, alarms.history) for finding in told)

    return observe
