"""`moerl plan`: a job's needs from its recipe and the model's config, with no weights, tokenizer or data."""

import logging
import shutil
from pathlib import Path

from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.models import sources
from moerl.models.spec import ModelSpec
from moerl.models.teacher import TeacherSize
from moerl.planning.plan import GIB, Machine, Plan, Workload
from moerl.planning.search import fitting_overrides, verdict
from moerl.runs.locks import scratch_folder

log = logging.getLogger(__name__)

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
