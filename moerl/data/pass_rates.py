"""The files of `moerl audit --output`: each training source's own rows, with a column for their pass rate."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from moerl.config.task import DataConfig, Source
from moerl.data.columns import PASS_RATE, Row
from moerl.data.generated import generate_task, task_reward
from moerl.data.problem import plain_name
from moerl.data.readers import read_portable_rows, read_problems
from moerl.errors import InputError
from moerl.runs import files

_SAMPLES = "pass_rate_samples"


@dataclass(frozen=True)
class PassRateFile:
    """The JSON Lines file for one training source."""

    path: Path
    source: Source
    settings: dict[str, Any]
    """The entry of `data.train` that reads the file as the source was read."""

    def write(self, passes: Mapping[int, list[bool]]) -> int:
        """Write the rows that were sampled, and return their number. `passes` has each line's responses."""
        if passes:
            rated = (
                {name: value for name, value in row.items() if plain_name(name) != PASS_RATE}
                | {PASS_RATE: fmean(passes[line]), _SAMPLES: len(passes[line])}
                for line, row in _rows(self.source)
                if line in passes
            )
            files.write_jsonl(self.path, rated)
        return len(passes)


def plan_files(data: DataConfig, output: Path) -> list[PassRateFile]:
    """A file for each training source, numbered if there are several. None of them may exist yet."""
    if output.suffix != ".jsonl":
        raise InputError(f"--output is a JSON Lines file, so {output} must end in .jsonl.")
    entries, planned = data.train if isinstance(data.train, list) else [data.train], []
    for number, (entry, source) in enumerate(zip(entries, data.train_sources, strict=True), start=1):
        path = output.with_stem(f"{output.stem}-{number}") if len(entries) > 1 else output
        if path.exists():
            raise InputError(f"--output: {path} exists. Move it away, or choose another name.")
        files.require_writable(path.parent, "--output")
        dropped = {"path", "subset", "split", "decimal_mark", "options", "pass_rate"}
        settings = {} if isinstance(entry, str) else entry.model_dump(exclude=dropped, exclude_defaults=True)
        if source.is_generated:  # it had its own reward, and took nothing from the shared keys
            if reward := source.reward or task_reward(source.path):
                settings["reward"] = reward
            settings.setdefault("prompt_template", "{prompt}")  # its other columns are no part of the problem
            if data.columns:
                settings["columns"] = {"prompt": "prompt", "answer": "answer", "system": None}
        planned.append(PassRateFile(path, source, {"path": str(path)} | settings))
    return planned


def require_same_problems(data: DataConfig, file: PassRateFile, scratch: Path, has_roles: bool) -> None:
    """Refuse a source whose rows would give other problems from the file, before hours go into sampling them."""
    trial = scratch / "trial.jsonl"
    files.write_jsonl(trial, (row for _, row in _rows(file.source)))
    tried = Source.model_validate(file.settings | {"path": str(trial)})
    (copy,) = data.model_copy(update={"train": tried}).train_sources
    both = (read_problems(source, needs_answer=False, has_roles=has_roles) for source in (file.source, copy))
    for problem, again in zip(*both, strict=True):
        if (problem.prompt, problem.answer, problem.source) != (again.prompt, again.answer, again.source):
            raise InputError(f"--output: {problem.id} would be another problem if it were read from JSON Lines.")


def _rows(source: Source) -> Iterator[tuple[int, Row]]:
    """A source's rows by line, as JSON holds them. A file's dates and decimals become text, as they do in prompts."""
    if not source.is_generated:
        yield from ((line, json.loads(json.dumps(row, default=str))) for line, row in read_portable_rows(source))
        return
    for line, problem in enumerate(generate_task(source, held_out=False), start=1):
        row = {"prompt": problem.prompt, "answer": problem.answer, "data_source": problem.source} | problem.row
        row.get("entry", {}).get("metadata", {}).pop("difficulty", None)  # reasoning-gym's settings, mostly tuples
        stored = json.loads(json.dumps(row, default=repr, skipkeys=True))
        if stored != row:  # a checker may tell a tuple from a list
            raise InputError(f"--output: the reward of {source.path} gets values that JSON lacks, such as tuples.")
        yield line, stored
