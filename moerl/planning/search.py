"""The check that a job fits its machine, and the search for the fastest settings under which it would.

`moerl plan` and the start of every job both use it.
"""

import itertools
import json
import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import suppress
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
from moerl.planning.memory import RankMemory, sampler_weight_bytes
from moerl.planning.placement import place, valid_layouts, without_servers
from moerl.planning.plan import GIB, Machine, Plan, Workload, make_plan
from moerl.planning.timing import Lengths, estimate_step, least_step_seconds
from moerl.runs.files import scratch_folder
from moerl.runtime.job import Placement

log = logging.getLogger(__name__)

_Changes = dict[str, Any]
"""New values by dotted recipe key."""

_NOT_ALLOWED = (ValidationError, InputError)
"""What is raised for a combination of settings that the recipe or the machine does not allow."""
_WORTH_A_KEY = 1.03
"""How much faster a step must be estimated to be, to be worth one more override."""
_LORA_RANK = 16
_PROMPT_TOKENS = 1024
"""The length that is assumed for a prompt when no data is read, unless `data.max_prompt_tokens` gives one."""


def workload_of(recipe: Recipe) -> Workload:
    """A job's workload from its recipe and the model's config alone, with no weights, tokenizer or data."""
    with scratch_folder() as scratch:
        spec = ModelSpec.read(sources.locate_description(recipe.model.path, scratch).folder)
    spec.require_usable_by(recipe)
    response, budget = recipe.rollout.max_new_tokens, recipe.train.max_tokens_per_microbatch
    if response >= budget:
        raise InputError(
            f"train.max_tokens_per_microbatch={budget} cannot hold a prompt and rollout.max_new_tokens={response}."
        )
    if response >= (positions := spec.arch.max_positions):
        raise InputError(
            f"The model's {positions} positions cannot hold a prompt and rollout.max_new_tokens={response}."
        )
    teacher = recipe.distill.teacher
    size = TeacherSize.read(sources.locate(teacher, with_weights=False).folder) if teacher else None
    prompt = recipe.data.max_prompt_tokens or _PROMPT_TOKENS
    evaluated = recipe.eval.max_new_tokens if recipe.data.eval else None
    if evaluated and evaluated >= positions:
        raise InputError(f"The model's {positions} positions cannot hold a prompt and eval.max_new_tokens={evaluated}.")
    length = min(response + prompt, budget, positions)
    eval_length = min(length - response + evaluated, positions) if evaluated else 0
    return Workload(spec, length, size, eval_length=eval_length)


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


def fitting_overrides(
    recipe: Recipe, work: Workload, machine: Machine, lengths: Lengths | None = None
) -> list[str] | None:
    """The `key=value` overrides under which the job fits with the shortest estimated step, or None if there are none.

    LoRA is tried last, because it alone changes what is learnt.
    """
    search = _Search(recipe, work, machine, lengths or Lengths.expected(recipe, work))
    for lora in _lora_options(recipe, work):
        if (changes := search.fastest(lora)) is not None:
            return [f"{key}={_as_override(value)}" for key, value in changes.items()]
    return None


class _Search:
    """The search over placements and ways to save memory. Plans are slow to make, so it rules most out beforehand."""

    def __init__(self, recipe: Recipe, work: Workload, machine: Machine, lengths: Lengths) -> None:
        self._recipe, self._work, self._machine, self._lengths = recipe, work, machine, lengths
        self._current = flatten(recipe)

    def fastest(self, given: _Changes) -> _Changes | None:
        """The best changes that include those `given` and make the job fit."""
        best, least = None, math.inf
        for bound, placed in self._placements(given):
            if bound >= least:
                break
            for cost, changes in self._fitting(placed):
                if cost < least:
                    best, least = changes, cost
        return best

    def _placements(self, given: _Changes) -> list[tuple[float, _Changes]]:
        """The fewest changes for each distinct placement, in order of its cost if memory were endless."""
        options = (self._new(option | given) for option in _placement_options(self._recipe, self._work, self._machine))
        found: dict[tuple[Placement, bool], tuple[float, _Changes]] = {}
        for changes in sorted(options, key=len):
            with suppress(*_NOT_ALLOWED):
                recipe = self._changed(changes)
                placed = without_servers(recipe) if self._work.is_supervised else recipe
                placement = place(placed, self._work.spec.arch, self._machine.gpus)
                key = placement, recipe.offload.trainer == "auto"
                if key not in found and self._holds_weights(recipe, placement):
                    bound = least_step_seconds(recipe, self._work, placement, self._lengths)
                    found[key] = bound * _WORTH_A_KEY ** len(changes), changes
        return sorted(found.values(), key=lambda option: option[0])

    def _holds_weights(self, recipe: Recipe, placement: Placement) -> bool:
        """Whether a device holds the weights of a rank with their gradients, and the sampler's, each alone."""
        rank, machine = RankMemory(self._work.spec, recipe, placement, stage=0, tokens=0), self._machine
        sampler = sampler_weight_bytes(self._work.spec, recipe, placement) if placement.servers else 0
        return max(rank.weights + rank.gradients, sampler) <= (machine.gpu_bytes or machine.host_bytes)

    def _fitting(self, placed: _Changes) -> Iterator[tuple[float, _Changes]]:
        """The cost of a placement with the optimizer where it is, and offloaded, each with the least else that fits."""
        savings = _savings(self._recipe, self._work)
        for offload in [{}] if self._recipe.offload.optimizer else [{}, {"offload.optimizer": True}]:
            changes = placed | offload | self._new(savings)
            if (cost := self._cost(changes)) is None:
                continue
            for key in reversed(self._new(savings)):
                fewer = {name: value for name, value in changes.items() if name != key}
                if (other := self._cost(fewer)) is not None and other <= cost:
                    changes, cost = fewer, other
            yield cost, changes

    def _cost(self, changes: _Changes) -> float | None:
        """A step's estimated seconds under `changes`, and a little more for each. None if the job does not fit."""
        with suppress(*_NOT_ALLOWED):
            recipe = self._changed(changes)
            if not (plan := make_plan(recipe, self._work, self._machine)).overfull:
                return estimate_step(recipe, self._work, plan, self._lengths).total * _WORTH_A_KEY ** len(changes)
        return None

    def _new(self, changes: _Changes) -> _Changes:
        return {key: value for key, value in changes.items() if value != self._current[key]}

    def _changed(self, changes: _Changes) -> Recipe:
        tree = self._recipe.model_dump()
        for key, value in changes.items():
            section, name = key.split(".")
            tree[section][name] = value
        return Recipe.model_validate(tree)


def _as_override(value: Any) -> str:
    """A value as a command line gives it. A list has no spaces or quotes for a shell to take."""
    if isinstance(value, list):
        return f"[{','.join(value)}]"
    return value if isinstance(value, str) else json.dumps(value)


def _lora_options(recipe: Recipe, work: Workload) -> list[_Changes]:
    """What to train, from most to least: what the recipe says, then LoRA, and then LoRA without the routed experts."""
    lora: _Changes = {} if recipe.lora.rank else {"lora.rank": _LORA_RANK}
    options = [{}, lora] if lora else [lora]
    present = {LORA_TARGETS[entry.role] for entry in work.spec.weights if entry.is_projection}
    targets = present if isinstance(recipe.lora.targets, str) else set(recipe.lora.targets)
    if targets > {"experts"}:
        options.append(lora | {"lora.targets": sorted(targets - {"experts"})})
    return options


def _savings(recipe: Recipe, work: Workload) -> _Changes:
    """Every way to hold less that leaves the placement and the optimizer as they are."""
    savings: _Changes = {"train.recompute": recipe.train.recompute or "auto"}
    savings["offload.activations"] = recipe.offload.activations or "auto"
    savings["train.max_tokens_per_microbatch"] = min(work.max_length, recipe.train.max_tokens_per_microbatch)
    return savings


def _placement_options(recipe: Recipe, work: Workload, machine: Machine) -> Iterator[_Changes]:
    """The recipe's own placement, and each number of trainer ranks with each TP, PP and CP size and the largest EP."""
    arch, samplers = work.spec.arch, _sampler_options(recipe, work, machine)
    yield from samplers
    all_gpus = {"cluster.max_gpus": None} if machine.gpus > (recipe.cluster.max_gpus or machine.gpus) else {}
    for ranks in range((machine.gpus or 1) * recipe.cluster.nodes, 0, -1):
        for layout, sampler in itertools.product(valid_layouts(arch, ranks), samplers):
            if layout.expert == math.gcd(ranks // layout.pipeline, arch.experts or 1):
                sizes = {f"parallel.{name}": getattr(layout, name) for name in ("tensor", "pipeline", "context")}
                if recipe.parallel.expert != "auto":
                    sizes["parallel.expert"] = layout.expert
                yield {"cluster.trainer_ranks": ranks} | all_gpus | sizes | sampler


def _sampler_options(recipe: Recipe, work: Workload, machine: Machine) -> list[_Changes]:
    """The ways to place vLLM: where it is, on GPUs of its own, or time-shared, and each with every TP size."""
    if not machine.gpus or recipe.rollout.engine != "vllm" or work.is_supervised or recipe.rollout.servers:
        return [{}]
    # Each names only the keys that stand in its way: under cluster.colocate=auto, offload.trainer decides.
    apart: _Changes = {"cluster.colocate": False} if recipe.cluster.colocate is True else {}
    if recipe.offload.trainer is True:
        apart["offload.trainer"] = False
    time_shared: _Changes = {"cluster.colocate": True} if recipe.cluster.colocate is False else {}
    places = [{}, apart, time_shared | {"offload.trainer": True}]
    sizes = {recipe.cluster.rollout_tensor, *(size for size in (1, 2, 4) if size <= machine.gpus)}
    return [changes | {"cluster.rollout_tensor": size} for changes in places for size in sorted(sizes)]
