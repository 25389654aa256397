"""Plain pip, in a fresh environment outside the checkout. Each case downloads several gigabytes."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.jobs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quickstart_learns_after_an_install(tmp_path, source):
    """The wheel gets the vllm extra. The git URL, which installs the last commit, goes without."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command, status=0):
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert process.returncode == status, process.stdout[-3000:] + process.stderr[-3000:]
        return process.stdout + process.stderr

    run(sys.executable, "-m", "venv", "venv")
    pip, train = "venv/bin/pip", ["venv/bin/moerl", "train", "quickstart"]
    if source == "wheel":
        run(pip, "wheel", "--no-deps", "--wheel-dir=dist", ROOT)
        run(pip, "install", f"{next(tmp_path.glob('dist/*.whl'))}[vllm]")
    else:
        run(pip, "install", f"git+file://{ROOT}")
        train.append(key := "rollout.engine=transformers")
        assert key in run(*train[:-1], status=2)
    assert next(tmp_path.glob("venv/lib/*/site-packages/moerl")).joinpath("py.typed").exists()
    run(*train)
    compared = run(
        "venv/bin/moerl", "compare", "runs/quickstart/eval/addition/step_000000.jsonl", "runs/quickstart", "--json"
    )
    assert json.loads(compared)["interval"][0] > 0.05
