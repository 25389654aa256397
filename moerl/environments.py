"""Environments for multi-turn episodes: the runner of a user's function, and two built-in examples.

An environment is a function of the episode so far. It returns what the model reads next, or None to end the episode.
Any worker may run it, so what must last goes in `state`.
"""

import asyncio
import inspect
import re
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from moerl.config.redaction import redact_known
from moerl.config.task import EnvironmentConfig, SandboxConfig, Source
from moerl.config.user_code import describe_result, import_function, wanted_arguments
from moerl.data.problem import Messages, plain_name
from moerl.data.tables import read_rows
from moerl.errors import InputError, RunError
from moerl.isolation.pool import WorkerPool
from moerl.isolation.sandbox import Sandbox

INSTRUCTIONS = {
    "python": "To run Python, write it between <python> and </python>, and end your turn. You will see what it prints.",
    "search": "To search, write a query between <search> and </search>, and end your turn. You will see the results.",
}
"""The system prompt of each built-in environment, for a recipe that has none."""
_SEARCH_RESULTS = 3


@dataclass(frozen=True)
class Turn:
    """An episode after one of the model's replies. An environment's function asks for these fields by name."""

    reply: str
    """The model's latest reply, with any special tokens but the one that ended it."""
    messages: Messages
    """The prompt and all turns so far."""
    answer: Any
    """The problem's answer, as the reward gets it."""
    row: dict[str, Any]
    """The problem's columns."""
    state: dict[str, Any]
    """What the function keeps between the turns of an episode. It changes this in place."""


class EnvironmentRunner:
    """The runner of a recipe's environment: it loads the user's function or a built-in one, and calls it each turn."""

    def __init__(self, config: EnvironmentConfig, sandbox: SandboxConfig) -> None:
        assert config.name is not None
        self._step: Callable[..., Any]
        if config.name == "python":
            self._step = _PythonTool(Sandbox(sandbox))
        elif config.corpus is not None:
            self._step = _SearchTool(config.corpus)
        else:
            self._step = import_function("environment.name", config.name)
        offered = [field.name for field in fields(Turn)]
        self._wanted = wanted_arguments("environment.name", config.name, self._step, offered)
        self._loop = asyncio.Runner()

    def __call__(self, turn: Turn) -> tuple[str | None, dict[str, Any]]:
        """Return what the model reads next, or None if the episode is over; and the new state."""
        output = self._step(**{name: getattr(turn, name) for name in self._wanted})
        output = self._loop.run(output) if inspect.iscoroutine(output) else output
        if not isinstance(output, str | None):
            raise RunError(f"it returned {describe_result(output)}, instead of text or None")
        return output and redact_known(output), turn.state  # tools often pass an exception's text on to the model


def describe(pool: WorkerPool, environment: EnvironmentConfig, sandbox: SandboxConfig) -> list[dict[str, Any]] | None:
    """Load an environment in a worker, and return its tools' JSON schemas. Raises `InputError` if it is unusable."""
    if environment.name:
        return pool.describe(partial(EnvironmentRunner, environment, sandbox))
    return pool.describe(partial(_Functions, environment))


class _Functions:
    """An environment's tools or its agent, loaded in a worker."""

    def __init__(self, config: EnvironmentConfig) -> None:
        from transformers.utils import get_json_schema

        if config.agent:
            import_function("environment.agent", config.agent)
        tools = [import_function("environment.tools", name) for name in config.tools]
        self.description = list(map(get_json_schema, tools)) or None


class _PythonTool:
    """The `python` environment, which runs a reply's code. Each call is a new process, so nothing carries over."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def __call__(self, reply: str) -> str | None:
        if (code := _last_call("python", reply)) is None:
            return None
        outcome = self._sandbox.run(code.strip(), "", self._sandbox.config.timeout)
        late = "\nIt ran out of time." if outcome.status is None else ""
        return (outcome.stdout + outcome.stderr + late).strip() or "It printed nothing."


class _SearchTool:
    """The `search` environment, which answers a reply's query by BM25 over a local corpus."""

    def __init__(self, corpus: str) -> None:
        self._index = sqlite3.connect("")  # spills to a temporary file
        self._index.execute("create virtual table passages using fts5(title, text, tokenize='porter unicode61')")
        for line, stored in read_rows(Source(path=corpus), ("text", "title")):
            row = {plain_name(name): value for name, value in stored.items()}
            if not isinstance(row.get("text"), str):
                raise InputError(f"{corpus}:{line}: a passage needs a 'text' column, but this has {list(stored)}.")
            self._index.execute("insert into passages values (?, ?)", (str(row.get("title") or ""), row["text"]))

    def __call__(self, reply: str) -> str | None:
        if (query := _last_call("search", reply)) is None:
            return None
        any_word = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)[:64]) or '""'
        found = self._index.execute("select * from passages(?) order by rank limit ?", (any_word, _SEARCH_RESULTS))
        return "\n".join(": ".join(filter(None, passage)) for passage in found) or "Nothing was found."


def _last_call(tag: str, reply: str) -> str | None:
    """The text between the reply's last pair of these tags, if it has one."""
    calls = re.findall(f"<{tag}>(.*?)</{tag}>", reply, re.DOTALL)
    return calls[-1] if calls else None
