"""Graded episodes as rows of the run directory, and those rows as metrics."""

import itertools
from collections import defaultdict
from statistics import fmean
from typing import Any

from moerl.analysis.evaluation import Evaluation, row_accuracy
from moerl.config.schema import Recipe
from moerl.rewards.grader import Grade
from moerl.rollout.episodes import Episode

Row = dict[str, Any]


def as_row(episode: Episode, prompt: str, response: str, grade: Grade, recipe: Recipe) -> Row:
    versions = [version for turn in episode.versions for version in turn.tolist()]
    row = {
        "problem_id": episode.problem.id,
        "prompt": prompt,
        "response": response,
        "answer": None if episode.problem.answer is None else str(episode.problem.answer),
        **grade.as_fields(),
        "finish": episode.finish,
        "policy_version": min(versions),
        "prompt_ids": episode.prompt_ids,
        "response_ids": episode.ids,
    }
    if recipe.rollout.max_staleness:
        row["token_versions"] = [[version, len(list(tokens))] for version, tokens in itertools.groupby(versions)]
    if recipe.environment.name:
        mask = list(map(int, episode.is_own))
        row |= {"response_mask": mask, "turns": len(episode.logprobs), "tool_calls": len(episode.turns) // 2}
    return row


def rollout_metrics(rows: list[Row], by_source: bool) -> dict[str, float]:
    """A response with a fault counts in no reward but the share of faults."""
    values = defaultdict[str, list[float]](list)
    for row in rows:
        length = sum(row["response_mask"]) if "turns" in row else len(row["response_ids"])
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
    return {name: fmean(own) for name, own in values.items()}


def staleness_metrics(rows: list[Row], version: int) -> dict[str, float]:
    """How far the tokens' weights lag `version`, which trains on them."""
    lags, tokens = zip(*((version - own, count) for row in rows for own, count in row["token_versions"]), strict=True)
    return {"staleness/mean": fmean(lags, tokens), "staleness/max": max(lags)}


def evaluation_metrics(name: str, rows: list[Row]) -> dict[str, float]:
    return Evaluation(rows).metrics(name)
