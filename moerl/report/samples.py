"""The responses that a report holds: as many whole ones as fit in its budget, from steps across the run.

A real step has thousands of responses of 100 kB each. So its file is read only until the step's share is full, and
what is chosen is stored compressed.
"""

import base64
import gzip
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from moerl.analysis.evaluation import row_accuracy
from moerl.analysis.responses import Row, parts_of, read_responses
from moerl.analysis.search import grades_of
from moerl.config.redaction import redact
from moerl.doctor.history import History

_MOST_SETS = 4
_GROUPS_SEEN = 64
"""A step's file is not searched further than this for untied groups."""
_MOST_COMPRESSION = 8
"""A loop compresses to nothing, but the browser must still hold it."""
_FIGURES = ("correctness", "reward", "advantage", "overlong_penalty", "kl_penalty", "turns", "segments", "tokens")


def sample_responses(history: History, onsets: list[int], most_steps: int, budget: float) -> list[dict[str, Any]]:
    """Groups from evenly spaced steps, from the first two onsets, and from each set's first and last evaluation.

    They take about `budget` bytes, but each file gives at least one group.
    """
    run = history.run
    stored = [row["step"] for row in history.rows if run.rollouts(row["step"]).is_file()]
    steps = {stored[index] for index in evenly_spaced(len(stored), most_steps)} | (set(onsets[:2]) & set(stored))
    files = {f"step {step}": run.rollouts(step) for step in sorted(steps, reverse=True)}
    for name in run.evaluated_sets()[:_MOST_SETS]:
        evaluated = run.evaluated_steps(name)
        files |= {f"{name} at step {step}": run.evaluation(name, step) for step in (evaluated[-1], evaluated[0])}
    chosen = {label: _choose(path, budget / len(files)) for label, path in files.items()}
    return [{"label": label, "groups": _compressed(_as_json(groups))} for label, groups in chosen.items() if groups]


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """At most `most` indices, spread evenly over `count` items."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _choose(path: Path, budget: float) -> list[dict[str, Any]]:
    """The first groups of a file that fit in `budget`, untied ones first. A large group is thinned."""
    chosen: list[dict[str, Any]] = []
    spent = 0.0
    for rows in _untied_first(path):
        group, cost = _thinned(rows, budget / 2)
        if chosen and spent + cost > budget:
            break
        chosen.append(group)
        spent += cost
    return chosen


def _untied_first(path: Path) -> Iterator[list[Row]]:
    """A file's first groups, one at a time. It is read a second time for the tied ones, so as to hold none."""
    for wants_tied in (False, True):
        written = (row for row in read_responses(path, needs_text=False) if isinstance(row.get("response"), str))
        groups = itertools.groupby(written, lambda row: row.get("group", row["problem_id"]))
        for _, members in itertools.islice(groups, _GROUPS_SEEN):
            rows = list(members)
            # An evaluation has no rewards, and keeps its order, so that two of them show the same problems.
            if ("reward" in rows[0] and len({row["reward"] for row in rows}) == 1) == wants_tied:
                yield rows


def _thinned(rows: list[Row], budget: float) -> tuple[dict[str, Any], float]:
    """A group as the page shows it, and its cost. It is halved until it fits, but keeps its best and its worst."""
    ranked = sorted(rows, key=lambda row: (_finite(row.get("advantage")) or 0, row_accuracy(row) or 0), reverse=True)
    prompt = min(rows, key=lambda row: row.get("segments", 1)).get("prompt", "")
    count = len(rows)
    while True:
        group = {
            "problem_id": str(rows[0]["problem_id"]),
            "prompt": prompt,
            "answer": rows[0].get("answer"),
            "size": len(rows),
            "responses": [_described(ranked[index]) for index in evenly_spaced(len(rows), count)],
        }
        text = _as_json(group)
        cost = max(len(_compressed(text)), len(text) / _MOST_COMPRESSION)
        if cost <= budget or count <= 2:
            return group, cost
        count = max(2, min(count // 2, math.floor(count * budget / cost)))


def _described(row: Row) -> dict[str, Any]:
    """A whole response in its parts, with its grades and any fault, whose secrets are redacted."""
    figures = {key: row[key] for key in _FIGURES if _finite(row.get(key)) is not None}
    return {
        "grades": grades_of(row),
        "figures": figures,
        "auxiliary": row.get("auxiliary", {}),
        "limit": row.get("limit"),
        "fault": redact(row["fault"]) if row.get("fault") else None,
        "parts": list(map(asdict, parts_of(row))),
    }


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _as_json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="replace")


def _compressed(text: bytes) -> str:
    return base64.b64encode(gzip.compress(text, compresslevel=6, mtime=0)).decode()
