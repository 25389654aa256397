"""Times a GSPO training step in moerl and in padded transformers: same weights, batch, precision and threads.

    python tools/benchmark.py [--json] [--solutions FILE | --synthetic]

A step is the old log-probs and the optimizer updates, without sampling. They take turns within one process.
transformers runs twice: with as many micro-batches as moerl, and with one group in each, which pads far less.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from benchmarks import workload
from benchmarks.padded_baseline import PaddedBaseline

from moerl.backend import parallel
from moerl.backend.trainer import Scores, Trainer
from moerl.config.job import Layout
from moerl.config.schema import Recipe
from moerl.data.batch import MicroBatch, Sequence
from moerl.models.sources import open_model
from moerl.routing.steering import Steering
from moerl.runs.directory import Progress
from moerl.training.packing import divide_step
from moerl.training.step import Learner

Step = Callable[[], float]
"""Trains on the batch once, and returns the mean gradient norm."""


def main() -> None:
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
    parser.add_argument("--size", choices=workload.SIZES, default="granite-1b" if torch.cuda.is_available() else "30m")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if not arguments.synthetic and not arguments.solutions.is_file():
        parser.error(f"{arguments.solutions} does not exist. Give --solutions FILE, or --synthetic.")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1.")

    size = workload.SIZES[arguments.size]
    groups = (
        workload.synthetic_groups(size) if arguments.synthetic else workload.gsm8k_groups(size, arguments.solutions)
    )
    report = {"size": arguments.size, "data": "synthetic" if arguments.synthetic else "gsm8k"}
    with tempfile.TemporaryDirectory() as folder:
        report |= compare(size, groups, Path(folder), arguments.repeats)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print("\n".join(f"{key:32}{value}" for key, value in report.items()))


def compare(size: workload.Size, groups: list[list[Sequence]], folder: Path, repeats: int) -> dict[str, Any]:
    parallel.connect()
    parallel.set_layout(Layout())
    device = parallel.device()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    recipe = workload.describe(size, folder)
    trainer = Trainer(*open_model(folder, recipe), recipe, dtype)
    groups = [as_if_sampled(trainer, group) for group in groups]
    weights = {name: t for entry, whole in trainer.gather_weights() for name, t in entry.in_memory.split(whole).items()}
    baseline = PaddedBaseline(trainer.spec.config, weights, recipe, groups)
    sequences = sum(map(len, groups))
    (shares,) = divide_step(groups, recipe.train.updates_per_step, 1, recipe.train.max_tokens_per_microbatch)
    rows = {
        "transformers": math.ceil(sequences / sum(len(share.micro_batches) for share in shares)),
        "transformers_by_group": len(groups[0]),
    }
    steps: dict[str, Step] = {"moerl": partial(moerl_step, trainer, groups, recipe)}
    steps |= {name: partial(baseline.step, count) for name, count in rows.items()}

    norms = {name: step() for name, step in steps.items()}  # also the warm-up
    if not math.isclose(norms["moerl"], norms["transformers"], rel_tol=1e-2 if dtype == torch.float32 else 0.3):
        sys.exit(f"The two do not compute the same step. Gradient norms: {norms}")
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(repeats):
        for name, step in steps.items():
            times[name].append(seconds(step))
    parallel.disconnect()

    medians = {name: statistics.median(own) for name, own in times.items()}
    return {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads",
        "dtype": str(dtype).removeprefix("torch."),
        "parameters": sum(tensor.numel() for tensor in weights.values()),
        "sequences": sequences,
        "packed_tokens": sum(sequence.input_length for group in groups for sequence in group),
        "padded_tokens": {name: baseline.padded_tokens(count) for name, count in rows.items()},
        "padded_rows": rows,
        "gradient_norms": norms,
        **{
            f"{name}_seconds": {"median": round(medians[name], 3), "min": round(min(own), 3), "max": round(max(own), 3)}
            for name, own in times.items()
        },
        "train_speedup": round(medians["transformers"] / medians["moerl"], 2),
        "train_speedup_by_group": round(medians["transformers_by_group"] / medians["moerl"], 2),
    }


def as_if_sampled(trainer: Trainer, group: list[Sequence]) -> list[Sequence]:
    """Attach the log-probs and routes that a sampler with these weights would have reported."""
    batches = [MicroBatch.pack([sequence]).to(trainer.device) for sequence in group]

    def attach(index: int, scores: Scores) -> Sequence:
        logprobs, routes = scores.logprobs.cpu().numpy(), scores.routers.preferred.byte().cpu().numpy()
        return replace(group[index], sampler_logprobs=logprobs, routes=routes)

    return trainer.score(batches, [Steering()] * len(batches), 1.0, attach)


def moerl_step(trainer: Trainer, groups: list[list[Sequence]], recipe: Recipe) -> float:
    (shares,) = divide_step(groups, recipe.train.updates_per_step, 1, recipe.train.max_tokens_per_microbatch)
    report = Learner(trainer, recipe).step(shares, Progress(step=1), [recipe.optimizer.lr] * len(shares))
    return report.metrics["optim/grad_norm"]


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
