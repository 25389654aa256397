"""What the page shows of a run. Every part is thinned to a budget, so its size does not grow with the run."""

import base64
import hashlib
import itertools
import json
import os
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from moerl.analysis.comparison import Measured, gain
from moerl.config.loading import flatten
from moerl.config.redaction import redact
from moerl.doctor.diagnosis import diagnose
from moerl.doctor.findings import excerpt, next_command, shortened
from moerl.doctor.history import History, Row, Series
from moerl.errors import InputError
from moerl.runs import files
from moerl.runs.files import read_json

# FOLD: Joining the runs' data with the page's own markup, style and script.
_MOST_RUNS = 8  # colours that can be told apart


def write_report(paths: list[Path], output: Path | None) -> Path:
    if len(paths) > _MOST_RUNS:
        raise InputError(f"A report overlays at most {_MOST_RUNS} runs. `moerl compare` takes any number of seeds.")
    histories = [History.read(path) for path in paths]
    output = output or paths[0] / "report.html"
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise InputError(f"--output: name a file that ends in .html, not {output}.")
    files.require_writable(output.parent, "--output")

    whole = [path.resolve() for path in paths]
    root = os.path.commonpath([path.parent for path in whole])
    runs = [
        {"name": str(path.relative_to(root)), **describe_run(history, share=1 / len(paths))}
        for path, history in zip(whole, histories, strict=True)
    ]
    data = json.dumps({"runs": runs, "settings": differing_settings(histories)}, ensure_ascii=False, allow_nan=False)
    script = _asset("page.js")
    before, after = _asset("page.html").split("{{data}}")
    # Only this script may run and nothing may be fetched, whatever a model has written.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    head = before.replace("{{digest}}", digest)
    page = head + data.replace("<", "\\u003c") + after.replace("{{script}}", script)
    files.write_bytes(output, page.encode(errors="replace"))
    return output


def _asset(name: str) -> str:
    return resources.files("moerl.report").joinpath(name).read_text(encoding="utf-8")


_POINTS = 300
_LOAD_STEPS, _LOAD_CELLS = 150, 1_500_000
_ROLLOUT_STEPS, _GROUPS, _MEMBERS, _CHARACTERS = 16, 3, 8, 2400
_PHASES = ("collect", "update", "sync", "probe", "eval")


def describe_run(history: History, share: float) -> dict[str, Any]:
    """`share` is its part of the page's budget."""
    run, recipe, findings = history.run, history.recipe, diagnose(history)
    onsets = [finding.onset_step for finding in findings if finding.is_alarm]
    return {
        "step": history.step,
        "steps": recipe.train.steps,
        "model": recipe.model.path,
        "objective": recipe.objective.name,
        "parent": run.read_manifest().get("parent") if run.manifest.is_file() else None,
        "promotion": read_json(run.promotion) if run.promotion.is_file() else None,
        "findings": [asdict(own) | {"command": own.overrides and next_command(own, history)} for own in findings],
        "curves": {name: _curve(history[name]) for name in history.names() if name != "step" and history[name]},
        "evaluations": {name: _evaluation(history, name) for name in history.names("eval/", "/accuracy")},
        "load": _load(history, int(_LOAD_CELLS * share)),
        "seconds": {phase: float(history[f"time/{phase}"].values.sum()) for phase in _PHASES},
        "rollouts": _rollouts(history, onsets, max(4, round(_ROLLOUT_STEPS * share))),
    }


def differing_settings(histories: list[History]) -> dict[str, list[str]]:
    every = [flatten(history.recipe) for history in histories]
    shown = {key: [str(own[key]) for own in every] for key in every[0] if key != "run_dir"}
    return {key: list(map(redact, values)) for key, values in shown.items() if len(set(values)) > 1}


def _curve(series: Series) -> dict[str, list[float]]:
    """A long one becomes the mean of each stretch, and its range, in which a spike still shows."""
    if len(series) <= _POINTS:
        return {"steps": series.steps.tolist(), "values": _rounded(series.values)}
    bounds = np.linspace(0, len(series), _POINTS + 1).astype(int)
    return {
        "steps": series.steps[bounds[1:] - 1].tolist(),
        "values": _rounded(np.add.reduceat(series.values, bounds[:-1]) / np.diff(bounds)),
        "low": _rounded(np.minimum.reduceat(series.values, bounds[:-1])),
        "high": _rounded(np.maximum.reduceat(series.values, bounds[:-1])),
    }


def _evaluation(history: History, name: str) -> dict[str, Any]:
    accuracy, low, high = (history[f"eval/{name}/accuracy{end}"] for end in ("", "_low", "_high"))
    kept = _evenly(len(accuracy), _POINTS)
    described: dict[str, Any] = {"steps": accuracy.steps[kept].tolist(), "values": _rounded(accuracy.values[kept])}
    if len(low) == len(high) == len(accuracy):
        described |= {"low": _rounded(low.values[kept]), "high": _rounded(high.values[kept])}
    ends = [history.run.evaluation(name, step) for step in accuracy.steps[[0, -1]]] if len(accuracy) > 1 else []
    if ends and all(path.is_file() for path in ends) and (paired := gain(*map(Measured.read, ends))):
        described["gain"] = asdict(paired)
    return described


def _load(history: History, cells: int) -> dict[str, Any] | None:
    steps = [row["step"] for row in history.rows if history.run.router_statistics(row["step"]).is_file()]
    if not steps:
        return None
    most = min(_LOAD_STEPS, max(2, cells // history.layers(steps[0])["load"].size))
    steps = [steps[index] for index in _evenly(len(steps), most)]
    load = np.stack([history.layers(step)["load"] for step in steps], axis=-1)  # [layers, experts, steps]
    octaves = np.log2(np.clip(load / np.maximum(load.mean(1, keepdims=True), 1e-9), 1 / 8, 8))
    shades = np.round((octaves + 3) / 6 * 255).astype(np.uint8)
    layers = [history.dense_layers + row for row in range(len(load))]
    return {"steps": steps, "layers": layers, "experts": load.shape[1], "shades": base64.b64encode(shades).decode()}


def _rollouts(history: History, onsets: list[int], most: int) -> list[dict[str, Any]]:
    steps = [row["step"] for row in history.rows if history.run.rollouts(row["step"]).is_file()]
    chosen = {steps[index] for index in _evenly(len(steps), most)} | set(onsets[:2]) & set(steps)
    return [{"step": step, "groups": _groups(history.rollouts(step))} for step in sorted(chosen)]


def _groups(rows: list[Row]) -> list[dict[str, Any]]:
    """Those that teach something come first."""
    groups = [list(own) for _, own in itertools.groupby(rows, lambda row: row["group"])]
    groups.sort(key=lambda group: len({row["reward"] for row in group}) == 1)
    return [
        {
            "problem_id": group[0]["problem_id"],
            "prompt": shortened(group[0]["prompt"], _CHARACTERS),
            "responses": [_response(group, index) for index in _evenly(len(group), _MEMBERS)],
        }
        for group in groups[:_GROUPS]
    ]


def _response(group: list[Row], rank: int) -> dict[str, Any]:
    row = sorted(group, key=lambda own: -own["advantage"])[rank]
    parts = {key: row[key] for key in ("advantage", "overlong_penalty", "kl_penalty") if key in row}
    finite = {key: value for key, value in parts.items() if np.isfinite(value)}
    return excerpt(row, _CHARACTERS) | finite | {"tokens": len(row["response_ids"])}


def _evenly(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.4g}") for value in values]
