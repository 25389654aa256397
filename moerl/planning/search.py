"""The check that a job fits its machine, and the search for the mildest overrides under which it would.

`moerl plan` and the start of every job both use it.
"""

import itertools
import json
import logging
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from moerl.config.loading import flatten
from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.models import sources
from moerl.models.spec import ModelSpec, TeacherSize
from moerl.models.weight_map import LORA_TARGETS
from moerl.planning import disk
from moerl.planning.placement import valid_layouts
from moerl.planning.plan import GIB, Machine, Plan, Workload, make_plan
from moerl.runs.files import scratch_folder

log = logging.getLogger(__name__)

_Changes = dict[str, Any]
"""New values by dotted recipe key."""
_Option = tuple[float, _Changes]
"""A rough cost in speed, and the keys to set."""

_LORA_RANK = 16
_PROMPT_TOKENS = 1024
"""The length that is assumed for a prompt when no data is read."""


def workload_of(recipe: Recipe) -> Workload:
    """A job's workload from its recipe and the model's config alone, with no weights, tokenizer or data."""
    with scratch_folder() as scratch:
        spec = ModelSpec.read(sources.locate_description(recipe.model.path, scratch).folder)
    spec.require_usable_by(recipe)
    response, budget = recipe.rollout.max_new_tokens, recipe.train.max_tokens_per_microbatch
    if response > budget:
        raise InputError(
            f"train.max_tokens_per_microbatch={budget} cannot hold a response of rollout.max_new_tokens={response}."
        )
    if response >= (positions := spec.arch.max_positions):
        raise InputError(
            f"The model's {positions} positions cannot hold a prompt and rollout.max_new_tokens={response}."
        )
    teacher = recipe.distill.teacher
    size = TeacherSize.read(sources.locate(teacher, with_weights=False).folder) if teacher else None
    return Workload(spec, min(response + _PROMPT_TOKENS, budget, positions), size)


def require_fit(plan: Plan, recipe: Recipe, work: Workload, machine: Machine, refuses: bool) -> None:
    """Refuse a job that does not fit in memory, or only warn if `refuses` is false. Too little disk always warns."""
    run = Path(recipe.run_dir).resolve()
    if plan.overfull:
        message = verdict(plan, fitting_overrides(recipe, work, machine))
        if refuses:
            raise InputError(
                f"{message}\n`moerl plan` shows why. To start all the same, set cluster.require_fit=false."
            )
        log.warning(f"Warning about training this recipe here. {message}")
    free = shutil.disk_usage(next(folder for folder in (run, *run.parents) if folder.exists())).free
    used = sum(path.stat().st_size for path in run.glob("checkpoints/*/*"))
    if free + used < (needed := disk.run_bytes(work.spec, recipe, plan.placement)):
        log.warning(f"This job may need {needed / GIB:.0f} GiB of disk, and {free / GIB:.0f} GiB are free.")


def verdict(plan: Plan, overrides: list[str] | None) -> str:
    """Tell the user whether the plan fits, and if not, what overflows and which `overrides` would cure it."""
    if not plan.overfull:
        return "It fits."
    needs = "; ".join(
        f"{phase.title} needs {phase.total / GIB:.1f} GiB of {phase.limit / GIB:.1f}" for phase in plan.overfull
    )
    if overrides is None:
        return f"It does not fit: {needs}. No layout, recompute, offload or LoRA makes it fit this machine."
    return f"It does not fit: {needs}. It would with:\n  {' '.join(overrides)}"


def fitting_overrides(recipe: Recipe, work: Workload, machine: Machine) -> list[str] | None:
    """The `key=value` overrides that make the job fit at the least cost in speed, or None if there are none.

    LoRA is tried last, because it alone changes what is learnt.
    """
    current, activations = flatten(recipe), _activation_options(recipe, work)
    offloads: list[_Option] = [(0, {}), (4, {"offload.optimizer": True})]
    _, leanest = activations[-1]
    for lora in _lora_options(recipe, work):
        # Most placements fail even with the fewest activations, which rules them out at once.
        placements = [
            (cost, placed)
            for cost, placed in _placement_options(recipe, work, machine)
            if any(_fits(recipe, placed | leanest | offload | lora, work, machine) for _, offload in offloads)
        ]
        combinations = itertools.product(placements, activations, offloads)
        for chosen in sorted(combinations, key=lambda options: sum(cost for cost, _ in options)):
            merged = {key: value for _, changes in chosen for key, value in changes.items()} | lora
            if _fits(recipe, merged, work, machine):
                return [f"{key}={_as_override(value)}" for key, value in merged.items() if value != current[key]]
    return None


def _as_override(value: Any) -> str:
    """A value as a command line gives it. A list has no spaces or quotes for a shell to take."""
    return f"[{','.join(value)}]" if isinstance(value, list) else json.dumps(value)


def _lora_options(recipe: Recipe, work: Workload) -> list[_Changes]:
    """What to train, from most to least: what the recipe says, then LoRA, and then LoRA without the routed experts."""
    lora: _Changes = {} if recipe.lora.rank else {"lora.rank": _LORA_RANK}
    options = [{}, lora] if lora else [lora]
    present = {LORA_TARGETS[entry.role] for entry in work.spec.weights if entry.is_projection}
    targets = present if recipe.lora.targets == "all" else set(recipe.lora.targets)
    if targets > {"experts"}:
        options.append(lora | {"lora.targets": sorted(targets - {"experts"})})
    return options


def _activation_options(recipe: Recipe, work: Workload) -> list[_Option]:
    """The ways to hold fewer activations. The last saves the most."""
    shortest = {"train.max_tokens_per_microbatch": min(work.max_length, recipe.train.max_tokens_per_microbatch)}
    return [(0, {}), (1, {"train.recompute": True}), (2.5, {"train.recompute": True} | shortest)]


def _placement_options(recipe: Recipe, work: Workload, machine: Machine) -> Iterator[_Option]:
    """The recipe's own placement, and then each number of trainer ranks with each TP and PP size and the largest EP."""
    yield 0, {}
    arch, samplers = work.spec.arch, _sampler_options(recipe, work, machine)
    gpus = (machine.gpus or 1) * recipe.cluster.nodes
    all_gpus = {"cluster.max_gpus": None} if machine.gpus > (recipe.cluster.max_gpus or machine.gpus) else {}
    for ranks in range(gpus, 0, -1):
        for layout, (cost, sampler) in itertools.product(valid_layouts(arch, ranks), samplers):
            if layout.expert == math.gcd(ranks // layout.pipeline, arch.experts or 1):
                sizes = {"parallel.tensor": layout.tensor, "parallel.pipeline": layout.pipeline}
                if recipe.parallel.expert != "auto":
                    sizes["parallel.expert"] = layout.expert
                cost += 1 + 4 * math.log2(gpus / ranks) + math.log2(layout.tensor) + 1.5 * math.log2(layout.pipeline)
                yield cost, {"cluster.trainer_ranks": ranks} | all_gpus | sizes | sampler


def _sampler_options(recipe: Recipe, work: Workload, machine: Machine) -> list[_Option]:
    """The ways to place vLLM: as it is, on GPUs of its own, or time-shared, and the last two also with TP."""
    if not machine.gpus or recipe.rollout.engine != "vllm" or work.is_supervised or recipe.rollout.servers:
        return [(0, {})]
    options: list[_Option] = [
        (0.5, {"cluster.colocate": False, "offload.trainer": False}),
        (2, {"cluster.colocate": True, "offload.trainer": True}),
    ]
    if recipe.cluster.rollout_tensor == 1:
        options += [
            (cost + math.log2(tensor), changes | {"cluster.rollout_tensor": tensor})
            for (cost, changes), tensor in itertools.product(options, (2, 4))
            if tensor <= machine.gpus
        ]
    return [(0, {}), *options]


def _fits(recipe: Recipe, changes: _Changes, work: Workload, machine: Machine) -> bool:
    tree = recipe.model_dump()
    for key, value in changes.items():
        section, name = key.split(".")
        tree[section][name] = value
    try:
        return not make_plan(Recipe.model_validate(tree), work, machine).overfull
    except (ValidationError, InputError):  # a combination that this recipe or machine does not allow
        return False
