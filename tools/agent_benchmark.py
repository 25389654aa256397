"""Measures how well episodes overlap, in whole jobs of 256 episodes a step with tools that sleep.

    python tools/agent_benchmark.py speed [KEY=VALUE]... [--steps N] [--workers N]
    python tools/agent_benchmark.py in-flight MODEL [KEY=VALUE]... [--steps N]

`speed` times a step with heavy-tailed tool times, in this tree and in moerl 0.1.0, which played episodes in
lockstep and which it takes from git. `in-flight` counts the most calls at once of a tool that takes a second. Its MODEL
must call `lookup`, as runs/tool-lookup/model does. Each job's first step only warms it up.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean

import yaml
from benchmarks import slow_tools

from moerl.models.sources import write_tiny_moe
from moerl.runs.directory import RunDirectory

RELEASE = "20ca5f3"
ROOT = Path(__file__).resolve().parents[1]
PARTS = ROOT / "tools/benchmarks"
_STOP_TOKENS = 32  # of 257, so that a random model's reply has about eight tokens

Call = tuple[float, float]
"""When a tool's call began and ended."""


def train(tree: Path, folder: Path, steps: int, settings: list[str]) -> tuple[list[dict[str, float]], list[list[Call]]]:
    """Run the moerl of `tree` in a new folder. Returns the metrics and the tool's calls of each step but the first."""
    folder.mkdir()
    recipe = {
        "run_dir": str(folder / "run"),
        "reward": {"correctness": "exact", "control": "random"},  # so that nearly every group is trained on
        "rollout": {"engine": "transformers", "prompts_per_step": slow_tools.EPISODES // 8, "group_size": 8},
        "train": {"steps": steps + 1},
        "cluster": {"trainer_ranks": 1},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    variables = os.environ | {"PYTHONPATH": str(tree), slow_tools.FOLDER_VARIABLE: str(folder)}
    variables["OMP_NUM_THREADS"] = "1"  # threads that share their cores with the workers wait on each other
    command = [sys.executable, "-m", "moerl", "train", "recipe.yaml", *settings]
    if (process := subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)).returncode:
        sys.exit(process.stderr)
    run = RunDirectory(folder / "run")
    calls = [tuple(json.loads(line)) for line in (folder / "calls.jsonl").read_text().splitlines()]
    ends = [run.rollouts(step).stat().st_mtime for step in range(1, steps + 2)]
    by_step = [[call for call in calls if start < call[0] < end] for start, end in pairwise(ends)]
    return [row for row in run.read_metrics() if row["step"] > 1], by_step


def most_at_once(calls: list[Call]) -> int:
    changes = sorted(change for start, end in calls for change in ((start, 1), (end, -1)))
    return max(accumulate(change for _, change in changes), default=0)


def compare_speed(folder: Path, steps: int, workers: int, overrides: list[str]) -> None:
    model, release = folder / "model", folder / "release"
    release.mkdir()
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-xC", release], input=archive.stdout, check=True)
    write_tiny_moe(model)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(_STOP_TOKENS))}))
    settings = [f"model.path={model}", "model.init=random", "data.train=builtin:addition", "rollout.max_new_tokens=400"]
    settings += [f"environment.name={PARTS}/slow_tools.py:step", f"environment.max_turns={slow_tools.CALLS + 1}"]
    arms = {
        "0.1.0, default workers": (release, []),
        f"0.1.0, {workers} workers": (release, [f"reward.workers={workers}"]),
        "this tree": (ROOT, []),
    }

    timed = [range(step * slow_tools.EPISODES, (step + 1) * slow_tools.EPISODES) for step in range(1, steps + 1)]
    slowest = [max(sum(slow_tools.tool_seconds(episode)) for episode in episodes) for episodes in timed]
    print(f"The slowest episode of each step sleeps for {_listed(slowest)} s.")
    means = []
    for number, (name, (tree, changes)) in enumerate(arms.items()):
        rows, calls = train(tree, folder / str(number), steps, [*settings, *changes, *overrides])
        if any(len(each) != slow_tools.EPISODES * slow_tools.CALLS for each in calls):
            sys.exit(f"{name}: some episodes ended early, so the jobs did not do the same work.")
        means.append(fmean(seconds := [row["time/step"] for row in rows]))
        print(
            f"{name}: steps of {_listed(seconds)} s. Collecting took "
            f"{_listed([row['time/collect'] for row in rows])} s, with up to {max(map(most_at_once, calls))} calls at "
            f"once. The load average is {os.getloadavg()[0]:.1f}.",
            flush=True,
        )
    default, generous, ours = means
    print(f"A step is {default / ours:.2f} times as fast as 0.1.0's, or {generous / ours:.2f} with more workers.")


def count_in_flight(folder: Path, model: Path, steps: int, overrides: list[str]) -> None:
    settings = [f"model.path={model.resolve()}", "data.train=builtin:lookup", "rollout.max_new_tokens=80"]
    arms = {
        "function tools": f"environment.tools=['{PARTS}/slow_tools.py:lookup']",
        "openai client": f"environment.agent={PARTS}/slow_agent.py:run",
    }
    for number, (name, environment) in enumerate(arms.items()):
        rows, calls = train(
            ROOT, folder / str(number), steps, [*settings, environment, "environment.max_turns=2", *overrides]
        )
        counts = ", ".join(f"{most_at_once(each)} of {len(each)}" for each in calls)
        print(
            f"{name}: {counts} calls at once. Collecting took "
            f"{_listed([row['time/collect'] for row in rows])} s. The load average is {os.getloadavg()[0]:.1f}.",
            flush=True,
        )


def _listed(seconds: list[float]) -> str:
    return ", ".join(f"{each:.1f}" for each in seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    speed, in_flight = commands.add_parser("speed"), commands.add_parser("in-flight")
    speed.add_argument("--workers", type=int, default=64, help="0.1.0's generous number. Each is a process")
    in_flight.add_argument("model", type=Path)
    for command in (speed, in_flight):
        command.add_argument("--steps", type=int, default=2, help="how many are measured")
        command.add_argument("overrides", nargs="*", help="for every job's recipe")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("it needs at least one step.")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.command == "speed":
            compare_speed(Path(folder), arguments.steps, arguments.workers, arguments.overrides)
        else:
            count_in_flight(Path(folder), arguments.model, arguments.steps, arguments.overrides)


if __name__ == "__main__":
    main()
