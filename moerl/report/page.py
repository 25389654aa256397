"""Joining the runs' data with the page's own markup, style and script."""

import base64
import hashlib
import json
import os
from importlib import resources
from pathlib import Path

from moerl.doctor.history import History
from moerl.errors import InputError
from moerl.report.contents import describe_run, differing_settings
from moerl.runs import files

_MOST_RUNS = 8  # colours that can be told apart
_SCRIPTS = ("dom.js", "chart.js", "sections.js")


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
    script = "".join(map(_asset, _SCRIPTS))
    before, after = _asset("page.html").split("{{data}}")
    # Only this script may run and nothing may be fetched, whatever a model has written.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    head = before.replace("{{digest}}", digest).replace("{{style}}", _asset("page.css"))
    page = head + data.replace("<", "\\u003c") + after.replace("{{script}}", script)
    files.write_bytes(output, page.encode(errors="replace"))
    return output


def _asset(name: str) -> str:
    return resources.files("moerl.report").joinpath(name).read_text(encoding="utf-8")
