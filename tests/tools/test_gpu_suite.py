import json
import subprocess
import sys

import pytest

from moerl.config.loading import load_recipe
from moerl.models.spec import ModelSpec
from moerl.models.tiny import describe_tiny_moe
from moerl.planning.placement import place
from moerl.rollout.vllm_server import server_command
from tests.support.jobs import ROOT
from tools import gpu_suite

SUITE = [sys.executable, ROOT / "tools/gpu_suite.py"]


@pytest.mark.slow
def test_the_cpu_rehearsal_tests_learns_benchmarks_and_says_what_it_skipped(tmp_path, monkeypatch):
    monkeypatch.setenv("MOERL_TEST_DATA", str(tmp_path))
    process = subprocess.run([*SUITE, "--cpu"], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    report = json.loads((tmp_path / "gpu_suite.json").read_text())
    tests, learning, benchmark = (report["stages"][name] for name in ("tests", "learning", "benchmark: tiny"))
    assert tests["passed"] >= 10
    assert learning["accuracy_after"] > learning["accuracy_before"] + 0.05
    assert benchmark["data"] == "synthetic" and benchmark["cases"]["main"]["trl"]["train_tokens_per_second"] > 0
    assert all(any(word in item for item in report["skipped"]) for word in ("vLLM", "--cpu", "GSM8K"))


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_full_rehearsal_verifies_learns_and_times_colocation(tmp_path):
    command = [*SUITE, "--cpu", "--full", "--only=colocation"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    report = json.loads((tmp_path / "gpu_suite.json").read_text())
    assert list(report["stages"]) == ["verify: colocation", "learning: colocation", "throughput on 1: colocation"]
    assert report["stages"]["throughput on 1: colocation"]["response_tokens_per_second"] > 0
    assert "verify: NCCL, which needs 2 GPUs" in report["skipped"]


@pytest.mark.parametrize("name", gpu_suite.VERIFIED | gpu_suite.LEARNT)
def test_each_stage_of_the_full_suite_fills_its_cards_and_uses_the_transport_that_it_names(name, tmp_path):
    cards, overrides = (gpu_suite.VERIFIED | gpu_suite.LEARNT)[name]
    recipe = load_recipe("quickstart", [f"cluster.max_gpus={cards}", *overrides])
    describe_tiny_moe(tmp_path)
    spec = ModelSpec.read(tmp_path)
    placement = place(recipe, spec.arch, visible_gpus=8)
    command = " ".join(server_command(spec, recipe, placement, placement.servers[0], "http://127.0.0.1:1", 100))
    assert max(placement.server_cards) == cards - 1
    assert ("--enable-sleep-mode" in command) == name.startswith("colocation")
    assert ('"nccl"' in command) == name.startswith(("NCCL", "overlap"))
    assert ('"ipc"' in command) == name.startswith(("CUDA IPC", "colocation", "te"))


def test_without_a_gpu_it_does_not_quietly_use_the_cpu(tmp_path):
    process = subprocess.run(SUITE, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 2 and "no GPU is visible" in process.stderr
