"""Problems from JSONL files and built-in tasks."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moerl.config.schema import BUILTIN, Recipe
from moerl.data.problem import Problem
from moerl.data.tasks import generate_task
from moerl.errors import InputError

_GSM8K_FINAL_LINE = re.compile(r"(?:^|\n)#### *(.+?)\s*$")


@dataclass(frozen=True)
class Dataset:
    train: list[Problem]
    held_out: dict[str, list[Problem]]

    def all_problems(self) -> list[Problem]:
        return [*self.train, *(problem for problems in self.held_out.values() for problem in problems)]


def load_dataset(recipe: Recipe) -> Dataset:
    return Dataset(
        train=[problem for source in recipe.data.train_sources for problem in read_problems(source, held_out=False)],
        held_out={
            name: read_problems(source, held_out=True)[: recipe.eval.max_problems]
            for name, source in recipe.data.eval.items()
        },
    )


def read_problems(source: str, held_out: bool) -> list[Problem]:
    if source.startswith(BUILTIN):
        return generate_task(source, held_out)
    path = Path(source).expanduser()
    try:
        with path.open(encoding="utf-8-sig") as lines:
            problems = [_parse_row(line, path, number) for number, line in enumerate(lines, start=1) if line.strip()]
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}. Point data.train and data.eval at JSONL files.") from None
    except UnicodeDecodeError:
        raise InputError(f"{source}: not UTF-8 text. Save it as JSONL in UTF-8.") from None
    if not problems:
        raise InputError(f"{source}: the file has no rows.")
    return problems


def _parse_row(line: str, path: Path, number: int) -> Problem:
    place = f"{path}:{number}"
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}: not valid JSON ({error.msg}). Write one JSON object on each line.") from None
    if not isinstance(row, dict) or "answer" not in row or not row.keys() & {"prompt", "question"}:
        found = f"an object with {list(row)}" if isinstance(row, dict) else f"a JSON {type(row).__name__}"
        raise InputError(f"{place}: a row needs 'prompt' (or 'question') and 'answer', but this is {found}.")

    column = "prompt" if "prompt" in row else "question"
    prompt, answer = row.pop(column), row.pop("answer")
    if not _is_prompt(prompt):
        raise InputError(f"{place}: '{column}' must be text, or a list of messages with 'role' and 'content'.")
    if type(answer) not in (str, int, float) or not str(answer).strip():
        raise InputError(f"{place}: 'answer' must be a number or non-empty text, but is {answer!r}.")
    answer = str(answer)
    if column == "question" and (final := _GSM8K_FINAL_LINE.search(answer)):
        answer = re.sub(r"(?<=\d),(?=\d{3})", "", final[1])
    return Problem(f"{path.name}:{number}", str(row.pop("data_source", path.stem)), prompt, answer, row)


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(
            isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
            for message in value
        )
    return isinstance(value, str) and bool(value.strip())
