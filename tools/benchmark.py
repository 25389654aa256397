"""Times moerl against TRL's GRPOTrainer, with the same weights, precision, threads, batch and number of updates.

    python tools/benchmark.py [--json] [--case NAME]... [--size NAME] [--solutions FILE | --synthetic]

Each runs its real loop, and their steps alternate. `train` is the old log-probs and the updates; `step` adds sampling,
rewards, the weight sync and logging. docs/results.md describes the cases.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib import metadata, util
from pathlib import Path
from typing import Any

import torch
import yaml
from benchmarks.turns import Contender
from benchmarks.workload import CASES, SIZES, Workload, draw_groups, precision, write_model

Steps = list[dict[str, float]]
"""A contender's figures for each step. The first step only warms up."""


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        workloads = {name: prepare(name, arguments, Path(folder)) for name in arguments.case}
        runs = {("moerl", name): workload for name, workload in workloads.items()}
        if not arguments.without_trl:
            for name in workloads:
                trl_case = CASES[name].trl_case or name
                runs["trl", trl_case] = workloads.get(trl_case) or prepare(trl_case, arguments, Path(folder))
        steps = run_alternately(runs, arguments.repeats, Path(folder))

    cases = {
        name: compare(workload, steps["moerl", name], steps.get(("trl", workload.case.trl_case or name)))
        for name, workload in workloads.items()
    }
    packages = ["torch", "transformers"]
    if not arguments.without_trl:
        packages.append("trl")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    report = {
        "device": device,
        "dtype": str(precision()).removeprefix("torch."),
        "packages": {name: metadata.version(name) for name in packages},
        "data": "gsm8k" if needs_solutions(arguments) else "synthetic",
        "cases": cases,
        **{key: value for key, value in cases[arguments.case[0]].items() if key.endswith("speedup")},
    }
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print(yaml.dump(report, sort_keys=False, default_flow_style=None))


def parse_arguments() -> argparse.Namespace:
    data = Path(os.environ.get("MOERL_TEST_DATA", Path(__file__).resolve().parents[2] / "shared"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--solutions",
        type=Path,
        default=data / "data/gsm8k/model_solutions.jsonl",
        help="GSM8K's example_model_solutions.jsonl (default: under MOERL_TEST_DATA)",
    )
    source.add_argument("--synthetic", action="store_true", help="random tokens with GSM8K's lengths")
    parser.add_argument("--case", choices=CASES, action="append", help="default: all on a CPU, main on a GPU")
    parser.add_argument("--size", choices=SIZES, help="default: 30m on a CPU, granite-1b on a GPU, tiny for quickstart")
    parser.add_argument("--repeats", type=positive, default=3, help="timed steps, after one that warms up")
    parser.add_argument("--groups", type=positive, help="groups in a step")
    parser.add_argument("--updates", type=positive, help="updates in a step. With 1, the two gradient norms must agree")
    parser.add_argument("--max-tokens", type=positive, help="most tokens in a micro-batch of moerl's")
    parser.add_argument("--trl-rows", type=positive, help="most sequences in a micro-batch of TRL's")
    parser.add_argument("--without-trl", action="store_true")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    arguments.case = arguments.case or (["main"] if torch.cuda.is_available() else list(CASES))
    if needs_solutions(arguments) and not arguments.solutions.is_file():
        parser.error(f"{arguments.solutions} does not exist. Give --solutions FILE, or --synthetic.")
    if not arguments.without_trl and util.find_spec("trl") is None:
        parser.error("TRL is not installed. Install moerl's `bench` extra, or give --without-trl.")
    return arguments


def needs_solutions(arguments: argparse.Namespace) -> bool:
    """Whether any chosen case reads GSM8K's solutions."""
    return not arguments.synthetic and any(CASES[name].lengths == "gsm8k" for name in arguments.case)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def prepare(name: str, arguments: argparse.Namespace, folder: Path) -> Workload:
    """Build the workload of the case `name`, and write its model into `folder` unless it is there."""
    case = replace(CASES[name], updates=arguments.updates or CASES[name].updates)
    size_name = arguments.size or case.size or ("granite-1b" if torch.cuda.is_available() else "30m")
    size = SIZES[size_name]
    size = replace(
        size, max_tokens=arguments.max_tokens or size.max_tokens, trl_rows=arguments.trl_rows or size.trl_rows
    )
    if (count := arguments.groups or case.groups or size.groups) % case.updates:
        sys.exit(f"The {case.updates} updates of {name} do not divide {count} groups. Change --groups or --updates.")
    try:
        solutions = None if arguments.synthetic else arguments.solutions
        groups = draw_groups(case, count, size.config.vocab_size, solutions)
    except ValueError as error:
        sys.exit(str(error))
    if not (folder / size_name).exists():
        write_model(size, folder / size_name)
    return Workload(case, size, folder / size_name, groups)


def run_alternately(runs: dict[tuple[str, str], Workload], repeats: int, folder: Path) -> dict[tuple[str, str], Steps]:
    """Step each contender in rotation, and return their figures by library and case."""
    steps: dict[tuple[str, str], Steps] = {key: [] for key in runs}
    with ExitStack() as stack:
        contenders = {
            (library, name): stack.enter_context(
                closing(Contender(f"benchmarks.{library}_run:run", workload, folder / (library + name)))
            )
            for (library, name), workload in runs.items()
        }
        for number in range(1 + repeats):
            for key, contender in contenders.items():
                steps[key].append(contender.step())
                print(f"{', '.join(key)}, step {number}: {steps[key][-1]['step_seconds']:.2f} s", file=sys.stderr)
    return steps


def compare(workload: Workload, ours: Steps, theirs: Steps | None) -> dict[str, Any]:
    """Report on one case, after checking that both contenders did the same work. `theirs` is TRL's steps."""
    responses = [len(response) for group in workload.groups for response in group.responses]
    tokens = sum(responses) + sum(len(group.prompt) * len(group.responses) for group in workload.groups)
    for step in (*ours, *(theirs or ())):
        if not math.isclose(step["response_length"], statistics.fmean(responses), rel_tol=1e-5):
            sys.exit(f"A contender did not sample the workload's responses: {step}")
    report = {
        "model": workload.model.name,
        "groups": len(workload.groups),
        "tied_groups": sum(group.is_tied for group in workload.groups),
        "updates": workload.case.updates,
        "tokens": tokens,
        "moerl": summarise(ours, tokens),
    }
    if theirs is None:
        return report
    # With more than one update the norms differ, because the two divide the batch differently.
    if workload.case.updates == 1 and not workload.case.trl_case:
        norms = ours[0]["grad_norm"], theirs[0]["grad_norm"]
        tolerance = 0.3 if torch.cuda.is_available() else 1e-3
        if not math.isclose(*norms, rel_tol=tolerance):
            sys.exit(f"The two do not compute the same step. Gradient norms: {norms}")
        report["gradient_norms"] = list(norms)
    report["trl"] = summarise(theirs, tokens)
    for part in ("train", "step"):
        slow, fast = (statistics.median(step[f"{part}_seconds"] for step in steps[1:]) for steps in (theirs, ours))
        report[f"{part}_speedup"] = round(slow / fast, 2)
    return report


def summarise(steps: Steps, tokens: int) -> dict[str, Any]:
    """Summarise the timed steps. Throughput counts all the batch's tokens, however many were computed."""
    summary: dict[str, Any] = {}
    for key in (key for key in steps[0] if key not in ("grad_norm", "response_length")):
        values = [round(step[key], 4) for step in steps[1:]]
        spread = {"median": round(statistics.median(values), 4), "min": min(values), "max": max(values)}
        if key.endswith("seconds"):
            summary[key] = spread
        elif key.startswith("peak"):
            summary[key] = spread["max"]
        else:
            summary[key] = spread["median"]
    return summary | {"train_tokens_per_second": round(tokens / summary["train_seconds"]["median"])}


if __name__ == "__main__":
    main()
