"""Times the trainer's part of a recipe's step on this machine's first GPU, from the model's config alone.

    python tools/time_step.py RECIPE [KEY=VALUE]... [--layers N] [--kernels N]

The weights and rollouts are random, every response is as long as the recipe allows, and no group is tied. A first step
warms up, and the second is measured. It prints JSON: each phase's seconds, the throughput, and memory against the plan.
"""

import argparse
import json
import math
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd import DeviceType

sys.path.append(str(Path(__file__).resolve().parents[1]))

from made_up_job import MadeUpJob, with_layers

from moerl.backend import flash, parallel
from moerl.backend.trainer import Trainer
from moerl.config.loading import load_recipe
from moerl.config.schema import Recipe
from moerl.errors import InputError, MoerlError
from moerl.models.weight_map import Weight
from moerl.objectives.loss import needs_reference
from moerl.planning.plan import GIB, H100_BYTES, Machine, make_plan
from moerl.planning.search import workload_of
from moerl.runs.directory import Progress
from moerl.training.metrics import ThroughputMeter
from moerl.training.step import Learner


def time_step(recipe: Recipe, layers: int | None, kernels: int, scratch: Path) -> dict[str, Any]:
    """Load the trainer, take the two steps, and return the figures that the tool prints."""
    if recipe.cluster.nodes > 1 or (recipe.cluster.max_gpus or 1) > 1 or recipe.model.backend != "torch":
        raise InputError("Timing a step needs cluster.nodes=1, cluster.max_gpus=1 and model.backend=torch.")
    work = workload_of(with_layers(recipe, layers, scratch))
    plan = make_plan(recipe, work, Machine(1, H100_BYTES, math.inf))
    job, seconds = MadeUpJob(recipe, work, plan.placement), dict[str, float]()
    parallel.connect(scratch / "store")
    parallel.set_layout(plan.placement.layout)
    device = torch.get_device_module(parallel.device())

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        device.synchronize()
        seconds[name] = round(time.perf_counter() - start, 3)
        print(f"{name}: {seconds[name]} s", file=sys.stderr)

    if torch.cuda.is_available():
        print(f"attention: {flash.choose_kernel()}", file=sys.stderr)
    with phase("loading"):
        trainer = Trainer(work.spec, _draw, recipe, torch.bfloat16, plan.placement)
        load_weights = job.sampler()
        learner = Learner(trainer, recipe, trainer.weights.read_changing(_draw) if needs_reference(recipe) else None)
    meter, rates = ThroughputMeter(trainer), [recipe.optimizer.lr] * recipe.train.passes
    for step, fullness, updates, prefix in ((1, 0.85, 1, "first_"), (2, 1.0, None, "")):
        rank_batches = job.batches(step, fullness)[0][:updates]
        with phase(f"{prefix}training"), meter.measuring():
            report = learner.step(rank_batches, Progress(step=step), rates * len(rank_batches))
        if plan.placement.time_shared:
            with phase(f"{prefix}leaving"):
                trainer.offload(before_onload=lambda: None)
        with phase(f"{prefix}syncing"):
            job.sync(trainer, load_weights)
        if plan.placement.time_shared:
            with phase(f"{prefix}returning"):
                trainer._onload()
    if not 0 < report.metrics["optim/grad_norm"] < math.inf:
        raise MoerlError(f"The step's gradient norm is {report.metrics['optim/grad_norm']}.")

    speed = meter.metrics
    figures = {
        "layers": work.spec.arch.layers,
        "seconds": seconds,
        "tokens": speed["speed/tokens"],
        "tokens_per_second": round(speed["speed/tokens"] / seconds["training"]),
        "utilization": round(speed["speed/utilization"], 3),
        "ceiling_tflops": round(speed["speed/ceiling_tflops"], 2),
        "reserved_gib": round(torch.cuda.max_memory_reserved() / GIB, 2),
        "planned_gib": round(plan.trainer_bytes / GIB, 2),
    }
    if kernels:
        with torch.profiler.profile() as profiler, phase("profiled_update"):
            learner.step(rank_batches[:1], Progress(step=3), rates)
        figures |= _longest_kernels(profiler, kernels)
    return figures


def _draw(entry: Weight, rows: slice) -> Tensor:
    """Draw a weight's random values on the device, since a CPU would take minutes for a large model."""
    values = torch.ones(entry.shape, dtype=torch.bfloat16, device=parallel.device())
    return (values.normal_(0, 0.02) if values.ndim > 1 else values)[rows]


def _longest_kernels(profiler: torch.profiler.profile, count: int) -> dict[str, Any]:
    """Total a profile's GPU kernels, and list the `count` that took the most time."""
    nanoseconds, launches = Counter[str](), Counter[str]()
    # The raw events, because building torch's tree of them takes minutes.
    for event in profiler.profiler.kineto_results.events():  # type: ignore[union-attr]
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
            nanoseconds[event.name()] += event.duration_ns()
            launches[event.name()] += 1
    return {
        "kernel_seconds": round(nanoseconds.total() / 1e9, 3),
        "launches": launches.total(),
        "kernels": [
            f"{spent / nanoseconds.total():.1%} in {launches[name]} of {name:.200}"
            for name, spent in nanoseconds.most_common(count)
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--layers", type=int, help="use and plan only this many of the model's layers")
    parser.add_argument("--kernels", type=int, default=0, help="profile one more update, and list its N longest")
    arguments = parser.parse_intermixed_args()
    try:
        recipe = load_recipe(arguments.recipe, arguments.overrides)
        with tempfile.TemporaryDirectory(prefix="moerl-timing-") as scratch:
            print(json.dumps(time_step(recipe, arguments.layers, arguments.kernels, Path(scratch)), indent=2))
    except MoerlError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
