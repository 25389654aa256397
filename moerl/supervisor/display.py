"""What the user sees of a running job: its progress, the ranks' messages, and what observers make of its metrics.

It follows the run directory's files, so it needs nothing from the ranks.
"""

import json
import re
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from moerl.config.redaction import redact, redact_values
from moerl.config.schema import Recipe
from moerl.doctor.diagnosis import Alarms
from moerl.doctor.findings import describe_finding
from moerl.doctor.history import History
from moerl.errors import InputError
from moerl.models.architecture import Architecture
from moerl.planning.placement import advise_on_bottleneck
from moerl.planning.plan import Plan, Workload
from moerl.planning.timing import Lengths, StepTime, estimate_step
from moerl.runs.directory import RunDirectory
from moerl.runs.manifest import sha256
from moerl.runtime.job import Job
from moerl.runtime.reporting import events_path

Row = dict[str, Any]
Observer = Callable[[Row], str | None]
"""A function that is given each new row of metrics, and may return a message to show."""

_STEPS_BEFORE_ADVICE = 10
_STEPS_BEFORE_SPLIT = 3
_RECENT_STEPS = 10
_SHOWN = (
    ("reward", "reward/mean", ".3f"),
    ("length", "response/length", ",.0f"),
    ("truncated", "response/truncated", ".0%"),
    ("loss", "sft/loss", ".3f"),
    ("teacher KL", "distill/kl", ".3f"),
    ("entropy", "policy/entropy", ".3f"),
    ("clipped", "policy/clip_fraction", ".0%"),
    ("largest mismatch", "mismatch/max_abs", ".0e"),
)
"""The metrics in a step's summary: label, key and format."""


class TimeLeft:
    """An estimate of the time that a run still needs, from its recent steps and its last evaluation."""

    def __init__(self, total: int, evaluates_in: Callable[[int], bool], earlier: list[Row]) -> None:
        self._total, self._evaluates_in = total, evaluates_in
        self._recent, self._timed = deque[float](maxlen=_RECENT_STEPS), 0
        self._evaluation = next((row["time/eval"] for row in reversed(earlier) if row.get("time/eval")), 0.0)

    def after(self, row: Row) -> float | None:
        """Take in a step's metrics, and return the seconds left. None until a step has been timed."""
        self._evaluation = row.get("time/eval") or self._evaluation
        if row.get("time/step") is None:
            return None
        self._timed += 1
        if self._timed == 2:
            self._recent.clear()  # the first step warms up
        self._recent.append(row["time/step"])
        later = range(row["step"] + 1, self._total + 1)
        return len(later) * fmean(self._recent) + sum(map(self._evaluates_in, later)) * self._evaluation


class Display:
    """A job's progress: a bar on a terminal, or else a line for each step.

    Without a `total` it only relays the ranks' messages.
    """

    def __init__(
        self,
        run: RunDirectory,
        done: int,
        total: int | None,
        observers: list[Observer],
        evaluates_in: Callable[[int], bool],
    ) -> None:
        self._observers, self._shows_steps = observers, total is not None
        self._time_left = TimeLeft(total or 0, evaluates_in, run.read_metrics())
        self._metrics, self._events = _FileTail(run.metrics), _FileTail(events_path(run))
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            MofNCompleteColumn(table_column=Column(no_wrap=True)),
            BarColumn(bar_width=12, table_column=Column(no_wrap=True)),
            TimeElapsedColumn(table_column=Column(no_wrap=True)),
            TextColumn("{task.description}", table_column=Column()),  # it wraps on a narrow terminal
            console=self._console,
            disable=total is None or not self._console.is_terminal,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("starting", completed=done, total=total)

    def refresh(self) -> None:
        """Show the messages and the steps that are new since the last call."""
        for event in self._events.new_lines():
            self._console.print(event)
        if self._shows_steps:
            for line in self._metrics.new_lines():
                self._show(json.loads(line))

    def _show(self, row: Row) -> None:
        step = row["step"]
        summary = "  ".join(f"{label} {row[key]:{form}}" for label, key, form in _SHOWN if row.get(key) is not None)
        left = self._time_left.after(row)
        if summary:
            summary += f"  {row['time/step']:.1f} s" + (f"  {_duration(left)} left" if left else "")
        self._bar.update(self._task, completed=step, description=summary or "sampling")
        if summary and not self._console.is_terminal:
            self._console.print(f"step {step}  {summary}")
        for key, value in row.items():
            if (held_out := re.fullmatch("eval/([^/]+)/(accuracy|loss)", key)) and value is not None:
                name, measure = held_out.groups()
                interval = f" ({row[key + '_low']:.3f} to {row[key + '_high']:.3f})" if measure == "accuracy" else ""
                self._console.print(f"step {step}  held-out {measure} on {name}: {value:.3f}{interval}")
        for observer in list(self._observers):
            try:
                if remark := observer(row):
                    self._console.print(remark)
            except Exception:  # an observer's fault must not cost the run
                self._observers.remove(observer)
                self._console.print(f"{redact(traceback.format_exc())}Training goes on without that observer.")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.refresh()
        if not self._bar.disable:
            self._bar.stop()


def bottleneck_observer(job: Job, arch: Architecture) -> Observer:
    """An observer that says once, after the first timed steps, whether sampling or training is the bottleneck."""
    timed: list[Row] = []

    def observe(row: Row) -> str | None:
        if "time/sampler_idle" not in row or len(timed) == _STEPS_BEFORE_ADVICE:
            return None
        timed.append(row)
        return advise_on_bottleneck(timed, job, arch) if len(timed) == _STEPS_BEFORE_ADVICE else None

    return observe


def split_observer(recipe: Recipe, work: Workload, plan: Plan, prompt_tokens: float) -> Observer:
    """An observer that shows once how the first steps' time was split, beside the plan's estimate for such steps."""
    timed: list[Row] = []

    def observe(row: Row) -> str | None:
        if "time/step" not in row or len(timed) == _STEPS_BEFORE_SPLIT:
            return None
        timed.append(row)
        if len(timed) < (_STEPS_BEFORE_SPLIT if row["step"] < recipe.train.steps else 2):
            return None

        def mean(key: str) -> float:
            return fmean(each[key] for each in timed[1:])  # the first step warms up

        lengths = Lengths(prompt_tokens, mean("response/length"), mean("reward/tied_groups"))
        measured = StepTime(mean("time/collect"), mean("time/update"), mean("time/sync"))
        return (
            f"Measured time of a step:  {measured}.\n"
            f"Estimated time of a step: {estimate_step(recipe, work, plan, lengths)}, "
            f"for responses of {lengths.response:,.0f} tokens with {lengths.tied:.0%} of the groups tied."
        )

    return observe


def doctor_observer(run: RunDirectory, recipe: Recipe) -> Observer:
    """An observer that shows the doctor's alarms as they arise."""
    alarms = Alarms(History(run, recipe, run.read_metrics()))

    def observe(row: Row) -> str:
        # The ranks report a finding that stops the run, once they have saved.
        shown = [alarm for alarm in alarms.after(row) if alarm.severity != "fatal" or not recipe.doctor.stop_on_fatal]
        return "\n".join(describe_finding(alarm, alarms.history) for alarm in shown)

    return observe


@contextmanager
def wandb_observer(run: RunDirectory, recipe: Recipe) -> Iterator[Observer]:
    """An observer that mirrors the metrics to Weights & Biases. A resumed run goes on in the same W&B run.

    The supervisor does this, so that no rank ever waits for the network.
    """
    import wandb

    identity = sha256(f"{run.path.resolve()} {run.read_manifest()['created']}")[:16]
    try:
        mirror = wandb.init(
            project=recipe.wandb.project,
            name=recipe.name or run.path.resolve().name,
            id=identity,
            resume="allow",
            dir=run.logs,
            config=redact_values(recipe.model_dump()),
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        raise InputError(f"wandb.project: {redact(str(error))} Run `wandb login`, or set WANDB_MODE=offline.") from None
    with mirror:
        mirror.define_metric("*", step_metric="step")  # W&B's own counter could not go back to a checkpoint
        yield lambda row: mirror.log({name: value for name, value in row.items() if value is not None})


class _FileTail:
    """A reader of the whole lines that were added to a file since the last read."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self._path, self._offset = path, path.stat().st_size

    def new_lines(self) -> list[str]:
        with self._path.open("rb") as stream:
            stream.seek(self._offset)
            added = stream.read()
        whole = added[: added.rfind(b"\n") + 1]
        self._offset += len(whole)
        return whole.decode().splitlines()


def _duration(seconds: float) -> str:
    """A time in its two largest units at most, such as `3 h 20 min`."""
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 48:
        return f"{hours // 24} d {hours % 24} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
