"""The agent behind `environment.name`, and the two built-in step functions.

A step function answers one reply. It returns what the model reads next, or else ends the episode.
"""

import asyncio
import copy
import re
import sqlite3
from collections.abc import Callable, Mapping
from typing import Any

from moerl.config.task import EnvironmentConfig, SandboxConfig, Source
from moerl.config.user_code import describe_result, import_function, wanted_arguments
from moerl.data.problem import plain_name
from moerl.data.tables import read_rows
from moerl.environments.agent import EpisodeHandle, Outcome
from moerl.environments.client import Chat
from moerl.errors import InputError, RunError
from moerl.isolation.coroutines import call
from moerl.isolation.sandbox import Sandbox
from moerl.rewards.user_function import as_score

INSTRUCTIONS = {
    "python": "To run Python, write it between <python> and </python>, and end your turn. You will see what it prints.",
    "search": "To search, write a query between <search> and </search>, and end your turn. You will see the results.",
}
"""The system prompt of each built-in environment, for a recipe that has none."""
_SEARCH_RESULTS = 3
OFFERED = ("reply", "messages", "answer", "row", "state")
"""The parameters that a step function may take."""


class StepAgent:
    """The loop that gives each of the model's replies to a step function, and its output back to the model."""

    def __init__(self, config: EnvironmentConfig, sandbox: SandboxConfig) -> None:
        assert config.name is not None
        self._config = config
        self._step: Callable[..., Any]
        if config.name == "python":
            self._step = _in_turns(_PythonTool(Sandbox(sandbox)))
        elif config.corpus is not None:
            self._step = _in_turns(_SearchTool(config.corpus))
        else:
            self._step = import_function("environment.name", config.name)
        self._wanted = wanted_arguments("environment.name", config.name, self._step, OFFERED)

    async def __call__(self, episode: EpisodeHandle) -> Outcome:
        messages = copy.deepcopy(episode.messages)
        offered = {"answer": episode.answer, "row": episode.row, "state": {}}
        async with Chat(episode, self._config, tool_choice="none") as chat:
            while choice := await chat.reply():
                messages.append({"role": "assistant", "content": choice["text"]})
                # To a built-in tool, a call inside reasoning is only a draft.
                reply = choice["text_with_special"] if self._config.user_functions else choice["message"]["content"]
                offered |= {"reply": reply, "messages": list(map(dict, messages))}
                output = await call(self._step, **{name: offered[name] for name in self._wanted})
                if output is None:
                    break
                if isinstance(output, Mapping):
                    return Outcome(as_score(output))
                if not isinstance(output, str):
                    raise RunError(f"it returned {describe_result(output)}, instead of text, None or {{'score': ...}}")
                messages.append({"role": self._config.role, "content": output})
                chat.add_output(output)
        return Outcome()


def _in_turns(tool: Callable[[str], str | None]) -> Callable[..., Any]:
    """The tool with one call at a time in each worker. Hundreds of programs at once would all run out of time."""
    lock = asyncio.Lock()

    async def step(reply: str) -> str | None:
        async with lock:
            return await call(tool, reply)

    return step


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
        self._index = sqlite3.connect("", check_same_thread=False)  # spills to a temporary file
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
