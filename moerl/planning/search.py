"""Finding the mildest overrides under which a job fits."""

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
from moerl.planning.placement import valid_layouts
from moerl.planning.plan import GIB, Machine, Plan, Workload, make_plan
from moerl.runs.files import scratch_folder

log = logging.getLogger(__name__)

Changes = dict[str, Any]
Option = tuple[float, Changes]
"""A rough cost in speed, and the keys to set. LoRA costs the most, because it alone changes what is learnt."""

_LORA_RANK = 16


def verdict(plan: Plan, overrides: list[str] | None) -> str:
    if not plan.overfull:
        return "It fits."
    needs = "; ".join(f"{own.title} needs {own.total / GIB:.1f} GiB of {own.limit / GIB:.1f}" for own in plan.overfull)
    if overrides is None:
        return f"It does not fit: {needs}. No layout, recompute, offload or LoRA makes it fit this machine."
    return f"It does not fit: {needs}. It would with:\n  {' '.join(overrides)}"


def fitting_overrides(recipe: Recipe, work: Workload, machine: Machine) -> list[str] | None:
    current, activations = flatten(recipe), _activations(recipe, work)
    offloads: list[Option] = [(0, {}), (4, {"offload.optimizer": True})]
    offloads += [(cost + 0.25, own | {"checkpoint.background": False}) for cost, own in offloads]
    for lora in ({},) if recipe.lora.rank else ({}, {"lora.rank": _LORA_RANK}):
        # Most placements fail even with the fewest activations, which rules them out at once.
        placements = [
            (cost, placed)
            for cost, placed in _placements(recipe, work, machine)
            if any(_fits(recipe, placed | activations[-1][1] | own | lora, work, machine) for _, own in offloads)
        ]
        combinations = itertools.product(placements, activations, offloads)
        for chosen in sorted(combinations, key=lambda options: sum(cost for cost, _ in options)):
            merged = {key: value for _, own in chosen for key, value in own.items()} | lora
            if _fits(recipe, merged, work, machine):
                return [f"{key}={json.dumps(value)}" for key, value in merged.items() if value != current[key]]
    return None


def _activations(recipe: Recipe, work: Workload) -> list[Option]:
    """The last saves the most."""
    shortest = {"train.max_tokens_per_microbatch": min(work.max_length, recipe.train.max_tokens_per_microbatch)}
    return [(0, {}), (1, {"train.recompute": True}), (2.5, {"train.recompute": True} | shortest)]


def _placements(recipe: Recipe, work: Workload, machine: Machine) -> list[Option]:
    def others() -> Iterator[Option]:
        sharing: list[Option] = [(0, {})]
        if machine.gpus and recipe.rollout.engine == "vllm" and not (work.is_supervised or recipe.rollout.servers):
            sharing += [
                (0.5, {"cluster.colocate": False, "offload.trainer": False}),
                (2, {"cluster.colocate": True, "offload.trainer": True}),
            ]
            if recipe.cluster.rollout_tensor == 1:
                sharing += [
                    (cost + math.log2(tensor), own | {"cluster.rollout_tensor": tensor})
                    for (cost, own), tensor in itertools.product(sharing[1:], (2, 4))
                    if tensor <= machine.gpus
                ]
        gpus = (machine.gpus or 1) * recipe.cluster.nodes
        for ranks in range(gpus, 0, -1):
            more = {"cluster.max_gpus": None} if machine.gpus > (recipe.cluster.max_gpus or machine.gpus) else {}
            for layout, (cost, shared) in itertools.product(valid_layouts(work.spec.arch, ranks), sharing):
                if layout.expert == math.gcd(ranks // layout.pipeline, work.spec.arch.experts or 1):
                    idle = math.log2(gpus / ranks)
                    sizes = {"parallel.tensor": layout.tensor, "parallel.pipeline": layout.pipeline}
                    if recipe.parallel.expert != "auto":
                        sizes["parallel.expert"] = layout.expert
                    cost += 1 + 4 * idle + math.log2(layout.tensor) + 1.5 * math.log2(layout.pipeline)
                    yield cost, {"cluster.trainer_ranks": ranks} | more | sizes | shared

    return [(0, {}), *others()]


def _fits(recipe: Recipe, changes: Changes, work: Workload, machine: Machine) -> bool:
    tree = recipe.model_dump()
    for key, value in changes.items():
        section, name = key.split(".")
        tree[section][name] = value
    try:
        return not make_plan(Recipe.model_validate(tree), work, machine).overfull
    except (ValidationError, InputError):  # a combination that this recipe or machine does not allow
        return False


# FOLD: `moerl plan`: a job's needs from its recipe and the model's config, with no weights, tokenizer or data.
_PROMPT_TOKENS = 1024


def workload_of(recipe: Recipe) -> Workload:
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
    """Unless it `refuses` a job that is too large, it warns."""
    run = Path(recipe.run_dir).resolve()
    if plan.overfull:
        said = verdict(plan, fitting_overrides(recipe, work, machine))
        if refuses:
            raise InputError(f"{said}\n`moerl plan` shows why. To start all the same, set cluster.require_fit=false.")
        log.warning(said)
    free = shutil.disk_usage(next(folder for folder in (run, *run.parents) if folder.exists())).free
    used = sum(path.stat().st_size for path in run.glob("checkpoints/*/*"))
    if free + used < plan.disk_bytes:
        log.warning(f"This job may need {plan.disk_bytes / GIB:.0f} GiB of disk, and {free / GIB:.0f} GiB are free.")
