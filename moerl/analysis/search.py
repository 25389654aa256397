"""Finding a run's stored responses: the files of some steps, a filter for their rows, and following a live run."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

from moerl.analysis.evaluation import Row, row_accuracy
from moerl.analysis.format_split import is_misread, is_unreadable
from moerl.analysis.responses import parts_of
from moerl.config.loading import load_recipe
from moerl.errors import InputError
from moerl.runs.directory import RunDirectory


def grades_of(row: Row) -> list[str]:
    """The words for a response's grade: right, partial, wrong or fault, and then perhaps cut-off or unreadable."""
    if (accuracy := row_accuracy(row)) is None:
        grades = ["fault"]
    else:
        grades = [{1.0: "right", 0.0: "wrong"}.get(accuracy, "partial")]
    if row.get("finish") == "length":
        grades.append("cut-off")
    elif is_unreadable(row) or is_misread(row):
        grades.append("unreadable")
    return grades


@dataclass(frozen=True)
class Filter:
    """The conditions that a response must all meet. One that is empty or None holds for every response."""

    problems: tuple[str, ...] = ()
    """Ids, or patterns of ids such as `gsm8k*`."""
    grades: tuple[str, ...] = ()
    text: re.Pattern[str] | None = None
    prompt: re.Pattern[str] | None = None
    min_reward: float | None = None
    max_reward: float | None = None

    def accepts(self, row: Row) -> bool:
        id_, reward = str(row["problem_id"]), row.get("reward", row["correctness"])
        if self.problems and not any(id_ == wanted or fnmatchcase(id_, wanted) for wanted in self.problems):
            return False
        if self.grades and set(self.grades).isdisjoint(grades_of(row)):
            return False
        if self.min_reward is not None and (reward is None or reward < self.min_reward):
            return False
        if self.max_reward is not None and (reward is None or reward > self.max_reward):
            return False
        if self.prompt and not self.prompt.search(str(row.get("prompt", ""))):
            return False
        return not self.text or any(map(self.text.search, texts_of(row)))


def texts_of(row: Row) -> Iterator[str]:
    """All that a search of a response reads: its text as it was written and as it is shown, and any fault."""
    if messages := row.get("messages"):
        yield from (message["content"] for message in messages)
        yield from (f"{part.tool}\n{part.text}" for part in parts_of(row) if part.kind == "call")
    else:
        yield row["response"]
    if row.get("fault"):
        yield row["fault"]


@dataclass(frozen=True)
class Steps:
    """A range of steps, with both its ends."""

    first: int = 0
    last: float = math.inf

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `7`, `10-20`, `10-` or `all`."""
        if text == "all":
            return cls()
        if found := re.fullmatch(r"\s*([0-9]{1,18})\s*(?:(-)\s*([0-9]{0,18}))?\s*", text):
            first, dash, last = found.groups()
            steps = cls(int(first), int(last) if last else math.inf if dash else int(first))
            if steps.first <= steps.last:
                return steps
        raise InputError(f"--step: give a step, a range such as 10-20 or 10-, `last` or `all`, not {text!r}.")

    def __contains__(self, step: int) -> bool:
        return self.first <= step <= self.last


@dataclass(frozen=True)
class Records:
    """A run's files of responses: its rollouts, or its evaluations of one held-out set."""

    run: RunDirectory
    held_out: str | None
    may_grow: bool
    """Whether it is a training run, which says in its recipe where it ends."""

    @classmethod
    def open(cls, path: Path, held_out: str | None) -> Self:
        """Open a run, or the folder of a `moerl eval`. A `run_dir` that has only those stands for the newest."""
        run = RunDirectory(path)
        if not run.config.is_file() and (evaluations := run.separate_evaluations()):
            run = RunDirectory(evaluations[-1])
        if not run.config.is_file() and not run.records():
            raise InputError(f"{path} is not a run. Name a recipe's run_dir, an evaluation's folder or a .jsonl file.")
        task = run.read_manifest().get("task") if run.manifest.is_file() else None
        if task == "sft":
            raise InputError(f"{path} is a run of `moerl sft`, which samples no responses.")
        names = run.evaluated_sets()
        if held_out is None and task == "eval":
            if len(names) != 1:
                raise InputError(f"Choose a held-out set with --set. {run.path} has: {', '.join(names) or 'none'}.")
            held_out = names[0]
        if held_out is not None and held_out not in names:
            names = list(load_recipe(run.config).data.eval) if run.config.is_file() else names  # it may be yet to come
            if held_out not in names:
                raise InputError(f"--set: {run.path} has no set '{held_out}'. It has: {', '.join(names) or 'none'}.")
        return cls(run, held_out, may_grow=task != "eval" and run.config.is_file())

    def path(self, step: int) -> Path:
        return self.run.rollouts(step) if self.held_out is None else self.run.evaluation(self.held_out, step)

    def steps(self) -> list[int]:
        """The steps whose files are there now. A file gets its name only once it is whole."""
        names = (re.fullmatch(r"step_(\d+)\.jsonl", path.name) for path in self.path(0).parent.glob("step_*"))
        return sorted(int(name[1]) for name in names if name)

    def follow(self, wanted: Steps, skipped: list[int], wait: Callable[[], None]) -> Iterator[int]:
        """The wanted steps that are stored, less the `skipped`, and then each as it comes, until the last."""
        seen, logged, is_over = set(skipped), 0, False
        while True:
            # The files are listed after this, and a step's are written before its metrics.
            if self.run.metrics.is_file() and (size := self.run.metrics.stat().st_size) != logged:
                logged = size
                reached = max((row["step"] for row in self.run.read_metrics()), default=-1)
                is_over = reached >= min(wanted.last, load_recipe(self.run.config).train.steps)
            stored = [step for step in self.steps() if step in wanted]
            seen.intersection_update(stored)  # a resumed run removes the steps that it will take again
            yield from (step for step in stored if step not in seen)
            seen.update(stored)
            if is_over:
                return
            wait()
