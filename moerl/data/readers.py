"""The readers of a source's rows: as problems for RL, as demonstrations for SFT, or as responses to grade."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from moerl.config.task import DELIMITED, Source
from moerl.data import choices, columns, messages, tables
from moerl.data.columns import Row, RowError
from moerl.data.generated import generate_task, task_reward
from moerl.data.problem import Messages, Problem, plain_name
from moerl.data.prompts import Prompt, PromptBuilder, PromptTemplate, UnusedColumnsError
from moerl.errors import InputError

Demonstration = tuple[Problem, str | Messages]
"""A problem and the response to its prompt, as text or messages."""


class NeedsTemplateError(InputError):
    """A source has columns that its prompts lack. The message proposes values of `key` that mend this."""

    def __init__(self, place: str, cause: UnusedColumnsError, key: str = "data.prompt_template") -> None:
        super().__init__(f"{place}: {cause.advice(key)}")
        self.place, self.cause, self.key = place, cause, key


def read_problems(
    source: Source, held_out: bool = False, needs_answer: bool = True, has_roles: bool = True
) -> Iterator[Problem]:
    """A source's rows as problems to solve. `has_roles` says whether the model has a chat template."""
    if source.is_generated:
        return _generated(source, held_out)
    reader = _Reader(source, held_out, has_roles)

    def convert(problem: Problem, row: Row) -> Problem:
        prompt = reader.builder.build(row, reader.column("answer", row))
        problem = replace(problem, prompt=prompt.content, answer=reader.answer(row, prompt.options, needs_answer))
        if problem.messages[-1]["role"] == "assistant":
            raise RowError("the prompt ends with the assistant's own message. For whole conversations, use `moerl sft`")
        return problem

    return reader.converted(convert)


def read_demonstrations(source: Source, held_out: bool = False, has_roles: bool = True) -> Iterator[Demonstration]:
    """A source's rows for SFT, each a prompt with its response, or a whole conversation."""
    if source.is_generated:
        return ((problem, problem.gold_response) for problem in _generated(source, held_out))
    reader = _Reader(source, held_out, has_roles)

    def convert(problem: Problem, row: Row) -> Demonstration:
        conversation = None if source.columns.get("prompt") else _conversation_column(row)
        prompt = reader.builder.build(row, reader.column("response", row), conversation)
        problem = replace(problem, prompt=prompt.content)
        roles = [message["role"] for message in problem.messages]
        if roles[-1] != "assistant" and (conversation is None or "assistant" not in roles):
            return problem, reader.response(row, source.columns.get("response"), prompt.options, may_be_empty=False)
        if roles[0] == "assistant":
            raise RowError("the conversation begins with the assistant")
        first = messages.first_trained(problem.messages)
        replies = [message for message in problem.messages[first:] if message["role"] == "assistant"]
        if not any(reply["content"].strip() or reply.get("tool_calls") for reply in replies):
            raise RowError("the response is empty")
        return replace(problem, prompt=problem.messages[:first]), problem.messages[first:]

    return reader.converted(convert)


def read_responses(source: Source, needs_answer: bool) -> Iterator[Demonstration]:
    """A source's rows as ready-made responses to grade. A row may lack a prompt."""
    reader = _Reader(source, held_out=False, has_roles=True)

    def convert(problem: Problem, row: Row) -> Demonstration:
        has_prompt = reader.builder.has_prompt(row)
        prompt = reader.builder.build(row, reader.column("answer", row)) if has_prompt else Prompt("", None)
        problem = replace(problem, prompt=prompt.content, answer=reader.answer(row, prompt.options, needs_answer))
        return problem, reader.response(row, source.columns.get("response") or "response", None, may_be_empty=True)

    return reader.converted(convert)


def read_portable_rows(source: Source) -> tables.Rows:
    """A source's rows by line, with what a JSON file of another name needs to give the same problems."""
    reader = _Reader(source, held_out=False, has_roles=True)

    def convert(problem: Problem, row: Row) -> tuple[int, Row]:
        if source.suffix in DELIMITED and (column := reader.column("answer", row)) in row:
            with suppress(RowError):  # an answer in doubt has been refused, if it is needed
                if (answer := reader.stored_answer(row)) != columns.as_answer(column, row[column]):
                    row = row | {column: answer}
        return problem.line, row | {"data_source": row.get("data_source") or problem.source}

    return reader.converted(convert)


class _Reader:
    """The reader of one file or data set, which finds each row's prompt, answer and response."""

    def __init__(self, source: Source, held_out: bool, has_roles: bool) -> None:
        self._source, self._held_out = source, held_out
        self._answer_key: choices.AnswerKey | None = None
        self.builder = PromptBuilder(source, lambda: (row for _, row in self._rows()), has_roles)

    def converted[T](self, convert: Callable[[Problem, Row], T]) -> Iterator[T]:
        """Apply `convert` to each row and its still empty problem. A row's error is given its file and line."""
        path = Path(self._source.path).expanduser()
        name, stem = path.name, path.stem if path.is_file() else self._source.path
        rates, is_empty = self._source.pass_rate, True
        for line, row in self._rows():
            others = {column: value for column, value in row.items() if column != "prompt"}
            try:
                if rates and not rates[0] <= columns.pass_rate(row, self._source.decimal_mark) <= rates[1]:
                    continue
                is_empty, origin = False, str(row.get("data_source") or stem)
                is_rated = rates or columns.PASS_RATE in row
                if is_rated and not self._source.reward and (reward := task_reward(origin)):
                    raise RowError(
                        f"this row is from {origin}, which needs its own reward. Give the file's entry in data.train "
                        f"`reward: {reward}` and `prompt_template: '{{prompt}}'`"
                    )
                yield convert(Problem(f"{name}:{line}", origin, "", None, others), row)
            except UnusedColumnsError as error:
                raise NeedsTemplateError(f"{self._source.path}:{line}", error) from None
            except RowError as error:
                raise InputError(f"{self._source.path}:{line}: {error}.") from None
        if is_empty:
            raise InputError(f"{self._source.path}: no row has a pass_rate within {rates}. Widen that range.")

    def _rows(self) -> tables.Rows:
        return tables.read_rows(self._source, self._known_columns(), self._held_out)

    @cached_property
    def _delimiter(self) -> str:
        return tables.delimiter_of(Path(self._source.path).expanduser(), self._known_columns())

    def _known_columns(self) -> list[str]:
        named = [name for name in self._source.columns.values() if name]
        named += PromptTemplate(self._source.prompt_template or "").columns
        return [*(plain_name(name.partition(".")[0]) for name in named), *columns.KNOWN]

    def column(self, part: Any, row: Row) -> str | None:
        """The column for `part`. None also if it is in doubt, which is an error only where its value is needed."""
        with suppress(RowError):
            return columns.find(part, row, self._source.columns.get(part))[0]
        return None

    def answer(self, row: Row, options: choices.Options | None, is_needed: bool) -> Any:
        """The row's answer. Unless `is_needed` it may lack one, as a reward may read the columns for itself."""
        try:
            answer = self.stored_answer(row)
            # A prompt that came with its letters was made for a reward that may expect the answer as it is.
            came_lettered = not self._source.prompt_template
            if not options or (came_lettered and self.column("answer", row) == columns.VERL_ANSWER):
                return answer
            if self._answer_key is None:
                rows = self.builder.options_and_answers(self.stored_answer)
                self._answer_key = choices.AnswerKey(rows, self._source.choices_from)
            return self._answer_key.answer(answer, options, keeps_text=came_lettered)
        except RowError:
            if is_needed or "answer" in self._source.columns:
                raise
            return None

    def stored_answer(self, row: Row) -> Any:
        """The answer as the row gives it, before any option's position is resolved."""
        answer = columns.as_answer(*columns.require("answer", row, self._source.columns.get("answer")))
        if self._source.suffix not in DELIMITED:
            return answer
        return columns.spreadsheet_answer(answer, row, self._source.decimal_mark, self._delimiter)

    def response(
        self, row: Row, chosen: str | None, options: choices.Options | None, may_be_empty: bool
    ) -> str | Messages:
        """The row's response, from the column `chosen` if one is named."""
        column, value = columns.require("response", row, chosen)
        response = messages.as_text_or_messages("response", value)
        if isinstance(response, list) and response[0]["role"] != "assistant":
            raise RowError("the response must begin with the assistant's message")
        if isinstance(response, list) and not may_be_empty and messages.first_trained(response):
            raise RowError("the response begins with a reply that is marked as not trained. Move it to the prompt")
        calls_a_tool = isinstance(response, list) and any(message.get("tool_calls") for message in response)
        if not (may_be_empty or calls_a_tool or messages.text_of(response)):
            raise RowError("the response is empty")
        if options and column == self.column("answer", row) and choices.readings(value, options):
            answer = self.answer(row, options, is_needed=True)
            return answer if isinstance(answer, str) else response  # an option's position is nothing to imitate
        return response


def _conversation_column(row: Row) -> str | None:
    named = {plain_name(name): name for name in row}
    candidates = [named[name] for name in columns.CONVERSATIONS if name in named]
    return next((name for name in candidates if messages.as_messages("conversation", row[name])), None)


def _generated(source: Source, held_out: bool) -> Iterator[Problem]:
    """A generated task's problems, with any prompt template applied."""
    builder = PromptBuilder(source, lambda: iter(()))
    for problem in generate_task(source, held_out):
        try:
            if source.prompt_template:
                problem = replace(problem, prompt=builder.build(problem.row | {"prompt": problem.prompt}, None).content)
        except RowError as error:
            raise InputError(f"{source.path}: {error}.") from None
        yield problem
