"""What the user sees of a running job. It follows the run directory's files, so it needs nothing from the ranks."""

import json
import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from moerl.config.redaction import redact
from moerl.runs.directory import RunDirectory
from moerl.runs.reports import events_path

Row = dict[str, Any]
Observer = Callable[[Row], str | None]
"""It sees each row of metrics, and may have something to say."""

_SHOWN = (
    ("reward", "reward/mean", ".3f"),
    ("loss", "sft/loss", ".3f"),
    ("teacher KL", "distill/kl", ".3f"),
    ("entropy", "policy/entropy", ".3f"),
    ("clipped", "policy/clip_fraction", ".0%"),
    ("largest mismatch", "mismatch/max_abs", ".0e"),
)


class _Follower:
    """The whole lines added to a file since it was last asked."""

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


class Display:
    """A progress bar on a terminal; elsewhere a line for each step. Without a `total` it only relays messages."""

    def __init__(self, run: RunDirectory, done: int, total: int | None, observers: list[Observer]) -> None:
        self._observers, self._shows_steps = observers, total is not None
        self._metrics, self._events = _Follower(run.metrics), _Follower(events_path(run))
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (MofNCompleteColumn(), BarColumn(), TimeElapsedColumn(), TimeRemainingColumn())
        self._bar = Progress(
            *columns,
            TextColumn("{task.description}"),
            console=self._console,
            disable=total is None or not self._console.is_terminal,
            refresh_per_second=2,
            speed_estimate_period=3600,
        )
        self._task = self._bar.add_task("starting", completed=done, total=total)

    def refresh(self) -> None:
        for event in self._events.new_lines():
            self._console.print(event)
        for line in self._metrics.new_lines() if self._shows_steps else ():
            self._show(json.loads(line))

    def _show(self, row: Row) -> None:
        step = row["step"]
        summary = "  ".join(f"{label} {row[key]:{form}}" for label, key, form in _SHOWN if row.get(key) is not None)
        self._bar.update(self._task, completed=step, description=summary or "sampling")
        if summary and not self._console.is_terminal:
            self._console.print(f"step {step}  {summary}  {row['time/step']:.1f} s")
        for key, value in row.items():
            if (held_out := re.fullmatch("eval/([^/]+)/(accuracy|loss)", key)) and value is not None:
                name, measure = held_out.groups()
                interval = f" ({row[key + '_low']:.3f} to {row[key + '_high']:.3f})" if measure == "accuracy" else ""
                self._console.print(f"step {step}  held-out {measure} on {name}: {value:.3f}{interval}")
        for observer in list(self._observers):
            try:
                if remark := observer(row):
                    self._console.print(remark)
            except Exception:  # an onlooker's fault must not cost the run
                self._observers.remove(observer)
                self._console.print(f"{redact(traceback.format_exc())}Training goes on without that observer.")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.refresh()
        if not self._bar.disable:
            self._bar.stop()
