"""A new run that begins at another's checkpoint. The old run is only read."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moerl.config.loading import dump_recipe, load_recipe
from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.runs import files
from moerl.runs.directory import RunDirectory
from moerl.runs.resuming import OF_THE_SCORES, OF_THE_WEIGHTS, differences, require_loadable

FIXED_AT_BRANCH = ("model.path", *OF_THE_WEIGHTS, *OF_THE_SCORES, "promotion.")


def branched_recipe(parent: RunDirectory, new: Path, step: int | None, overrides: list[str]) -> tuple[Recipe, int]:
    """The new run's recipe, and the step that it begins after."""
    parent.require_run()
    steps = parent.checkpoint_steps()
    if not steps or step not in (None, *steps):
        kept = f"It has those of steps {', '.join(map(str, steps))}." if steps else "Start a new run instead."
        raise InputError(f"{parent.path} has no checkpoint{'' if step is None else f' of step {step}'}. {kept}")
    step = steps[-1] if step is None else step
    if re.match(r"[\w.]+=", str(new)):
        raise InputError(f"'{new}' is an override. Name the new run's folder first: moerl branch RUN NEW KEY=VALUE.")
    if new.exists():
        raise InputError(f"{new} exists. Name a new folder, or resume a branch with `moerl train {new}/config.yaml`.")
    if new.resolve().is_relative_to(parent.path.resolve()):
        raise InputError(f"{new} is inside {parent.path}, which a branch leaves as it is. Name a folder outside it.")
    if any(override.startswith("run_dir=") for override in overrides):
        raise InputError(f"The branch's run_dir is {new}. Remove the override.")

    old, recipe = load_recipe(str(parent.config)), load_recipe(str(parent.config), [*overrides, f"run_dir={new}"])
    if fixed := [key for key in changes(old, recipe) if key.startswith(FIXED_AT_BRANCH)]:
        kept = (
            "weights and optimizer" if fixed[0].startswith(("model.path", *OF_THE_WEIGHTS)) else "evaluations and gates"
        )
        raise InputError(
            f"{fixed[0]} cannot change in a branch, which goes on with the run's {kept}. "
            "Start a new run, if need be from the folder that `moerl convert` makes of the checkpoint."
        )
    if step >= recipe.train.steps:
        raise InputError(f"A branch after step {step} has nothing to do at train.steps={recipe.train.steps}. Raise it.")
    if recipe.router.freeze_after == 0 and old.router.freeze_after != 0 and step and not recipe.lora.rank:
        recipe = recipe.with_changes(router={"freeze_after": step})  # the same, with the optimizer's state in place
    require_loadable(old, recipe)
    return recipe, step


def changes(old: Recipe, new: Recipe) -> dict[str, Any]:
    return {key: own for key, own in differences(old, new).items() if key != "run_dir"}


@contextmanager
def building(
    parent: RunDirectory, recipe: Recipe, step: int, manifest: dict[str, Any], also_keep: int | None
) -> Iterator[RunDirectory]:
    """It has the parent's history up to `step`, so `moerl train` resumes it. `also_keep` is another checkpoint."""
    with files.building_folder(Path(recipe.run_dir)) as folder:
        run = RunDirectory(folder)
        shared = [path for path, own in parent.records().items() if own <= step] + [parent.probe, parent.reference]
        shared += [parent.checkpoint(own) for own in {step, also_keep} if own is not None]
        for path in filter(Path.exists, shared):
            destination = folder / path.relative_to(parent.path)
            destination.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                shutil.copytree(path, destination, copy_function=_share)
            else:
                _share(path, destination)
        for name in run.evaluated_sets():
            parent.copy_manifest(run.evaluation(name, 0).parent)
        files.write_jsonl(run.metrics, [row for row in parent.read_metrics() if row["step"] <= step])
        files.write_text(run.config, dump_recipe(recipe))
        files.write_json(run.manifest, manifest)
        yield run


def _share(source: str | Path, destination: str | Path) -> None:
    """A hard link takes no room, and is safe because a run replaces its files and never writes into them."""
    try:
        os.link(source, destination)
    except OSError:  # another file system
        shutil.copy2(source, destination)
