"""The report's data, and the page that joins it with its markup, style and script.

Every part of a run is thinned to a budget, so the page's size does not grow with the run.
"""

import base64
import hashlib
import json
import os
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from moerl.config.loading import flatten
from moerl.config.redaction import redact
from moerl.doctor.diagnosis import diagnose
from moerl.doctor.findings import next_command
from moerl.doctor.history import History, Series
from moerl.errors import InputError
from moerl.report.samples import evenly_spaced, sample_responses
from moerl.runs import files

_MOST_RUNS = 8  # colours that can be told apart
_POINTS = 300
_LOAD_STEPS, _LOAD_CELLS = 150, 1_500_000
_ROLLOUT_STEPS = 16
_SCRIPTS = ("widgets.js", "responses.js", "page.js")
_PHASES = ("collect", "update", "sync", "probe", "eval")


def write_report(paths: list[Path], output: Path | None, response_bytes: float) -> Path:
    """Write one page about these runs, by default into the first, and return its path.

    Their responses take about `response_bytes` of it.
    """
    if len(paths) > _MOST_RUNS:
        raise InputError(f"A report overlays at most {_MOST_RUNS} runs. `moerl compare` takes any number of seeds.")
    histories = [History.read(path) for path in paths]
    output = output or paths[0] / "report.html"
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise InputError(f"--output: name a file that ends in .html, not {output}.")
    files.require_writable(output.parent, "--output")

    runs = [
        {"name": name, **describe_run(history, 1 / len(paths), response_bytes)}
        for name, history in zip(_names(histories), histories, strict=True)
    ]
    data = json.dumps({"runs": runs, "settings": _differing_settings(histories)}, ensure_ascii=False, allow_nan=False)
    assets = resources.files("moerl.report")
    script = "".join((assets / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    before, after = (assets / "page.html").read_text(encoding="utf-8").split("{{data}}")
    # Only this script may run and nothing may be fetched, whatever a model has written.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    head = before.replace("{{digest}}", digest)
    page = head + data.replace("<", "\\u003c") + after.replace("{{script}}", script)
    files.write_bytes(output, page.encode(errors="replace"))
    return output


def describe_run(history: History, share: float, response_bytes: float) -> dict[str, Any]:
    """All that the page shows of one run, ready for JSON. `share` is the run's part of the page's budget."""
    run, recipe, findings = history.run, history.recipe, diagnose(history)
    onsets = [finding.onset_step for finding in findings if finding.is_alarm]
    described = [asdict(item) | {"command": next_command(item, history) if item.overrides else []} for item in findings]
    return {
        "step": history.step,
        "steps": recipe.train.steps,
        "folder": str(run.path),
        "model": recipe.model.path,
        "objective": recipe.objective.name,
        "parent": run.read_manifest().get("parent") if run.manifest.is_file() else None,
        "promotion": files.read_json(run.promotion) if run.promotion.is_file() else None,
        "findings": described,
        "curves": {name: _curve(history[name]) for name in history.names() if name != "step" and history[name]},
        "evaluations": {name: _evaluation(history, name) for name in history.names("eval/", "/accuracy")},
        "load": _expert_load(history, int(_LOAD_CELLS * share)),
        "seconds": {phase: float(history[f"time/{phase}"].values.sum()) for phase in _PHASES},
        "rollouts": sample_responses(history, onsets, max(4, round(_ROLLOUT_STEPS * share)), response_bytes * share),
    }


def _names(histories: list[History]) -> list[str]:
    """What each run is called: its recipe's name, or else its folder, which also tells namesakes apart."""
    paths = [history.run.path.resolve() for history in histories]
    root = os.path.commonpath([path.parent for path in paths])
    given = [history.recipe.name for history in histories]
    return [
        folder if not name else name if given.count(name) == 1 else f"{name} ({folder})"
        for name, folder in zip(given, (str(path.relative_to(root)) for path in paths), strict=True)
    ]


def _differing_settings(histories: list[History]) -> dict[str, list[str]]:
    """Each run's value, with secrets redacted, for the recipe keys in which the runs differ."""
    recipes = [flatten(history.recipe) for history in histories]
    shown = {key: [str(recipe[key]) for recipe in recipes] for key in recipes[0] if key not in ("run_dir", "name")}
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
    kept = evenly_spaced(len(accuracy), _POINTS)
    described: dict[str, Any] = {"steps": accuracy.steps[kept].tolist(), "values": _rounded(accuracy.values[kept])}
    if len(low) == len(high) == len(accuracy):
        described |= {"low": _rounded(low.values[kept]), "high": _rounded(high.values[kept])}
    if gain := history.gain(name):
        first, last, result = gain
        described["gain"] = asdict(result) | {"steps": [first, last]}
    return described


def _expert_load(history: History, cells: int) -> dict[str, Any] | None:
    """Heat maps of the experts' load, of about `cells` bytes: 0 is an eighth of the even load, and 255 eight times."""
    steps = [row["step"] for row in history.rows if history.run.router_statistics(row["step"]).is_file()]
    if not steps:
        return None
    most = min(_LOAD_STEPS, max(2, cells // history.router_statistics(steps[0])["load"].size))
    steps = [steps[index] for index in evenly_spaced(len(steps), most)]
    load = np.stack([history.router_statistics(step)["load"] for step in steps], axis=-1)  # [layers, experts, steps]
    octaves = np.log2(np.clip(load / np.maximum(load.mean(1, keepdims=True), 1e-9), 1 / 8, 8))
    shades = np.round((octaves + 3) / 6 * 255).astype(np.uint8)
    layers = history.layer_numbers(range(len(load)))
    return {"steps": steps, "layers": layers, "experts": load.shape[1], "shades": base64.b64encode(shades).decode()}


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.4g}") for value in values]
