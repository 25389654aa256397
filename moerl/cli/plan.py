import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from moerl.cli.common import Overrides, RecipeName, print_table
from moerl.config.loading import load_recipe
from moerl.errors import InputError

if TYPE_CHECKING:
    from moerl.planning.plan import Plan

_GIB = 2**30


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpus: Annotated[int | None, typer.Option(min=0, max=8, help="GPUs. By default, those here.")] = None,
    gpu_memory: Annotated[float | None, typer.Option(metavar="GIB", help="Of each GPU. By default, as here.")] = None,
    host_memory: Annotated[float | None, typer.Option(metavar="GIB", help="RAM. By default, as here.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Estimate from the model's config whether the job fits, and if not, what would. Exits 1 if it does not."""
    resolved = load_recipe(recipe, overrides or [])
    for option, size in (("--gpu-memory", gpu_memory), ("--host-memory", host_memory)):
        if size is not None and not 0 < size < math.inf:
            raise InputError(f"{option} must be a positive number of GiB.")
    from moerl.planning import placement, search
    from moerl.planning.plan import Machine, make_plan
    from moerl.planning.search import workload_of

    here = Machine.here()
    machine = Machine(
        gpus if gpus is not None else here.gpus or int(gpu_memory is not None),
        gpu_memory * _GIB if gpu_memory else here.gpu_bytes,
        host_memory * _GIB if host_memory else here.host_bytes,
    )
    if machine.gpus and not machine.gpu_bytes:
        raise InputError("There is no GPU here to take the size from. Add --gpu-memory, such as 79 for an H100.")
    if gpu_memory and not machine.gpus:
        raise InputError("--gpu-memory means nothing with --gpus 0.")
    work = workload_of(resolved)
    made = make_plan(resolved, work, machine)
    suggested = search.fitting_overrides(resolved, work, machine) if made.overfull else []
    if as_json:
        typer.echo(
            json.dumps({"parameters": work.spec.parameters} | _as_json(made) | {"overrides": suggested}, indent=2)
        )
    else:
        typer.echo(
            f"{work.spec.parameters:,} parameters, and sequences of {work.max_length:,} tokens, "
            f"which leaves {work.max_length - resolved.rollout.max_new_tokens:,} for a prompt."
        )
        typer.echo(placement.describe(made.placement, resolved.rollout.engine))
        _print_estimates(made)
        typer.echo(search.verdict(made, suggested))
        if host_memory is None and machine.gpus > here.gpus and any(not own.on_gpu for own in made.overfull):
            typer.echo("That is this machine's RAM. Give another's with --host-memory.")
    raise typer.Exit(1 if made.overfull else 0)


def _as_json(made: "Plan") -> dict[str, object]:
    def gib(size: float) -> float:
        return round(size / _GIB, 3)

    return {
        "fits": not made.overfull,
        "gpu_gib": gib(made.peak_bytes(on_gpu=True)),
        "host_gib": gib(made.peak_bytes(on_gpu=False)),
        "disk_gib": gib(made.disk_bytes),
        "layout": asdict(made.placement.layout),
        "phases": [
            {"title": own.title, "limit_gib": gib(own.limit), "gib": {name: gib(n) for name, n in own.rows.items()}}
            for own in made.phases
        ],
    }


def _print_estimates(made: "Plan") -> None:
    names = sorted({name: None for phase in made.phases for name in phase.rows}, key=lambda name: name == "overhead")
    sizes = {name: [phase.rows.get(name) for phase in made.phases] for name in names}
    sizes |= {"total": [phase.total for phase in made.phases], "available": [phase.limit for phase in made.phases]}
    rows = [[name, *(f"{size / _GIB:7.2f}" if size else "" for size in own)] for name, own in sizes.items()]
    print_table(["Estimated GiB", *(phase.title for phase in made.phases)], rows)
    cache = f" vLLM has room for {made.cached_sequences:,} such sequences at once." if made.cached_sequences else ""
    typer.echo(f"It needs {made.disk_bytes / _GIB:.1f} GiB of disk.{cache}")
