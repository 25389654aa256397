"""A finding as text, with the command to try next."""

import itertools
import shlex
import textwrap
from pathlib import Path
from typing import Any

from moerl.doctor.findings import Finding
from moerl.doctor.history import History
from moerl.runs.branching import FIXED_AT_BRANCH


def next_command(finding: Finding, history: History) -> str:
    """That tries the overrides, from before the onset."""
    run, overrides = history.run, " ".join(finding.overrides)
    folders = (f"{run.path}-retry{f'-{number}' * (number > 1)}" for number in itertools.count(1))
    new = shlex.quote(next(folder for folder in folders if not Path(folder).exists()))
    if not finding.checkpoint_step or any(own.startswith(FIXED_AT_BRANCH) for own in finding.overrides):
        return f"moerl train {shlex.quote(str(run.config))} run_dir={new} {overrides}".strip()
    return f"moerl branch {shlex.quote(str(run.path))} {new} --step {finding.checkpoint_step} {overrides}".strip()


def describe(finding: Finding, history: History) -> str:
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
