import json
import subprocess
import sys

import pytest

from tests.support.jobs import ROOT

SUITE = [sys.executable, ROOT / "tools/gpu_suite.py"]


@pytest.mark.slow
def test_the_cpu_rehearsal_tests_learns_benchmarks_and_says_what_it_skipped(tmp_path, monkeypatch):
    monkeypatch.setenv("MOERL_TEST_DATA", str(tmp_path))
    process = subprocess.run([*SUITE, "--cpu"], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    report = json.loads((tmp_path / "gpu_suite.json").read_text())
    tests, learning, benchmark = (report["stages"][name] for name in ("tests", "learning", "benchmark"))
    assert tests["passed"] >= 10
    assert learning["accuracy_after"] > learning["accuracy_before"] + 0.05
    assert benchmark["data"] == "synthetic" and benchmark["padded_tokens"]["transformers"] > benchmark["packed_tokens"]
    assert all(any(word in item for item in report["skipped"]) for word in ("vLLM", "--cpu", "GSM8K"))


def test_without_a_gpu_it_does_not_quietly_use_the_cpu(tmp_path):
    process = subprocess.run(SUITE, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 2 and "no GPU is visible" in process.stderr
