"""Measures the steps per minute of synchronous RL and of asynchronous RL, which overlaps sampling and training.

    python tools/overlap_benchmark.py [--repeats N] [--json] [KEY=VALUE]...

One `moerl serve` is pinned to a CPU core, and the jobs run one after another on a second core. The server decodes no
more responses at once than one step has, so that running ahead gives it no larger batches.
"""

import argparse
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks import whole_job, workload

from moerl.runs.directory import RunDirectory
from moerl.runtime.job import SECRET_VARIABLE
from moerl.supervisor.processes import free_ports

MODEL = workload.granite(layers=4, hidden=256, experts=8, top_k=2, expert_hidden=256, vocab=2048)
SIZE = workload.Size(MODEL, groups=8, max_tokens=512)
ARMS = {"synchronous": 0, "overlapped": 1}
"""Each arm's `rollout.max_staleness`, by its name in the report."""


def on_core(core: int, *arguments: str) -> list[str]:
    """The command line that runs `moerl` with these arguments on one core."""
    return ["taskset", "--cpu-list", str(core), sys.executable, "-m", "moerl", *arguments]


@contextmanager
def serving(core: int, job: list[str]) -> Iterator[str]:
    """Run `moerl serve` on a core, and yield its URL once it is ready."""
    (port,) = free_ports(1)
    with subprocess.Popen(on_core(core, "serve", *job, f"--port={port}"), stderr=subprocess.PIPE, text=True) as server:
        try:
            output = ""
            for line in server.stderr or ():
                output += line
                if "Ready." in output:
                    break
            else:
                sys.exit(output)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def measure(core: int, job: list[str], run: Path, staleness: int) -> dict[str, float]:
    """Train the job on a core, and return its pace."""
    command = on_core(core, "train", *job, f"run_dir={run}", f"rollout.max_staleness={staleness}")
    if (process := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(process.stderr)
    return whole_job.pace(RunDirectory(run), staleness)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("overrides", nargs="*", help="for the recipe, to balance the two sides on another machine")
    arguments, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or arguments.repeats < 1:
        parser.error("it needs two cores, and at least one repeat.")
    os.environ.update({SECRET_VARIABLE: secrets.token_hex(16), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"})

    runs: dict[str, list[dict[str, float]]] = {name: [] for name in ARMS}
    with tempfile.TemporaryDirectory() as folder:
        recipe = whole_job.write_recipe(Path(folder), SIZE, SIZE.groups, new_tokens=16, steps=20)
        job = [str(recipe), "cluster.trainer_ranks=1", f"rollout.max_concurrent={8 * SIZE.groups}"]
        job += arguments.overrides
        with serving(cores[0], job) as url:
            for repeat in range(arguments.repeats):
                for name, staleness in ARMS.items():
                    run = Path(folder, f"{name}-{repeat}")
                    runs[name].append(measure(cores[-1], [*job, f"rollout.servers=['{url}']"], run, staleness))

    before, after = (median(figures["steps_per_minute"] for figures in runs[name]) for name in ARMS)
    if arguments.json:
        print(json.dumps({"speedup": after / before, **runs}, indent=2))
        return
    for name, repeats in runs.items():
        for figures in repeats:
            parts = ", ".join(f"{part} {figures[f'{part}_seconds']:.2f} s" for part in ("collect", "update", "sync"))
            print(f"{name:12} {figures['steps_per_minute']:5.1f} steps a minute ({parts})")
    print(f"Asynchronous RL gives {after / before:.2f} times the steps per minute.")


if __name__ == "__main__":
    main()
