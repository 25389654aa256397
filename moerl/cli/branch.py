"""`moerl branch`: train a new run from another run's checkpoint, with changed settings.

supervisor/preflight.py checks the changed recipe as for any job, runs/resuming.py lays out the new run directory, and
supervisor/main.py resumes it.
"""

import logging
from pathlib import Path
from typing import Annotated

import typer

from moerl.cli.common import Overrides, Run
from moerl.config.loading import load_recipe
from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.runs import files, resuming
from moerl.runs.directory import RunDirectory
from moerl.runs.manifest import require_whole
from moerl.tasks import TASKS, TaskSpec

log = logging.getLogger(__name__)


def branch(
    run: Run,
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The new run's folder.")],
    overrides: Overrides = None,
    step: Annotated[int | None, typer.Option(min=0, help="The checkpoint's step. By default the newest.")] = None,
) -> None:
    """Train a new run from a checkpoint of RUN, with changed settings. RUN is left as it is."""
    parent = RunDirectory(run)
    recipe, step = resuming.branched_recipe(parent, new, step, overrides or [])
    from moerl.supervisor.main import run_job

    run_job(recipe, _create_branch(parent, recipe, step))


def _create_branch(parent: RunDirectory, recipe: Recipe, step: int) -> TaskSpec:
    """Check the branch's recipe and write its run directory. Returns the parent's task."""
    inherited = parent.read_manifest()
    task = TASKS[inherited["task"]]
    require_whole(parent.checkpoint(step))
    files.require_writable(Path(recipe.run_dir), recipe.run_dir)
    from moerl.analysis.comparison import best_step
    from moerl.objectives.loss import stores_reference
    from moerl.supervisor.preflight import preflight

    with files.scratch_folder() as scratch:
        checked = preflight(recipe, scratch, task, inherited=inherited)
    recipe, manifest = checked.recipe, checked.manifest
    if step >= recipe.train.steps:
        raise InputError(f"train.epochs ends at step {recipe.train.steps}, so the branch has nothing to do. Raise it.")
    changed = resuming.changed_keys(load_recipe(str(parent.config)), recipe)
    resuming.require_same_model(parent, recipe, resuming.changed_contents(inherited, manifest))
    for name, held_out in manifest.get("held_out", {}).items():
        if held_out["digest"] != inherited["held_out"][name]["digest"]:
            _require_change_allowed(name, parent, recipe)
            manifest["changes"] = [{"after_step": step, "keys": {}, "contents": ["data"]}]
    manifest["parent"] = {"run_dir": str(parent.path), "step": step, "changes": changed}

    rows = [row for row in parent.read_metrics() if row["step"] <= step]
    best = best_step(rows, recipe.promotion, parent.checkpoint_steps()) if recipe.promotion.validation else None
    with resuming.building_branch(parent, recipe, step, manifest, also_keep=best) as run:
        if task.is_rl and stores_reference(recipe) and not run.reference.exists():
            from moerl.backend.checkpoints import convert  # only here, because it imports Megatron

            convert(run.checkpoint(step), run.reference)
            log.warning(f"{parent.path} kept no reference, so the KL is measured from its step {step}.")
    log.info(
        f"{recipe.run_dir} branches from step {step}. To resume it: moerl {task.name} {recipe.run_dir}/config.yaml"
    )
    return task


def _require_change_allowed(held_out: str, parent: RunDirectory, recipe: Recipe) -> None:
    """Raise unless this held-out set may differ from the parent's.

    It differs if its file has changed, or if this release reads it differently.
    """
    difference = f"data.eval.{held_out} has other problems than {parent.path} was evaluated on."
    if recipe.promotion.validation:
        raise InputError(f"{difference} Promotion compares its evaluations, so restore them, or start a new run.")
    if "data.eval" not in recipe.checkpoint.allow_changes:
        raise InputError(
            f"{difference} Restore them, or go on with {resuming.allow_changes_override(recipe, 'data.eval')}."
        )
