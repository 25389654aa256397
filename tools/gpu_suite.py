"""Checks moerl on this machine's GPU: the GPU-marked tests, a short learning run and the benchmark.

    python tools/gpu_suite.py [--output FILE] [--cpu]

It works offline from a bare checkout, without vLLM or Transformer Engine. `--cpu` rehearses it without a GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
NEVER_COVERED = [
    "vLLM: the learning run samples with the in-process engine",
    "several GPUs: every kind of parallelism over NCCL",
]


class StageFailed(Exception):
    pass


@dataclass(frozen=True)
class Suite:
    cpu: bool
    scratch: Path
    skipped: list[str]

    def python(self, *arguments: str, seconds: int) -> subprocess.CompletedProcess[str]:
        """On a GPU, the stages' limits add up to under ten minutes."""
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
        if self.cpu:
            environment["CUDA_VISIBLE_DEVICES"] = ""
            seconds *= 3
        try:
            command = [sys.executable, *arguments]
            return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            raise StageFailed(f"It did not end within {seconds} seconds.") from None

    def tests(self) -> dict[str, Any]:
        results = self.scratch / "tests.xml"
        selection = ["-m", "gpu"] if self.cpu else ["--gpu"]
        report = [f"--junit-xml={results}", "--override-ini=junit_family=xunit1"]
        process = self.python("-m", "pytest", "-q", "--tb=short", *report, *selection, seconds=240)
        require_success(process)
        cases = list(ElementTree.parse(results).iter("testcase"))
        skips = [f"{case.get('name')}: {skip.get('message')}" for case in cases for skip in case.iter("skipped")]
        self.skipped.extend(skips)
        figures = {own.get("name", ""): own.get("value") for case in cases for own in case.iter("property")}
        return {"passed": len(cases) - len(skips), **figures}

    def learning(self) -> dict[str, Any]:
        run = self.scratch / "run"
        overrides = [f"run_dir={run}", "rollout.engine=transformers", "cluster.trainer_ranks=1", "train.steps=60"]
        require_success(self.python("-m", "moerl", "train", "quickstart", *overrides, seconds=170))
        rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        before, after = (rows[index]["eval/addition/accuracy"] for index in (0, -1))
        if after < before + 0.05:
            raise StageFailed(f"Held-out accuracy went from {before:.3f} to {after:.3f}; it should gain 0.05.")
        return {
            "accuracy_before": before,
            "accuracy_after": after,
            "largest_mismatch_kl": max(row["mismatch/kl"] for row in rows[1:]),
            "seconds_per_step": sum(row["time/step"] for row in rows[1:]) / len(rows[1:]),
        }

    def benchmark(self) -> dict[str, Any]:
        solutions = Path(os.environ.get("MOERL_TEST_DATA", ROOT.parent / "shared")) / "data/gsm8k/model_solutions.jsonl"
        options = ["--size=tiny"] if self.cpu else []
        if not solutions.is_file():
            self.skipped.append(
                "the benchmark on GSM8K's text, which is not under MOERL_TEST_DATA: it used --synthetic"
            )
            options.append("--synthetic")
        process = self.python("tools/benchmark.py", "--json", *options, seconds=180)
        require_success(process)
        return json.loads(process.stdout)


def require_success(process: subprocess.CompletedProcess[str]) -> None:
    if process.returncode:
        raise StageFailed(f"Exit status {process.returncode}.\n{process.stdout[-8000:]}\n{process.stderr[-8000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu_suite.json"))
    parser.add_argument("--cpu", action="store_true")
    arguments = parser.parse_args()
    import torch

    if not arguments.cpu and not torch.cuda.is_available():
        parser.error("no GPU is visible. Use --cpu to rehearse the suite without one.")
    skipped = [*NEVER_COVERED, *(["everything on a GPU: this was a --cpu rehearsal"] if arguments.cpu else [])]
    stages: dict[str, dict[str, Any]] = {}
    report = {
        "device": "cpu" if arguments.cpu else torch.cuda.get_device_name(),
        "packages": {name: metadata.version(name) for name in ("torch", "megatron-core", "transformers")},
        "stages": stages,
        "skipped": skipped,
    }
    with tempfile.TemporaryDirectory() as scratch:
        suite = Suite(arguments.cpu, Path(scratch), skipped)
        for stage in (suite.tests, suite.learning, suite.benchmark):
            start = time.perf_counter()
            try:
                result = {"ok": True, **stage()}
            except StageFailed as failure:
                result = {"ok": False, "error": str(failure)}
            stages[stage.__name__] = result | {"seconds": round(time.perf_counter() - start)}
            print(f"{stage.__name__}: {result.get('error', 'ok')}", flush=True)
            arguments.output.write_text(json.dumps(report, indent=2) + "\n")  # kept, even if a later stage hangs
    print("".join(f"skipped: {item}\n" for item in skipped) + f"Wrote {arguments.output}.")
    sys.exit(not all(stage["ok"] for stage in stages.values()))


if __name__ == "__main__":
    main()
