"""Graded episodes as rows of the run directory, and those rows as metrics."""

from collections import defaultdict
from statistics import fmean
from typing import Any

import numpy as np

from moerl.analysis.evaluation import row_accuracy
from moerl.collector.episodes import Episode, Segment
from moerl.config.schema import Recipe
from moerl.rewards.grader import Grade
from moerl.rewards.sample import Sample

Row = dict[str, Any]


def as_row(episode: Episode, segments: list[Segment], sample: Sample, recipe: Recipe) -> Row:
    """An episode as a row of the run's rollouts, less its grade. Its prompt and response are its last reply's."""
    versions = np.concatenate([segment.versions for segment in segments] or [np.zeros(0, int)])
    row: Row = {
        "problem_id": episode.problem.id,
        "prompt": sample.prompt_text,
        "response": sample.response,
        "answer": None if episode.problem.answer is None else str(episode.problem.answer),
        "finish": "length" if episode.is_truncated else "stop",
        "policy_version": int(versions.min()) if len(versions) else None,
        "prompt_ids": sample.prompt_ids,
        "response_ids": sample.ids,
    }
    if recipe.rollout.max_staleness:
        starts = np.flatnonzero(np.diff(versions, prepend=-1))
        row["token_versions"] = np.column_stack([versions[starts], np.diff(starts, append=len(versions))]).tolist()
    if episode.problem.environment:
        last = episode.last_of(segments)
        row |= {
            "response_mask": last.as_fields()["response_mask"] if last else [],
            "turns": len(episode.turns),
            "tool_calls": episode.tool_calls,
            "malformed_calls": episode.malformed_calls,
            "tool_errors": episode.tool_errors,
            "segments": len(segments),
            "limit": episode.limit,
            "messages": sample.turns,
            "other_segments": [segment.as_fields() for segment in segments if segment is not last],
        }
    return row


def with_grade(row: Row, grade: Grade) -> Row:
    """The row with its grade, which stands next to the answer, where people look for it."""
    return {key: row[key] for key in ("problem_id", "prompt", "response", "answer")} | grade.as_fields() | row


def rollout_metrics(rows: list[Row], by_source: bool) -> dict[str, float]:
    """The means over a step's rows. A response with a fault counts in no reward but the share of faults."""
    values = defaultdict[str, list[float]](list)
    for row in rows:
        length = len(row["response_ids"])
        if "turns" in row:
            length = sum(sum(segment["response_mask"]) for segment in (row, *row["other_segments"]))
            values["response/limited"].append(row["limit"] is not None)
        values["reward/faults"].append("fault" in row)
        values["response/length"].append(length)
        if (accuracy := row_accuracy(row)) is not None:
            values["reward/accuracy"].append(accuracy)
            values["response/length_right" if accuracy == 1 else "response/length_wrong"].append(length)
        values["response/truncated"].append(row["finish"] == "length")
        for key, metric in (
            ("reward", "reward/mean"),
            ("correctness", "reward/correctness"),
            ("extracted", "reward/extracted"),
            ("overlong_penalty", "reward/overlong_penalty"),
            ("turns", "response/turns"),
            ("tool_calls", "response/tool_calls"),
            ("malformed_calls", "response/malformed_calls"),
            ("tool_errors", "response/tool_errors"),
            ("segments", "response/segments"),
        ):
            if row.get(key) is not None:
                values[metric].append(row[key])
        for name, value in row.get("auxiliary", {}).items():
            values[f"reward/auxiliary/{name}"].append(value)
        for name, value in row.get("extras", {}).items():
            values[f"reward/extra/{name}"].append(value)
        if by_source and "fault" not in row:
            values[f"reward/source/{row['problem_id'].rpartition(':')[0]}"].append(row["correctness"])
    if values.get("reward/accuracy") == values.get("reward/correctness"):
        values.pop("reward/accuracy", None)
    return {name: fmean(column) for name, column in values.items()}


def staleness_metrics(rows: list[Row], version: int) -> dict[str, float]:
    """How far the tokens' weights lag `version`, which trains on them."""
    runs = [run for row in rows for run in row["token_versions"]]
    lags, tokens = [version - sampled_by for sampled_by, _ in runs], [count for _, count in runs]
    return {"staleness/mean": fmean(lags, tokens), "staleness/max": max(lags)}
