"""Checking a job without starting it or downloading weights, for this machine or for the GPUs that its recipe needs."""

import logging
import math
from dataclasses import replace
from pathlib import Path

from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.inference.vllm_command import require_servable
from moerl.planning.placement import counted, without_servers
from moerl.planning.plan import GIB, H100_BYTES, Machine, Plan, Workload, make_plan
from moerl.planning.search import fitting_overrides, verdict, workload_of
from moerl.runs.files import scratch_folder
from moerl.runtime.machine import require_usable_machine
from moerl.supervisor.preflight import PreflightResult, preflight
from moerl.tasks import TRAIN, TaskSpec

log = logging.getLogger(__name__)

_NODE_GPUS = 8


def check_recipe(recipe: Recipe, task: TaskSpec, gpus: int | None = None) -> Recipe:
    """All of `--dry-run`: check the job as it is written, describe it, and return the recipe that it would run."""
    with scratch_folder() as scratch:
        checked = check_as_written(recipe, scratch, task, gpus)
    log.info("\n".join(checked.describe(task)))
    return checked.recipe


def check_launch(recipe: Recipe, gpus_elsewhere: int | None = None) -> None:
    """Check and describe a job that is about to start here, or on nodes that have this machine's files."""
    with scratch_folder() as scratch:
        checked = preflight(recipe, scratch, TRAIN, download=False, gpus_elsewhere=gpus_elsewhere)
    log.info("\n".join(checked.describe(TRAIN)))


def check_as_written(recipe: Recipe, scratch: Path, task: TaskSpec, gpus: int | None = None) -> PreflightResult:
    """Run the preflight for nodes of `gpus` H100s, or for this machine if that is 0.

    By default it is for this machine, unless that has no GPU and the job needs some.
    """
    if gpus is None:
        gpus = _gpus_needed(recipe, task)
    if not gpus:
        return preflight(recipe, scratch, task, download=False)
    checked = preflight(recipe, scratch, task, download=False, gpus_elsewhere=gpus, shares_files=False)
    plan = checked.plan
    if plan.overfull:
        overrides = fitting_overrides(checked.recipe, checked.work, _h100s(gpus))
        log.warning(f"Warning about training this recipe on {_described(recipe, gpus)}. {verdict(plan, overrides)}")
    else:
        host_gib = plan.peak_bytes(on_gpu=False) / GIB
        log.info(f"It fits {_described(recipe, gpus)}, with {host_gib:,.0f} GiB of host RAM.")
    return checked


def _gpus_needed(recipe: Recipe, task: TaskSpec) -> int:
    """The GPUs on each node to check the job for, or 0 to check it for this machine."""
    here = Machine.here()
    if here.gpus:
        return 0
    require_usable_machine()  # GPUs that torch cannot use must not pass for none
    try:
        work = replace(workload_of(recipe if task.samples else without_servers(recipe)), is_supervised=not task.samples)
    except InputError:  # the preflight says it better, unless it first refuses a GPU's settings on a CPU
        return (recipe.cluster.max_gpus or 0) if task.samples else 0
    plan, gpus = _try_plan(recipe, task, work, here), recipe.cluster.max_gpus or _NODE_GPUS
    if isinstance(plan, Plan) and not plan.overfull:
        return 0
    if not recipe.cluster.max_gpus and isinstance(_try_plan(recipe, task, work, _h100s(gpus)), InputError):
        return 0  # nothing says that it is meant for GPUs
    if isinstance(plan, Plan):
        obstacle = f"it would need {plan.peak_bytes(on_gpu=False) / GIB:,.0f} GiB of RAM"
    else:
        obstacle = str(plan).partition(". ")[0].removesuffix(".")  # without its advice, which is for a CPU
    log.info(
        f"This machine has no GPU, and the job cannot run on its CPU ({obstacle}). "
        f"It is checked for {_described(recipe, gpus)}."
    )
    return gpus


def _try_plan(recipe: Recipe, task: TaskSpec, work: Workload, machine: Machine) -> Plan | InputError:
    """The job's plan for a machine, or the reason why it could not run there."""
    try:
        plan = make_plan(recipe, work, machine)
        if task.engine(recipe) == "vllm":
            require_servable(work.spec.arch, recipe, plan.placement, work.served_length)
    except InputError as error:
        return error
    return plan


def _h100s(gpus: int) -> Machine:
    return Machine(gpus, H100_BYTES, math.inf)


def _described(recipe: Recipe, gpus: int) -> str:
    each = counted(min(gpus, recipe.cluster.max_gpus or gpus), "H100")
    return each if recipe.cluster.nodes == 1 else f"{recipe.cluster.nodes} nodes of {each}"
