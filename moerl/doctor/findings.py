"""Detectors and their findings: how one is declared, the evidence that it can attach, and how a finding is printed."""

import itertools
import shlex
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from moerl.analysis.evaluation import row_accuracy
from moerl.config.loading import load_recipe
from moerl.doctor.history import History, Row, Spell
from moerl.errors import InputError
from moerl.runs.resuming import FIXED_AT_BRANCH, changed_measurement

Severity = Literal["fatal", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("fatal", "warning", "note")
MANUAL = "docs/troubleshooting.md"

NO_GAIN = ("policy drift", "falling evaluation", "tied groups", "unproven gain")
"""For `Detector.explains`: the symptoms of a model that has stopped improving."""
DECLINE = ("reward collapse", *NO_GAIN)
"""For `Detector.explains`: the symptoms of a model that gets worse, whatever the reason."""
CHANGED_TEXT = (*DECLINE, "router collapse", "format errors in evaluation")
"""For `Detector.explains`: the symptoms of a model that has come to write another kind of text."""

_MOST_SAMPLES, _MOST_LAYERS = 3, 3


@dataclass(frozen=True)
class Finding:
    """One thing that went wrong in a run, with its evidence, its likely cause and a fix."""

    symptom: str = field(default="", kw_only=True)
    """What went wrong. `Detector` fills in this and `manual`."""
    severity: Severity
    """`fatal` stops a run, and a `warning` needs a look. A `note` is over, harmless, or follows from another."""
    onset_step: int
    evidence: str
    cause: str
    fix: str
    overrides: list[str] = field(default_factory=list)
    """The recipe overrides, as `key=value`, that try the fix."""
    layers: list[int] = field(default_factory=list)
    """The worst layers. A detector counts only those with experts, and `diagnose` then counts the dense ones in."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    """Excerpts of responses that show the symptom."""
    checkpoint_step: int | None = None
    """The step of the last checkpoint that is kept from before the onset. `diagnose` fills it in."""
    manual: str = ""
    """The symptom's section of the manual."""

    @property
    def is_alarm(self) -> bool:
        return self.severity != "note"


@dataclass(frozen=True)
class Detector:
    """A function that looks for one symptom in a run, with what the diagnosis must know about that symptom."""

    find: Callable[[History], Finding | None]
    symptom: str
    """The name that users see, which is also the heading of its section in the manual."""
    explains: tuple[str, ...] = ()
    """The symptoms that this one brings on. Beside an alarm of this one, their warnings become notes."""
    is_policy_failure: bool = False
    """Failures of the policy bring each other on, so one is put down to a cause only if that clearly came first."""
    wrecks_policy: bool = False
    """Whether a checkpoint from after the onset is no way back, even for a finding that began later still."""
    may_be_fatal: Callable[[History], bool] = lambda history: False
    """A cheap test that holds whenever the finding is fatal. Training tries it first, after every step."""

    def __call__(self, history: History) -> Finding | None:
        if not (finding := self.find(history)):
            return None
        assert finding.severity != "fatal" or self.may_be_fatal(history), f"{self.symptom} must declare may_be_fatal"
        return replace(finding, symptom=self.symptom, manual=f"{MANUAL}#{self.symptom.lower().replace(' ', '-')}")


def detects(symptom: str, **options: Any) -> Callable[[Callable[[History], Finding | None]], Detector]:
    """Declare a function to be the detector of `symptom`. The options are `Detector`'s other fields."""
    return lambda find: Detector(find, symptom, **options)


def finding_during(spell: Spell, evidence: str, cause: str, fix: str, **details: Any) -> Finding:
    """A warning while the spell lasts, and a note once it is over."""
    if spell.is_over:
        return Finding("note", spell.onset, f"{evidence} It ended after step {spell.last}.", cause, fix, **details)
    return Finding("warning", spell.onset, evidence, cause, fix, **details)


def lower_lr(history: History) -> str:
    """The override for a quarter of the run's learning rate."""
    return f"optimizer.lr={history.recipe.optimizer.lr / 4:.2g}"


def samples(history: History, step: int, rank: Callable[[Row], Any] = lambda row: 0) -> list[dict[str, Any]]:
    """Excerpts of the highest-ranking responses of a step, each to another problem. `rank` gets their outlines."""
    chosen: dict[str, Row] = {}
    for row in sorted(history.responses(step), key=rank, reverse=True):
        chosen.setdefault(row["problem_id"], row)
    return [row["excerpt"] | {"step": step} for row in list(chosen.values())[:_MOST_SAMPLES]]


def is_wrong(row: Row) -> bool:
    return row_accuracy(row) == 0


def worst_layers(values: Sequence[float] | np.ndarray | None) -> list[int]:
    """The few layers with the highest values, highest first."""
    return [] if values is None else np.argsort(values)[::-1][:_MOST_LAYERS].tolist()


def next_command(finding: Finding, history: History) -> str:
    """The command that tries a finding's overrides: a branch from before the onset if possible, or else a new run."""
    run, overrides = history.run, " ".join(finding.overrides)
    folders = (f"{run.path}-retry-{number}" if number > 1 else f"{run.path}-retry" for number in itertools.count(1))
    new = shlex.quote(next(folder for folder in folders if not Path(folder).exists()))
    can_branch = finding.checkpoint_step and not any(each.startswith(FIXED_AT_BRANCH) for each in finding.overrides)
    if can_branch and history.recipe.promotion.validation:
        with suppress(InputError):  # the command itself will say what else that recipe needs
            tried = load_recipe(run.config, shlex.split(overrides))
            can_branch = not changed_measurement(history.recipe, tried)
    if not can_branch:
        return f"moerl train {shlex.quote(str(run.config))} run_dir={new} {overrides}".strip()
    return f"moerl branch {shlex.quote(str(run.path))} {new} --step {finding.checkpoint_step} {overrides}".strip()


def describe_finding(finding: Finding, history: History) -> str:
    """A finding as text for a terminal, with the command to try next."""
    parts = [("Seen", finding.evidence), ("Cause", finding.cause)]
    if finding.is_alarm:
        if finding.layers:
            parts.append(("Layers", ", ".join(map(str, finding.layers))))
        parts += [("Sample", _describe_sample(sample)) for sample in finding.samples]
        parts.append(("Fix", finding.fix))
    lines = [f"{finding.severity.upper()}: {finding.symptom}, from step {finding.onset_step}"]
    for label, text in parts:
        lines.append(textwrap.fill(text, 118, initial_indent=f"  {label:8}", subsequent_indent=" " * 10))
    if finding.is_alarm and finding.overrides:
        lines.append(f"  {'Try':8}{next_command(finding, history)}")
    return "\n".join([*lines, f"  {'More':8}{finding.manual}"])


def _describe_sample(row: dict[str, Any]) -> str:
    """A response and its grades. It is quoted as Python does, so that it cannot send the terminal control codes."""
    marks = [f"{key} {row[key]:.3g}" for key in ("correctness", "reward", "turns") if row.get(key) is not None]
    if row.get("answer") is not None:
        marks.append(f"answer {row['answer']!r:.40}")
    if row.get("finish") == "length":
        marks.append("cut off")
    elif row.get("limit"):
        marks.append(f"out of {row['limit']}")
    if "fault" in row:
        marks.append(repr(row["fault"]))
    return f"{row['response']!r} ({', '.join(marks)})"
