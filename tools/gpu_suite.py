"""Checks moerl on this machine's GPU: the GPU-marked tests, a short learning run and the benchmark.

    python tools/gpu_suite.py [--full] [--only TEXT]... [--resume] [--list] [--output FILE] [--cpu]

It works offline from a bare checkout, without vLLM or Transformer Engine. The most telling stages go first, and the
report and its log are current at every moment. docs/hardware.md has the details.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata, util
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
Figures = dict[str, Any]
"""Measurements and other JSON fields, by name."""
Stage = Callable[[], None]
"""One part of the suite. It notes its figures in the report, and raises `StageFailed` if it fails."""

# The tests of these files have stages of their own, and run in this order.
DEVICE_TESTS = ["tests/backend/test_devices.py", "tests/backend/test_ops.py"]
MEMORY_TESTS = ["tests/planning/test_plan.py"]
BLOCK_TESTS = ["tests/training/test_blocks.py", "tests/backend/test_recurrence.py"]
_POLL_SECONDS, _TRACEBACK_SECONDS, _KEPT_CHARACTERS = 0.5, 5, 8000

TIME_SHARED = "offload.trainer=true"
APART = "cluster.colocate=false"
# The `verify` and `learning` stages of --full, each with the GPUs that it needs and its overrides of the quickstart.
VERIFIED = {
    "files": (1, ["rollout.transport=files"]),
    "CUDA IPC": (1, []),
    "colocation": (1, [TIME_SHARED]),
    "CUDA IPC with speculation": (1, ["rollout.speculative_tokens=3"]),
    "CUDA IPC with a scaled FP8 cache": (1, ["rollout.kv_cache_dtype=fp8_per_token_head"]),
    "te": (1, ["model.backend=te"]),
    "NCCL": (2, [APART]),
    "NCCL without frozen experts": (2, [APART, "model.freeze=['*.experts.*']"]),
    "colocation with tensor parallelism": (2, [TIME_SHARED, "parallel.tensor=2", "cluster.rollout_tensor=2"]),
    "colocation of two servers, with a pipeline": (2, [TIME_SHARED, "parallel.pipeline=2"]),
    "NCCL to a tensor-parallel server": (4, [APART, "cluster.trainer_ranks=2", "cluster.rollout_tensor=2"]),
}
LEARNT = {
    "colocation": (1, [TIME_SHARED]),
    "colocation with responses carried over": (1, [TIME_SHARED, "rollout.max_staleness=2"]),
    "overlap": (2, [APART, "rollout.max_staleness=2"]),
}


class StageFailed(Exception):
    """A stage's failure. The report records its message, and the suite goes on."""


class Report:
    """The suite's JSON report and the log beside it. Each change is written at once, since the suite may be killed."""

    def __init__(self, path: Path, machine: Figures, skipped: list[str]) -> None:
        self.path, self.log, self.skipped = path, path.with_suffix(".log"), skipped
        self.stages: dict[str, Figures] = {}
        self._machine, self._current, self._start = machine, "", 0.0

    def resume(self) -> None:
        """Keep the stages that the file has as passed."""
        earlier = json.loads(self.path.read_text())
        if {key: earlier[key] for key in self._machine} != self._machine:
            raise ValueError("it is from another device or other packages")
        self.stages = {name: stage for name, stage in earlier["stages"].items() if stage["ok"]}

    def run(self, name: str, stage: Stage) -> None:
        """Run a stage, and record whether it passed."""
        self._current, self._start = name, time.monotonic()
        self.stages[name] = {"ok": False, "error": "The suite was stopped during this stage."}
        self.note({})
        self.say(f"=== {name}\n")
        try:
            stage()
        except StageFailed as failure:
            self.note({"error": str(failure)})
        else:
            del self.stages[name]["error"]
            self.note({"ok": True})
        self.say(f"\n=== {self.verdict(name)}\n")

    def note(self, figures: Figures) -> None:
        """Add figures to the stage that is running, and save the report."""
        self.stages[self._current] |= figures | {"seconds": round(time.monotonic() - self._start)}
        self.save()

    def save(self) -> None:
        skipped = [*self.skipped, *(item for stage in self.stages.values() for item in stage.get("skipped", ()))]
        draft = self.path.with_name(f".{self.path.name}.draft")
        draft.write_text(json.dumps(self._machine | {"stages": self.stages, "skipped": skipped}, indent=2) + "\n")
        draft.replace(self.path)

    def say(self, text: str) -> None:
        """Write text to the log and to the terminal."""
        with self.log.open("a") as stream:
            stream.write(text)
        print(text, end="", flush=True)

    def verdict(self, name: str) -> str:
        """One line on a stage: `ok`, or the first line of its error."""
        return f"{name}: {self.stages[name].get('error', 'ok').splitlines()[0]}"


@dataclass(frozen=True)
class Suite:
    """The suite's stages. Each runs a command in a subprocess with a time limit, and notes its figures in `report`."""

    cpu: bool
    scratch: Path
    report: Report

    def python(self, *arguments: str, seconds: float, figures: Callable[[str], Figures]) -> Figures:
        """Run Python with these arguments, show its output as it comes, and return its last figures.

        `figures` is called again and again with the standard output so far. Raises `StageFailed` if the process fails
        or runs out of time.
        """
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        if self.cpu:
            environment["CUDA_VISIBLE_DEVICES"] = ""
            seconds *= 3
        # Files, since a pipe would stay open for as long as any stray descendant lived.
        folder, deadline = Path(tempfile.mkdtemp(dir=self.scratch)), time.monotonic() + seconds
        out, err = folder / "stdout", folder / "stderr"
        with out.open("w") as stdout, err.open("w") as stderr:
            command = [sys.executable, *arguments]
            process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=stdout, stderr=stderr)
        with out.open(errors="replace") as new_out, err.open(errors="replace") as new_err:

            def catch_up() -> Figures:
                self.report.say(new_out.read() + new_err.read())
                self.report.note(found := figures(out.read_text(errors="replace")))
                return found

            try:
                while process.poll() is None and time.monotonic() < deadline:
                    catch_up()
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_SECONDS)
            finally:
                if is_late := process.poll() is None:
                    end_with_descendants(process)
                found = catch_up()
        if is_late or process.returncode:
            fault = f"It did not end within {seconds:g} seconds." if is_late else f"Exit status {process.returncode}."
            tails = (file.read_text(errors="replace")[-_KEPT_CHARACTERS:] for file in (out, err))
            raise StageFailed("\n".join([fault, *tails]))
        return found

    def tests(self, files: list[str], seconds: float) -> None:
        """Run the GPU-marked tests of these files."""
        results = Path(tempfile.mkdtemp(dir=self.scratch), "tests.jsonl")
        selection = ["-m", "gpu"] if self.cpu else ["--gpu"]
        shown = ["-v", "--tb=short", "--no-summary", "-p", "tools.gpu_suite_plugin", f"--results={results}"]
        command = ["-m", "pytest", *shown, "--continue-on-collection-errors", *selection, *files]
        self.python(*command, seconds=seconds, figures=lambda _: figures_of_tests(whole_rows(results)))

    def learning(self, *overrides: str, seconds: int) -> None:
        """Train the quickstart for 60 steps, and require that held-out accuracy rises."""
        run = Path(tempfile.mkdtemp(dir=self.scratch), "run")
        job = ["quickstart", f"run_dir={run}", "cluster.trainer_ranks=1", "train.steps=60", *overrides]
        found = self.train(run, *job, seconds=seconds, figures=figures_of_learning)
        before, after = found["accuracy_before"], found["accuracy_after"]
        if after < before + 0.05:
            raise StageFailed(f"Held-out accuracy went from {before:.3f} to {after:.3f}; it should gain 0.05.")

    def train(self, run: Path, *job: str, seconds: int, figures: Callable[[list[Figures]], Figures]) -> Figures:
        """Run `moerl train`. `figures` is given the metrics so far. On failure, the ends of its logs are shown."""
        metrics = run / "metrics.jsonl"
        try:
            return self.python(
                "-m", "moerl", "train", *job, seconds=seconds, figures=lambda _: figures(whole_rows(metrics))
            )
        except (StageFailed, SystemExit):
            for log in sorted(run.glob("logs/*.log")):
                self.report.say(f"--- The end of {log.name}\n{log.read_text(errors='replace')[-_KEPT_CHARACTERS:]}\n")
            raise

    def benchmark(self, size: str) -> None:
        """Run the main case of tools/benchmark.py, without whatever this machine lacks."""
        solutions = Path(os.environ.get("MOERL_TEST_DATA", ROOT.parent / "shared")) / "data/gsm8k/model_solutions.jsonl"
        options, skipped = ["--json", "--case=main", f"--size={size}", "--repeats=2"], []

        def go_without(what: str, option: str) -> None:
            skipped.append(f"the benchmark at size {size} with {what}: it used {option}")
            options.append(option)

        if not solutions.is_file():
            go_without("GSM8K's text, which is not under MOERL_TEST_DATA", "--synthetic")
        if util.find_spec("trl") is None:
            go_without("TRL, which is not installed", "--without-trl")
        self.report.note({"skipped": skipped})
        self.python_printing_json("tools/benchmark.py", *options, seconds=280)

    def verify(self, *overrides: str, seconds: int) -> None:
        self.python_printing_json("-m", "moerl", "verify", "quickstart", *overrides, "--json", seconds=seconds)

    def python_printing_json(self, *arguments: str, seconds: int) -> None:
        """Run Python with these arguments, and note the JSON that it prints as the stage's figures."""
        if not self.python(*arguments, seconds=seconds, figures=figures_in_json):
            raise StageFailed("It printed no JSON.")

    def throughput(self, gpus: int, staleness: int) -> None:
        """Time a whole job at Granite 1B's shape.

        A synchronous job time-shares every GPU. An asynchronous one, which overlaps sampling and training, gives half
        of them to each.
        """
        from benchmarks import whole_job, workload

        from moerl.runs.directory import RunDirectory

        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        size, problems, tokens = ("tiny", 2, 8) if self.cpu else ("granite-1b", 64, 256)
        recipe = whole_job.write_recipe(folder, workload.SIZES[size], problems, tokens, steps=10)
        overrides = [f"cluster.max_gpus={gpus}"]
        if staleness:
            overrides += [APART, f"cluster.trainer_ranks={gpus // 2}", f"rollout.max_staleness={staleness}"]
        else:
            overrides.append(TIME_SHARED)
        self.train(folder / "run", str(recipe), *overrides, seconds=1200, figures=figures_of_steps)
        self.report.note(whole_job.pace(RunDirectory(folder / "run"), staleness))

    def basic_stages(self) -> dict[str, Stage]:
        """The stages that always run, the most telling first. The first three's limits add up to nine minutes."""
        others = [file for file in files_with_gpu_tests() if file not in (*DEVICE_TESTS, *MEMORY_TESTS, *BLOCK_TESTS)]
        sizes = ["tiny"] if self.cpu else ["granite-1b", "olmoe"]
        return {
            "tests: devices": partial(self.tests, DEVICE_TESTS, seconds=200),
            "learning": partial(self.learning, "rollout.engine=transformers", seconds=190),
            "tests: memory": partial(self.tests, MEMORY_TESTS, seconds=150),
            # Some of these tests start a vLLM server, if vLLM is installed.
            "tests: others": partial(self.tests, others, seconds=840 if util.find_spec("vllm") else 280),
            # fla compiles and times dozens of variants of its kernels.
            "tests: blocks": partial(self.tests, BLOCK_TESTS, seconds=1800 if util.find_spec("vllm") else 580),
            **{f"benchmark: {size}": partial(self.benchmark, size) for size in sizes},
        }

    def full_stages(self, gpus: int) -> dict[str, Stage]:
        """The stages that --full adds. Those that this machine cannot run are reported as skipped."""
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
            self.report.skipped.append("verify: te, which needs Transformer Engine and a GPU")
        if self.cpu:
            wanted = {name: stage for name, stage in wanted.items() if not name.startswith("verify: CUDA IPC")}
        self.report.skipped.extend(f"{name}, which needs {n} GPUs" for name, (n, _) in wanted.items() if n > gpus)
        return {name: stage for name, (needed, stage) in wanted.items() if needed <= gpus}


def files_with_gpu_tests() -> list[str]:
    """The files that have GPU tests. Collecting the others takes time, and packages that the machine may lack."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(file.relative_to(ROOT)) for file in files if "pytest.mark.gpu" in file.read_text()]


def whole_rows(path: Path) -> list[Figures]:
    """Read the complete rows of a JSON Lines file that is still being written."""
    return list(map(json.loads, path.read_bytes().split(b"\n")[:-1])) if path.exists() else []


def figures_of_tests(rows: list[Figures]) -> Figures:
    """Summarise the rows that tools/gpu_suite_plugin.py has written."""
    last = {row["test"]: row for row in rows}

    def details(outcome: str) -> dict[str, str]:
        return {test: row["detail"] for test, row in last.items() if row["outcome"] == outcome}

    return {
        "passed": len(details("passed")),
        "failed": details("failed"),
        "unfinished": list(details("unfinished")),
        "skipped": [f"{test}: {reason}" for test, reason in details("skipped").items()],
        **{name: value for row in rows for name, value in row["figures"].items()},
    }


def figures_of_steps(rows: list[Figures]) -> Figures:
    """Summarise a run's metrics so far, without step 0."""
    if not (steps := [row for row in rows if row["step"]]):
        return {}
    return {
        "steps": len(steps),
        "largest_mismatch_kl": max(row["mismatch/kl"] for row in steps),
        "seconds_per_step": sum(row["time/step"] for row in steps) / len(steps),
    }


def figures_of_learning(rows: list[Figures]) -> Figures:
    """Summarise a quickstart's metrics so far, with its first and latest held-out accuracy."""
    accuracies = [row["eval/addition/accuracy"] for row in rows if "eval/addition/accuracy" in row]
    ends = {"accuracy_before": accuracies[0], "accuracy_after": accuracies[-1]} if accuracies else {}
    return ends | figures_of_steps(rows)


def figures_in_json(output: str) -> Figures:
    """The fields of a command's JSON output but `ok`, which is the stage's to set."""
    try:
        return {key: value for key, value in json.loads(output).items() if key != "ok"}
    except ValueError:  # not whole yet
        return {}


def end_with_descendants(process: subprocess.Popen[bytes]) -> None:
    """Kill a process and its descendants, which would keep the GPU from the next stage.

    The process is interrupted first, so that its traceback says where it was.
    """
    import psutil

    descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_TRACEBACK_SECONDS)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()


def describe_machine(cpu: bool) -> tuple[Figures, int]:
    """Return the report's device and packages, and the number of GPUs to plan for.

    Raises `ValueError` if the suite cannot run here.
    """
    needed = ("torch", "transformers", "megatron", "psutil", "pydantic", "pynvml", "pytest", "pytest_timeout")
    if missing := [name for name in needed if util.find_spec(name) is None]:
        raise ValueError(f"this Python lacks {', '.join(missing)}. For an offline machine, see docs/hardware.md.")
    packages = {name: metadata.version(name) for name in ("torch", "megatron-core", "transformers")}
    if cpu:
        return {"device": "cpu", "packages": packages}, 1
    import torch

    from moerl.errors import InputError
    from moerl.runtime.machine import require_usable_machine

    try:
        require_usable_machine()
    except InputError as error:
        raise ValueError(error) from None
    if not torch.cuda.is_available():
        raise ValueError("no GPU is visible. Use --cpu for a dry run of the suite without one.")
    return {"device": torch.cuda.get_device_name(), "packages": packages}, torch.cuda.device_count()


def run_stages(report: Report, stages: dict[str, Stage], only: list[str]) -> None:
    """Run the stages that `only` chooses and that the report does not have yet, and then show every verdict."""
    left = {name: stage for name, stage in stages.items() if name not in report.stages}
    chosen = [name for name in left if is_chosen(name, only)]
    report.skipped.extend(f"{name}, which --only left out" for name in left if name not in chosen)
    report.skipped.extend(f"{name}, which was not reached" for name in chosen)
    report.save()
    for name in chosen:
        report.skipped.remove(f"{name}, which was not reached")
        report.run(name, left[name])
    skipped = json.loads(report.path.read_text())["skipped"]
    lines = [*(f"skipped: {item}" for item in skipped), *map(report.verdict, report.stages)]
    report.say("\n".join(["", *lines, f"Wrote {report.path} and {report.log}.\n"]))


def is_chosen(name: str, only: list[str]) -> bool:
    return not only or any(text in name for text in only)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--output", type=Path, default=Path("gpu_suite.json"), help="the report; its log goes beside it"
    )
    parser.add_argument("--cpu", action="store_true", help="a dry run without a GPU")
    parser.add_argument("--full", action="store_true", help="add vLLM, several GPUs and the te back end")
    parser.add_argument("--only", metavar="TEXT", action="append", default=[], help="the stages whose names contain it")
    parser.add_argument("--resume", action="store_true", help="keep the stages that the report has as passed")
    parser.add_argument("--list", action="store_true", help="print the stages' names, and run none")
    arguments = parser.parse_args()
    sys.path.append(str(ROOT))
    try:
        machine, gpus = describe_machine(arguments.cpu)
    except ValueError as error:
        parser.error(str(error))
    if arguments.full and util.find_spec("vllm") is None:
        parser.error("--full needs vLLM. Install moerl's `vllm` extra.")
    if (
        arguments.output.is_dir()
        or arguments.output.suffix == ".log"
        or not os.access(arguments.output.parent, os.W_OK)
    ):
        parser.error(f"--output: cannot write a report at {arguments.output}. Name a .json file in an existing folder.")
    skipped = ["several nodes"] if arguments.full else ["vLLM, several GPUs and the te back end, which --full adds"]
    if arguments.cpu:
        skipped.append("everything on a GPU: this was a --cpu dry run")
    report = Report(arguments.output, machine, skipped)
    if arguments.resume and report.path.exists():
        try:
            report.resume()
        except (ValueError, KeyError, TypeError) as error:
            parser.error(f"--resume cannot continue {report.path}: {error}. Choose another --output.")

    # A handler for INT too: a background shell ignores it, and the stages would inherit that.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    with tempfile.TemporaryDirectory() as scratch:
        suite = Suite(arguments.cpu, Path(scratch), report)
        stages = suite.basic_stages()
        if arguments.full:
            stages |= suite.full_stages(gpus)
        for text in arguments.only:
            if not any(text in name for name in stages):
                parser.error(f"--only '{text}' matches none of: {'; '.join(stages)}.")
        if arguments.list:
            print("\n".join(name for name in stages if is_chosen(name, arguments.only)))
            sys.exit(0)
        if not arguments.resume:
            report.log.write_text("")
        run_stages(report, stages, arguments.only)
    sys.exit(0 if all(stage["ok"] for stage in report.stages.values()) else 1)


if __name__ == "__main__":
    main()
