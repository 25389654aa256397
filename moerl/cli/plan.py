"""`moerl plan`: estimate whether a job fits a machine and how long a step takes, from the model's config alone.

planning/plan.py estimates each phase's memory, and planning/timing.py its time. planning/search.py looks for overrides
that would make it fit.
"""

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
    response_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="The expected mean response. By default, a quarter of rollout.max_new_tokens."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Estimate a step's time and whether the job fits, and if not, what would. Exits 1 if it does not."""
    resolved = load_recipe(recipe, overrides or [])
    for option, size in (("--gpu-memory", gpu_memory), ("--host-memory", host_memory)):
        if size is not None and not 0 < size < math.inf:
            raise InputError(f"{option} must be a positive number of GiB.")
    if (response_tokens or 0) > (longest := resolved.rollout.max_new_tokens):
        raise InputError(f"--response-tokens cannot be more than rollout.max_new_tokens, which is {longest}.")
    from moerl.planning import disk, placement, search, timing
    from moerl.planning.plan import Machine, make_plan

    here = Machine.here()
    if gpus is None:
        gpus = max(here.gpus, 1) if gpu_memory else here.gpus
    machine = Machine(
        gpus,
        gpu_memory * _GIB if gpu_memory else here.gpu_bytes,
        host_memory * _GIB if host_memory else here.host_bytes,
    )
    if machine.gpus and not machine.gpu_bytes:
        raise InputError("There is no GPU here to take the size from. Add --gpu-memory, such as 79 for an H100.")
    if gpu_memory and not machine.gpus:
        raise InputError("--gpu-memory means nothing with --gpus 0.")
    work = search.workload_of(resolved)
    job_plan = make_plan(resolved, work, machine)
    lengths = timing.Lengths.expected(resolved, work, response_tokens)
    step = timing.estimate_step(resolved, work, job_plan, lengths)
    suggested = search.fitting_overrides(resolved, work, machine, lengths) if job_plan.overfull else []
    disk_bytes = disk.run_bytes(work.spec, resolved, job_plan.placement)
    if as_json:
        fields = {"parameters": work.spec.parameters} | _as_json(job_plan, disk_bytes) | {"overrides": suggested}
        seconds = {phase: float(f"{value:.3g}") for phase, value in asdict(step).items()}
        fields |= {"response_tokens": lengths.response, "step_seconds": seconds}
        typer.echo(json.dumps(fields, indent=2))
    else:
        prompt = work.max_length - resolved.rollout.max_new_tokens
        typer.echo(
            f"{work.spec.parameters:,} parameters, and sequences of {work.max_length:,} tokens, "
            f"which leaves {prompt:,} for a prompt."
        )
        if prompt < (most := resolved.data.max_prompt_tokens or 0):
            is_budget = work.max_length == resolved.train.max_tokens_per_microbatch
            limit = "train.max_tokens_per_microbatch" if is_budget else "the model's context"
            typer.echo(f"That is less than data.max_prompt_tokens={most}, because of {limit}.")
        if work.eval_length > work.max_length:
            typer.echo(f"In an evaluation, the sampler holds sequences of {work.eval_length:,} tokens.")
        typer.echo(placement.describe(job_plan.placement, resolved.rollout.engine))
        _print_estimates(job_plan, disk_bytes)
        typer.echo(
            f"Estimated time of a step on {'H100s' if machine.gpus else 'these CPU cores'}: {step}. That is from a "
            f"roofline, not a measurement, for responses of {placement.counted(round(lengths.response), 'token')} on "
            "average (--response-tokens)."
        )
        typer.echo(search.verdict(job_plan, suggested))
        if host_memory is None and machine.gpus > here.gpus and any(not phase.on_gpu for phase in job_plan.overfull):
            typer.echo("That is this machine's RAM. Give another's with --host-memory.")
    raise typer.Exit(1 if job_plan.overfull else 0)


def _as_json(plan: "Plan", disk_bytes: float) -> dict[str, object]:
    def gib(size: float) -> float:
        return round(size / _GIB, 3)

    phases = []
    for phase in plan.phases:
        sizes = {name: gib(size) for name, size in phase.rows.items()}
        phases.append({"title": phase.title, "limit_gib": gib(phase.limit), "gib": sizes})
    return {
        "fits": not plan.overfull,
        "gpu_gib": gib(plan.peak_bytes(on_gpu=True)),
        "host_gib": gib(plan.peak_bytes(on_gpu=False)),
        "disk_gib": gib(disk_bytes),
        "layout": asdict(plan.placement.layout),
        "phases": phases,
    }


def _print_estimates(plan: "Plan", disk_bytes: float) -> None:
    from moerl.planning.placement import counted

    names = sorted({name: None for phase in plan.phases for name in phase.rows}, key=lambda name: name == "overhead")
    sizes = {name: [phase.rows.get(name) for phase in plan.phases] for name in names}
    sizes |= {"total": [phase.total for phase in plan.phases], "available": [phase.limit for phase in plan.phases]}
    rows = [[name, *(f"{size / _GIB:7.2f}" if size else "" for size in row)] for name, row in sizes.items()]
    print_table(["Estimated GiB", *(phase.title for phase in plan.phases)], rows)
    cached = plan.cached_sequences
    cache = f" vLLM has room for {counted(cached, 'such sequence')} at once." if cached else ""
    typer.echo(f"It needs {disk_bytes / _GIB:.1f} GiB of disk.{cache}")
