"""What a detector reports, and the evidence that it can attach."""

import itertools
import shlex
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from moerl.analysis.evaluation import row_accuracy
from moerl.config.redaction import redact
from moerl.doctor.history import History, Row, Spell
from moerl.runs.resuming import FIXED_AT_BRANCH

Severity = Literal["fatal", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("fatal", "warning", "note")

_SAMPLES, _LAYERS, _CHARACTERS = 3, 3, 300


@dataclass(frozen=True)
class Finding:
    symptom: str
    severity: Severity
    """`fatal` stops a run, and a `warning` needs a look. A `note` is over, harmless, or follows from another."""
    onset_step: int
    evidence: str
    cause: str
    fix: str
    overrides: list[str] = field(default_factory=list)
    layers: list[int] = field(default_factory=list)
    """The worst, counting only those with experts."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    checkpoint_step: int | None = None
    """The last that is kept from before the onset."""
    manual: str = ""

    @property
    def is_alarm(self) -> bool:
        return self.severity != "note"


Detector = Callable[[History], Finding | None]


def during(spell: Spell, symptom: str, evidence: str, cause: str, fix: str, **details: Any) -> Finding:
    ended = f" It ended after step {spell.last}." * spell.is_over
    return Finding(
        symptom, "note" if spell.is_over else "warning", spell.onset, evidence + ended, cause, fix, **details
    )


def went(metric: str, history: History, spell: Spell, form: str = ".3g") -> str:
    series = history[metric]
    return f"{metric} went from {series.start:{form}} at the start to {series.around(spell.last):{form}}."


def slower(history: History) -> str:
    return f"optimizer.lr={history.recipe.optimizer.lr / 4:.2g}"


def samples(history: History, step: int, rank: Callable[[Row], Any] = lambda row: 0) -> list[dict[str, Any]]:
    """The highest-ranking responses of a step, each to another problem."""
    chosen: dict[str, Row] = {}
    for row in sorted(history.rollouts(step), key=rank, reverse=True):
        chosen.setdefault(row["problem_id"], row)
    return [excerpt(row) | {"step": step} for row in list(chosen.values())[:_SAMPLES]]


def excerpt(row: Row, characters: int = _CHARACTERS) -> dict[str, Any]:
    fields = ("problem_id", "answer", "finish", "correctness", "reward", "auxiliary")
    shown = {"response": shortened(row["response"], characters)} | {key: row[key] for key in fields if key in row}
    return shown | {"fault": redact(row["fault"])} if "fault" in row else shown


def is_wrong(row: Row) -> bool:
    return row_accuracy(row) == 0


def shortened(text: str, most: int) -> str:
    """The end is kept too: that is where the answer is, or the loop."""
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[-most // 2 :]}"


def worst_layers(values: Sequence[float] | np.ndarray | None) -> list[int]:
    return [] if values is None else np.argsort(values)[::-1][:_LAYERS].tolist()


# FOLD: A finding as text, with the command to try next.
def next_command(finding: Finding, history: History) -> str:
    """That tries the overrides, from before the onset."""
    run, overrides = history.run, " ".join(finding.overrides)
    folders = (f"{run.path}-retry{f'-{number}' * (number > 1)}" for number in itertools.count(1))
    new = shlex.quote(next(folder for folder in folders if not Path(folder).exists()))
    if not finding.checkpoint_step or any(own.startswith(FIXED_AT_BRANCH) for own in finding.overrides):
        return f"moerl train {shlex.quote(str(run.config))} run_dir={new} {overrides}".strip()
    return f"moerl branch {shlex.quote(str(run.path))} {new} --step {finding.checkpoint_step} {overrides}".strip()


def describe_finding(finding: Finding, history: History) -> str:
    """For a terminal. Responses are shown as Python writes strings, so that none can send it control codes."""
    parts = [("Seen", finding.evidence), ("Cause", finding.cause)]
    if finding.is_alarm:
        parts += [("Layers", ", ".join(map(str, finding.layers)))] * bool(finding.layers)
        parts += [("Sample", _sample(own)) for own in finding.samples]
        parts += [("Fix", finding.fix)]
    lines = [f"{finding.severity.upper()}: {finding.symptom}, from step {finding.onset_step}"]
    lines += [
        textwrap.fill(text, 118, initial_indent=f"  {label:8}", subsequent_indent=" " * 10) for label, text in parts
    ]
    if finding.is_alarm and finding.overrides:
        lines.append(f"  {'Try':8}{next_command(finding, history)}")
    return "\n".join([*lines, f"  {'More':8}{finding.manual}"])


def _sample(row: dict[str, Any]) -> str:
    marks = [f"{key} {row[key]:.3g}" for key in ("correctness", "reward") if row.get(key) is not None]
    marks += [f"answer {row['answer']!r:.40}"] * (row.get("answer") is not None)
    marks += ["cut off"] * (row.get("finish") == "length") + [repr(row.get("fault"))] * ("fault" in row)
    return f"{row['response']!r} ({', '.join(marks)})"
