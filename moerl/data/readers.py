"""A source's rows as problems to solve, or as conversations to imitate."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from moerl.config.data import Source
from moerl.data import columns, tables
from moerl.data.columns import RowError
from moerl.data.problem import Messages, Problem, plain_name
from moerl.data.tasks import generate_task
from moerl.errors import InputError

Demonstration = tuple[Problem, str | Messages]
"""A prompt, and all that should follow it."""


def read_problems(source: Source, held_out: bool = False, needs_answer: bool = True) -> Iterator[Problem]:
    if source.is_generated:
        return generate_task(source, held_out)

    def convert(problem: Problem, row: dict[str, Any]) -> Problem:
        problem = _with_answer(_with_prompt(problem, row, source), row, source, needs_answer)
        if problem.messages[-1]["role"] == "assistant":
            raise RowError("the prompt ends with the assistant's own message. For whole conversations, use `moerl sft`")
        return problem

    return _converted(source, held_out, convert)


def read_demonstrations(source: Source, held_out: bool = False) -> Iterator[Demonstration]:
    if source.is_generated:
        return ((each, each.gold_response) for each in generate_task(source, held_out))

    def convert(problem: Problem, row: dict[str, Any]) -> Demonstration:
        whole = None if source.columns.get("prompt") else problem.column("messages")
        problem = _with_prompt(problem, row if whole is None else {"prompt": whole}, source)
        roles = [message["role"] for message in problem.messages]
        if roles[-1] != "assistant" and (whole is None or "assistant" not in roles):
            if not (response := _response(row, source)):
                raise RowError("the response is empty")
            return problem, response
        if roles[0] == "assistant":
            raise RowError("the conversation begins with the assistant")
        first = roles.index("assistant")
        return replace(problem, prompt=problem.messages[:first]), problem.messages[first:]

    return _converted(source, held_out, convert)


def read_responses(source: Source, needs_answer: bool) -> Iterator[Demonstration]:
    """For grading, which may do without a prompt."""

    def convert(problem: Problem, row: dict[str, Any]) -> Demonstration:
        if columns.find("prompt", row, source.columns.get("prompt"))[0]:
            problem = _with_prompt(problem, row, source)
        named = source.model_copy(update={"columns": {"response": "response"} | source.columns})
        return _with_answer(problem, row, source, needs_answer), _response(row, named)

    return _converted(source, False, convert)


def _converted[T](source: Source, held_out: bool, convert: Callable[[Problem, dict[str, Any]], T]) -> Iterator[T]:
    path, known = (
        Path(source.path).expanduser(),
        [*(plain_name(name.partition(".")[0]) for name in source.columns.values())],
    )
    name, stem = path.name, path.stem if path.is_file() else source.path
    for line, row in tables.read_rows(source, [*known, *columns.KNOWN], held_out):
        others = {column: value for column, value in row.items() if column != "prompt"}
        try:
            yield convert(Problem(f"{name}:{line}", str(row.get("data_source") or stem), "", None, others), row)
        except RowError as error:
            raise InputError(f"{source.path}:{line}: {error}.") from None


def _with_prompt(problem: Problem, row: dict[str, Any], source: Source) -> Problem:
    prompt = columns.as_text_or_messages("prompt", _required("prompt", row, source)[1])
    if isinstance(prompt, str) and not prompt.strip():
        raise RowError("the prompt is empty")
    return Problem(problem.id, problem.source, prompt, None, problem.row)


def _with_answer(problem: Problem, row: dict[str, Any], source: Source, is_needed: bool) -> Problem:
    """A reward that reads the columns for itself needs none of them singled out."""
    try:
        answer = columns.as_answer(*_required("answer", row, source))
        if tables.suffix_of(source) in tables.DELIMITED:
            answer = columns.with_decimal_point(answer, source.decimal_mark)
    except RowError:
        if is_needed or "answer" in source.columns:
            raise
        return problem
    return Problem(problem.id, problem.source, problem.prompt, answer, problem.row)


def _response(row: dict[str, Any], source: Source) -> str | Messages:
    response = columns.as_text_or_messages("response", _required("response", row, source)[1])
    if isinstance(response, list) and response[0]["role"] != "assistant":
        raise RowError("the response must begin with the assistant's message")
    return response


def _required(part: Any, row: dict[str, Any], source: Source) -> tuple[str, Any]:
    column, value = columns.find(part, row, source.columns.get(part))
    if column is None:
        raise RowError(f"a row needs '{part}', but this one has {list(row)}. Name the column in data.columns.{part}")
    return column, value
