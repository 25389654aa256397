"""The report's data, and the page that joins it with its markup, style and script.

Every part of a run is thinned to a budget, so the page's size does not grow with the run.
"""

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

from moerl.analysis.comparison import gain
from moerl.analysis.episodes import response_tokens
from moerl.analysis.outlines import excerpt, shortened
from moerl.config.loading import flatten
from moerl.config.redaction import redact
from moerl.doctor.diagnosis import diagnose
from moerl.doctor.findings import next_command
from moerl.doctor.history import History, Row, Series
from moerl.errors import InputError
from moerl.runs import files

_MOST_RUNS = 8  # colours that can be told apart
_POINTS = 300
_LOAD_STEPS, _LOAD_CELLS = 150, 1_500_000
_ROLLOUT_STEPS, _GROUPS, _MEMBERS, _CHARACTERS = 16, 3, 8, 2400
_PHASES = ("collect", "update", "sync", "probe", "eval")


def write_report(paths: list[Path], output: Path | None) -> Path:
    """Write one page about these runs, by default into the first, and return its path."""
    if len(paths) > _MOST_RUNS:
        raise InputError(f"A report overlays at most {_MOST_RUNS} runs. `moerl compare` takes any number of seeds.")
    histories = [History.read(path) for path in paths]
    output = output or paths[0] / "report.html"
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise InputError(f"--output: name a file that ends in .html, not {output}.")
    files.require_writable(output.parent, "--output")

    absolute = [path.resolve() for path in paths]
    root = os.path.commonpath([path.parent for path in absolute])
    folders = [str(path.relative_to(root)) for path in absolute]
    names = [history.recipe.name or folder for history, folder in zip(histories, folders, strict=True)]
    runs = [  # the seeds and the branches of a run may share its name
        {"name": name if names.count(name) == 1 else folder, **describe_run(history, share=1 / len(paths))}
        for name, folder, history in zip(names, folders, histories, strict=True)
    ]
    data = json.dumps({"runs": runs, "settings": _differing_settings(histories)}, ensure_ascii=False, allow_nan=False)
    assets = resources.files("moerl.report")
    script = (assets / "page.js").read_text(encoding="utf-8")
    before, after = (assets / "page.html").read_text(encoding="utf-8").split("{{data}}")
    # Only this script may run and nothing may be fetched, whatever a model has written.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    head = before.replace("{{digest}}", digest)
    page = head + data.replace("<", "\\u003c") + after.replace("{{script}}", script)
    files.write_bytes(output, page.encode(errors="replace"))
    return output


def describe_run(history: History, share: float) -> dict[str, Any]:
    """All that the page shows of one run, ready for JSON. `share` is the run's part of the page's budget."""
    run, recipe, findings = history.run, history.recipe, diagnose(history)
    onsets = [finding.onset_step for finding in findings if finding.is_alarm]
    described = [asdict(item) | {"command": next_command(item, history) if item.overrides else []} for item in findings]
    return {
        "step": history.step,
        "steps": recipe.train.steps,
        "model": recipe.model.path,
        "objective": recipe.objective.name,
        "parent": run.read_manifest().get("parent") if run.manifest.is_file() else None,
        "promotion": files.read_json(run.promotion) if run.promotion.is_file() else None,
        "findings": described,
        "curves": {name: _curve(history[name]) for name in history.names() if name != "step" and history[name]},
        "evaluations": {name: _evaluation(history, name) for name in history.names("eval/", "/accuracy")},
        "load": _expert_load(history, int(_LOAD_CELLS * share)),
        "seconds": {phase: float(history[f"time/{phase}"].values.sum()) for phase in _PHASES},
        "rollouts": _rollouts(history, onsets, max(4, round(_ROLLOUT_STEPS * share))),
    }


def _differing_settings(histories: list[History]) -> dict[str, list[str]]:
    """Each run's value, with secrets redacted, for the recipe keys in which the runs differ."""
    recipes = [flatten(history.recipe) for history in histories]
    shown = {key: [str(recipe[key]) for recipe in recipes] for key in recipes[0] if key != "run_dir"}
    return {key: list(map(redact, values)) for key, values in shown.items() if len(set(values)) > 1}


def _curve(series: Series) -> dict[str, list[float]]:
    """A metric's points. A long series becomes each stretch's mean and range, in which a spike still shows."""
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
    """A held-out set's accuracy curve, with its intervals and the paired gain from first to last."""
    accuracy, low, high = (history[f"eval/{name}/accuracy{end}"] for end in ("", "_low", "_high"))
    kept = _evenly_spaced(len(accuracy), _POINTS)
    described: dict[str, Any] = {"steps": accuracy.steps[kept].tolist(), "values": _rounded(accuracy.values[kept])}
    if len(low) == len(high) == len(accuracy):
        described |= {"low": _rounded(low.values[kept]), "high": _rounded(high.values[kept])}
    ends = [history.run.evaluation(name, step) for step in accuracy.steps[[0, -1]]] if len(accuracy) > 1 else []
    if ends and all(path.is_file() for path in ends) and (paired := gain(*ends)):
        described["gain"] = asdict(paired)
    return described


def _expert_load(history: History, cells: int) -> dict[str, Any] | None:
    """Heat maps of the experts' load, of about `cells` bytes: 0 is an eighth of the even load, and 255 eight times."""
    steps = [row["step"] for row in history.rows if history.run.router_statistics(row["step"]).is_file()]
    if not steps:
        return None
    most = min(_LOAD_STEPS, max(2, cells // history.router_statistics(steps[0])["load"].size))
    steps = [steps[index] for index in _evenly_spaced(len(steps), most)]
    load = np.stack([history.router_statistics(step)["load"] for step in steps], axis=-1)  # [layers, experts, steps]
    octaves = np.log2(np.clip(load / np.maximum(load.mean(1, keepdims=True), 1e-9), 1 / 8, 8))
    shades = np.round((octaves + 3) / 6 * 255).astype(np.uint8)
    layers = history.layer_numbers(range(len(load)))
    return {"steps": steps, "layers": layers, "experts": load.shape[1], "shades": base64.b64encode(shades).decode()}


def _rollouts(history: History, onsets: list[int], most: int) -> list[dict[str, Any]]:
    """A few groups from each of `most` evenly spaced steps, and from the onsets of the first two alarms."""
    steps = [row["step"] for row in history.rows if history.run.rollouts(row["step"]).is_file()]
    chosen = {steps[index] for index in _evenly_spaced(len(steps), most)} | (set(onsets[:2]) & set(steps))
    return [{"step": step, "groups": _groups(files.read_jsonl(history.run.rollouts(step)))} for step in sorted(chosen)]


def _groups(rows: list[Row]) -> list[dict[str, Any]]:
    """A few of a step's groups, untied ones first."""
    groups = [list(group) for _, group in itertools.groupby(rows, lambda row: row["group"])]
    groups.sort(key=lambda group: len({row["reward"] for row in group}) == 1)
    return [
        {
            "problem_id": group[0]["problem_id"],
            "prompt": shortened(min(group, key=lambda row: row.get("segments", 1))["prompt"], _CHARACTERS),
            "responses": [_response(group, index) for index in _evenly_spaced(len(group), _MEMBERS)],
        }
        for group in groups[:_GROUPS]
    ]


def _response(group: list[Row], rank: int) -> dict[str, Any]:
    """The group's response at `rank`, counting from the highest advantage."""
    row = sorted(group, key=lambda member: -member["advantage"])[rank]
    parts = {key: row[key] for key in ("advantage", "overlong_penalty", "kl_penalty") if key in row}
    finite = {key: value for key, value in parts.items() if np.isfinite(value)}
    return excerpt(row, _CHARACTERS) | finite | {"tokens": response_tokens(row)}


def _evenly_spaced(count: int, most: int) -> np.ndarray:
    """At most `most` indices, spread evenly over `count` items."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.4g}") for value in values]
