"""Two example environments. Each reads a reply, and returns its answer, or None to end the episode."""

import re
import sqlite3

from moerl.config.data import Source
from moerl.data.problem import plain_name
from moerl.data.tables import read_rows
from moerl.errors import InputError
from moerl.isolation.sandbox import Sandbox

INSTRUCTIONS = {
    "python": "To run Python, write it between <python> and </python>, and end your turn. You will see what it prints.",
    "search": "To search, write a query between <search> and </search>, and end your turn. You will see the results.",
}
_RESULTS = 3


def _last_call(tag: str, reply: str) -> str | None:
    calls = re.findall(f"<{tag}>(.*?)</{tag}>", reply, re.DOTALL)
    return calls[-1] if calls else None


class PythonTool:
    """Each call is a new process, so nothing carries over."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def __call__(self, reply: str) -> str | None:
        if (code := _last_call("python", reply)) is None:
            return None
        outcome = self._sandbox.run(code.strip(), "", self._sandbox.config.timeout)
        late = "\nIt ran out of time." if outcome.status is None else ""
        return (outcome.stdout + outcome.stderr + late).strip() or "It printed nothing."


class SearchTool:
    """BM25 over a local file."""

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
        found = self._index.execute("select * from passages(?) order by rank limit ?", (any_word, _RESULTS))
        return "\n".join(": ".join(filter(None, passage)) for passage in found) or "Nothing was found."
