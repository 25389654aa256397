"""Checks moerl on this machine's GPU: the GPU-marked tests, a short learning run and the benchmark.

    python tools/gpu_suite.py [--full] [--only TEXT] [--output FILE] [--cpu]

It works offline from a bare checkout, without vLLM or Transformer Engine. `--full` needs vLLM, and adds colocation,
each weight transport, the `te` back end, and throughput on 1, 2, 4 and 8 cards. `--cpu` rehearses without a GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import metadata, util
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
Stage = Callable[[], dict[str, Any]]

# The cards that each needs, and its overrides of the quickstart.
TAKING_TURNS = "offload.trainer=true"
APART = "cluster.colocate=false"
VERIFIED = {
    "files": (1, ["rollout.transport=files"]),
    "CUDA IPC": (1, []),
    "colocation": (1, [TAKING_TURNS]),
    "te": (1, ["model.backend=te"]),
    "NCCL": (2, [APART]),
    "NCCL without frozen experts": (2, [APART, "model.freeze=['*.experts.*']"]),
    "colocation with tensor parallelism": (2, [TAKING_TURNS, "parallel.tensor=2", "cluster.rollout_tensor=2"]),
    "colocation of two servers, with a pipeline": (2, [TAKING_TURNS, "parallel.pipeline=2"]),
    "NCCL to a tensor-parallel server": (4, [APART, "cluster.trainer_ranks=2", "cluster.rollout_tensor=2"]),
}
LEARNT = {"colocation": (1, [TAKING_TURNS]), "overlap": (2, [APART, "rollout.max_staleness=2"])}


class StageFailed(Exception):
    pass


@dataclass(frozen=True)
class Suite:
    cpu: bool
    scratch: Path
    skipped: list[str]

    def python(self, *arguments: str, seconds: int) -> subprocess.CompletedProcess[str]:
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
        seconds = 840 if util.find_spec("vllm") else 240  # some tests start a server, if they can
        process = self.python("-m", "pytest", "-q", "--tb=short", *report, *selection, seconds=seconds)
        require_success(process)
        cases = list(ElementTree.parse(results).iter("testcase"))
        skips = [f"{case.get('name')}: {skip.get('message')}" for case in cases for skip in case.iter("skipped")]
        self.skipped.extend(skips)
        figures = {own.get("name", ""): own.get("value") for case in cases for own in case.iter("property")}
        return {"passed": len(cases) - len(skips), **figures}

    def learning(self, *overrides: str, seconds: int) -> dict[str, Any]:
        run = Path(tempfile.mkdtemp(dir=self.scratch), "run")
        job = ["quickstart", f"run_dir={run}", "cluster.trainer_ranks=1", "train.steps=60", *overrides]
        require_success(self.python("-m", "moerl", "train", *job, seconds=seconds))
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

    def benchmark(self, size: str) -> dict[str, Any]:
        solutions = Path(os.environ.get("MOERL_TEST_DATA", ROOT.parent / "shared")) / "data/gsm8k/model_solutions.jsonl"
        options = ["--json", "--case=main", f"--size={size}", "--repeats=2"]
        for is_missing, option, what in (
            (not solutions.is_file(), "--synthetic", "GSM8K's text, which is not under MOERL_TEST_DATA"),
            (util.find_spec("trl") is None, "--without-trl", "TRL, which is not installed"),
        ):
            if is_missing:
                self.skipped.append(f"the benchmark at size {size} with {what}: it used {option}")
                options.append(option)
        process = self.python("tools/benchmark.py", *options, seconds=280)
        require_success(process)
        return json.loads(process.stdout)

    def verify(self, *overrides: str, seconds: int) -> dict[str, Any]:
        process = self.python("-m", "moerl", "verify", "quickstart", *overrides, "--json", seconds=seconds)
        require_success(process)
        return {"checks": json.loads(process.stdout)["checks"]}

    def throughput(self, cards: int, staleness: int) -> dict[str, Any]:
        """At Granite 1B's shape. Synchronous jobs share every card, and overlapped ones split them in half."""
        sys.path.append(str(ROOT))
        from benchmarks import whole_job, workload

        from moerl.runs.directory import RunDirectory

        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        size, problems, tokens = ("tiny", 2, 8) if self.cpu else ("granite-1b", 64, 256)
        recipe = whole_job.write_recipe(folder, workload.SIZES[size], problems, tokens, steps=10)
        split = [APART, f"cluster.trainer_ranks={cards // 2}", f"rollout.max_staleness={staleness}"]
        overrides = [f"cluster.max_gpus={cards}", *(split if staleness else [TAKING_TURNS])]
        require_success(self.python("-m", "moerl", "train", str(recipe), *overrides, seconds=1200))
        return whole_job.pace(RunDirectory(folder / "run"), staleness)

    def basic_stages(self) -> dict[str, Stage]:
        learning = partial(self.learning, "rollout.engine=transformers", seconds=170)
        sizes = ["tiny"] if self.cpu else ["granite-1b", "olmoe"]
        benchmarks = {f"benchmark: {size}": partial(self.benchmark, size) for size in sizes}
        return {"tests": self.tests, "learning": learning, **benchmarks}

    def full_stages(self, cards: int) -> dict[str, Stage]:
        wanted: dict[str, tuple[int, Stage]] = {}
        for title, work, cases in (("verify", self.verify, VERIFIED), ("learning", self.learning, LEARNT)):
            for name, (needed, overrides) in cases.items():
                stage = partial(work, f"cluster.max_gpus={needed}", *overrides, seconds=900)
                wanted[f"{title}: {name}"] = needed, stage
        for needed in (1, 2, 4, 8):
            wanted[f"throughput on {needed}: colocation"] = needed, partial(self.throughput, needed, staleness=0)
            if needed > 1:
                wanted[f"throughput on {needed}: overlap"] = needed, partial(self.throughput, needed, staleness=1)
        if self.cpu or util.find_spec("transformer_engine") is None:
            del wanted["verify: te"]
            self.skipped.append("verify: te, which needs Transformer Engine and a GPU")
        if self.cpu:
            del wanted["verify: CUDA IPC"]
        self.skipped.extend(f"{name}, which needs {n} GPUs" for name, (n, _) in wanted.items() if n > cards)
        return {name: stage for name, (needed, stage) in wanted.items() if needed <= cards}


def require_success(process: subprocess.CompletedProcess[str]) -> None:
    if process.returncode:
        raise StageFailed(f"Exit status {process.returncode}.\n{process.stdout[-8000:]}\n{process.stderr[-8000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu_suite.json"))
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--only", metavar="TEXT", default="", help="run the stages whose names contain it")
    arguments = parser.parse_args()
    import torch

    if not arguments.cpu and not torch.cuda.is_available():
        parser.error("no GPU is visible. Use --cpu to rehearse the suite without one.")
    if arguments.full and util.find_spec("vllm") is None:
        parser.error("--full needs vLLM. Install moerl's `vllm` extra.")
    skipped = ["several nodes"] if arguments.full else ["vLLM, several GPUs and the te back end, which --full adds"]
    skipped += ["everything on a GPU: this was a --cpu rehearsal"] * arguments.cpu
    stages: dict[str, dict[str, Any]] = {}
    report = {
        "device": "cpu" if arguments.cpu else torch.cuda.get_device_name(),
        "packages": {name: metadata.version(name) for name in ("torch", "megatron-core", "transformers")},
        "stages": stages,
        "skipped": skipped,
    }
    with tempfile.TemporaryDirectory() as scratch:
        suite = Suite(arguments.cpu, Path(scratch), skipped)
        cards = 1 if arguments.cpu else torch.cuda.device_count()
        chosen = suite.basic_stages() | (suite.full_stages(cards) if arguments.full else {})
        if not any(arguments.only in name for name in chosen):
            parser.error(f"--only matches none of: {'; '.join(chosen)}.")
        for name, stage in chosen.items():
            if arguments.only not in name:
                skipped.append(f"{name}, which --only left out")
                continue
            start = time.perf_counter()
            try:
                result = {"ok": True, **stage()}
            except StageFailed as failure:
                result = {"ok": False, "error": str(failure)}
            stages[name] = result | {"seconds": round(time.perf_counter() - start)}
            print(f"{name}: {result.get('error', 'ok')}", flush=True)
            arguments.output.write_text(json.dumps(report, indent=2) + "\n")  # kept, even if a later stage hangs
    print("".join(f"skipped: {item}\n" for item in skipped) + f"Wrote {arguments.output}.")
    sys.exit(not all(stage["ok"] for stage in stages.values()))


if __name__ == "__main__":
    main()
