"""Takes a later step of a recipe at its real size on simulated H100s, from the model's config alone.

    python tools/simulate_h100.py RECIPE [KEY=VALUE]... [--json]

It loads the trainer, takes two steps with their offloads and syncs, and reports on the fullest rank: its peak memory
against the plan, and the second step's copies, launches, matmul FLOPs and waits.
Floats are not computed, and nothing is timed.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

import simulated_h100

sys.path.append(str(Path(__file__).resolve().parents[1]))

from moerl.config.loading import load_recipe
from moerl.errors import MoerlError

_CAUSES_SHOWN = 5


def describe(report: dict[str, Any]) -> str:
    """Put the simulation's report into words, with the largest causes of each cost."""
    phases = ", ".join(f"{size:.2f} {phase}" for phase, size in report["reserved_gib_by_phase"].items())
    excess = report["reserved_gib"] - report["planned_gib"]
    verdict = f"That is {excess:.2f} GiB OVER the plan." if excess > 0 else "That is within the plan."
    lines = [
        f"Simulated, not measured on a GPU: {report['layers']} layers. {report['placement']}",
        f"Rank {report['rank']} is the fullest. It reserves {report['reserved_gib']:.2f} GiB at most ({phases}), "
        f"and the plan allows {report['planned_gib']:.2f}. {verdict}",
        f"In a later step it copies {report['to_host_gib']:.2f} GiB to the host and {report['to_gpu_gib']:.2f} GiB to "
        f"the GPU, {report['pageable_gib']:.3f} GiB of all that through pageable memory.",
        f"It launches {report['launches']:,} operators, with {report['matmul_tflops']:,.1f} TFLOPs of matmuls.",
        f"Training on a micro-batch takes {report['microbatch_launches']:,} launches and "
        f"{report['microbatch_matmul_tflops']:,.1f} TFLOPs of matmuls, and makes the host wait "
        f"{report['host_waits_per_layer']:g} times in each layer.",
    ]
    for title, causes in report["causes"].items():
        largest = list(causes.items())[:_CAUSES_SHOWN]
        if largest:
            lines.append(f"\n{title}")
            lines += [f"{count:>12,}  {cause}" for cause, count in largest]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--gpus", type=int, choices=range(1, 9), help="by default the recipe's cluster.max_gpus, or 1")
    parser.add_argument("--layers", type=int, help="simulate and plan only this many of the model's layers")
    parser.add_argument("--disk", metavar="FOLDER", help="keep the GPUs' memory in files there, to save RAM")
    arguments = parser.parse_intermixed_args()
    if arguments.disk and not Path(arguments.disk).is_dir():
        parser.error(f"--disk {arguments.disk} is not a folder.")
    if reason := simulated_h100.obstacle():
        parser.error(reason)
    try:
        recipe = load_recipe(arguments.recipe, arguments.overrides)
        gpus = arguments.gpus or recipe.cluster.max_gpus or 1
        if gpus > (recipe.cluster.max_gpus or gpus):
            parser.error(f"the recipe uses at most {recipe.cluster.max_gpus} GPUs. Add cluster.max_gpus={gpus}.")
        # The ranks are forked from this process, which therefore must start no threads.
        os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES=",".join(map(str, range(gpus))))
        simulated_h100.Simulation(gpus, hollow=True, disk=arguments.disk).install()
        from simulated_h100.full_size import simulate

        report = simulate(recipe, gpus, arguments.layers)
    except MoerlError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    print(json.dumps(report, indent=2) if arguments.json else describe(report))


if __name__ == "__main__":
    main()
