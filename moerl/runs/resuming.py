"""Resuming and branching: whether a recipe may continue a run, and from which checkpoint.

A branch is a new run that begins at another's checkpoint, and only reads that run. The `Trait`s of a key say whether it
may change in either case.
"""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moerl.config.loading import dump_recipe, flatten, load_recipe
from moerl.config.results import PromotionConfig
from moerl.config.schema import Recipe
from moerl.config.section import Trait
from moerl.errors import InputError, RunError
from moerl.runs import files
from moerl.runs.directory import RunDirectory
from moerl.runs.manifest import damage_to

log = logging.getLogger(__name__)

FIXED_AT_BRANCH = Recipe.keys_with(Trait.NAMES_MODEL, Trait.DEFINES_WEIGHTS, Trait.FIXED_FOR_PROMOTION)
"""The keys that a branch must take from its parent."""
_FREE_KEYS = Recipe.keys_with(Trait.FREE_ON_RESUME)
_PROMOTION_KEYS = Recipe.keys_with(Trait.FIXED_FOR_PROMOTION)
_LIMITS = ("max_new_tokens", "temperature")
_NUMERICS = ("rollout.quantization", "rollout.kv_cache_dtype", "environment.max_concurrent", "sandbox.")
_MEASURING_KEYS = (
    *(key for key in Recipe.keys_with(Trait.SHAPES_EVALUATION) if not key.startswith(_NUMERICS)),
    *("rollout.temperature", "eval.temperature", "reward.correctness"),
)
"""The keys that can decide what an evaluation measures."""
_REREAD = "If no file has changed, this release reads some rows differently, as its changelog says."
_CONTENTS: dict[str, tuple[tuple[str, ...], str]] = {
    "data": (Recipe.keys_with(Trait.DEFINES_ROWS), "the data"),
    "chat_template": (Recipe.keys_with(Trait.NAMES_MODEL), "the chat template"),
    "base_weights": (Recipe.keys_with(Trait.NAMES_MODEL), "the weights at model.path"),
    "tokenizer": ((), "the tokenizer"),
    "model_architecture": ((), "the model's architecture"),
}
"""For each hash in the manifest: the keys whose allowance excuses a difference, and its name in a message."""


@dataclass(frozen=True)
class ResumableRun:
    """An existing run that the recipe may continue."""

    run: RunDirectory
    manifest: dict[str, Any]
    step: int | None
    """The step of the newest whole checkpoint, or None if the run starts over."""
    changes: dict[str, dict[str, Any]]
    """The changed keys that affect what the run learns, each with what it `was` and is `now`."""

    def continued(self, recipe: Recipe, fresh: dict[str, Any]) -> dict[str, Any]:
        """Return the run's manifest from here on, given the `fresh` one that a new run of this recipe would have.

        It refuses changes to the data or the model that the recipe does not allow, and records all others.
        """
        allowed, changed = recipe.checkpoint.allow_changes, changed_contents(self.manifest, fresh)
        require_same_model(self.run, recipe, changed)
        if self.manifest.get("held_out") != fresh.get("held_out") and recipe.promotion.validation:
            raise InputError(
                f"{self.run.path} chooses its best checkpoint by data.eval, so that cannot change. {_REREAD} "
                f"Restore the files, choose a new run_dir, or go on without promotion: {without_promotion(recipe)}."
            )
        for name in [name for name in changed if name in _CONTENTS]:
            excuses, what = _CONTENTS[name]
            if set(allowed).isdisjoint(excuses):
                reread = f" {_REREAD}" if name == "data" else ""
                raise InputError(
                    f"{self.run.path} began with other contents of {what}.{reread} Restore them, choose a new run_dir, "
                    f"or go on with {allow_changes_override(recipe, excuses[0])}."
                )
        if not (changed or self.changes):
            return self.manifest | fresh
        for name in changed:  # code needs no allowance: mending a crash in it must not cost the run
            what = _CONTENTS[name][1] if name in _CONTENTS else f"the {name.removesuffix('_code')}'s code"
            log.warning(f"Since this run last started, there has been a change in {what}.")
        for key, change in self.changes.items():
            log.warning(f"As allowed, {key} changes from {change['was']!r} to {change['now']!r}.")
        entry = {"after_step": self.step or 0, "keys": self.changes, "contents": changed}
        return self.manifest | fresh | {"changes": [*self.manifest.get("changes", []), entry]}


def find_same_run(run: RunDirectory, recipe: Recipe, task: str) -> ResumableRun | None:
    """Return the run that this job would continue, if any, or refuse a recipe of another run.

    It needs no `train.steps`, which the data may yet decide, and so leaves the `step` to `find_resumable`.
    """
    run.require_usable()
    if not (run.checkpoints() or run.read_metrics() or run.exports()):
        return None  # an attempt that failed before it had a result holds nothing to protect
    manifest = run.read_manifest()
    if (began_as := manifest.get("task")) != task:
        building = "" if run.exports() == [run.adapter] else f"; model.path={run.model} builds on it"
        raise InputError(f"{run.path} holds a run of `moerl {began_as}`. Choose a new run_dir{building}.")
    if not run.config.is_file():
        raise InputError(f"{run.config} is missing, so this run cannot be checked against the recipe. Restore it.")
    return ResumableRun(run, manifest, None, _allowed_changes(run, load_recipe(str(run.config)), recipe))


def find_resumable(run: RunDirectory, recipe: Recipe, task: str, records: Sequence[Path] = ()) -> ResumableRun | None:
    """Return the run that this job would continue and its step, if any, or refuse a recipe that cannot continue it.

    `records` are the files about the initial policy that the run must still have.
    """
    if (same := find_same_run(run, recipe, task)) is None:
        return None
    if run.checkpoints():
        _require_countable_epochs(recipe, same.changes, same.manifest)
    if run.has_finished(recipe):
        return replace(same, step=recipe.train.steps)

    step = _newest_whole_step(run)
    if step is None and run.exports():
        raise InputError(f"{run.path} has a trained model but no checkpoint to continue from. Choose a new run_dir.")
    if step is None:
        old = load_recipe(str(run.config))
        run.require_nothing_lost(first_due=0 if old.warm_start.max_updates else old.checkpoint.every)
    else:
        _require_resumable(run, recipe, records, step)
    return replace(same, step=step)


def branched_recipe(parent: RunDirectory, new: Path, step: int | None, overrides: list[str]) -> tuple[Recipe, int]:
    """Return a new branch's recipe and the step that it begins after, which by default is the newest checkpoint's."""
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
    pins = _pinned_limits(old, recipe)
    if fixed := [key for key in changed_keys(old, recipe) if key in FIXED_AT_BRANCH and key not in pins]:
        kept = "evaluations and gates" if fixed[0] in _PROMOTION_KEYS else "weights and optimizer"
        raise InputError(
            f"{fixed[0]} cannot change in a branch, which goes on with the run's {kept}. "
            "Start a new run, if need be from the folder that `moerl convert` makes of the checkpoint."
        )
    _require_same_measurement(old, recipe, "Start a new run")
    if step:
        _require_countable_epochs(recipe, differences(old, recipe), parent.read_manifest())
    if step >= recipe.train.steps:
        raise InputError(f"A branch after step {step} has nothing to do at train.steps={recipe.train.steps}. Raise it.")
    if recipe.router.freeze_after == 0 and old.router.freeze_after != 0 and step and not recipe.lora.rank:
        recipe = recipe.with_changes(router={"freeze_after": step})  # the same, with the optimizer's state in place
    require_loadable(old, recipe)
    return recipe, step


@contextmanager
def building_branch(
    parent: RunDirectory, recipe: Recipe, step: int, manifest: dict[str, Any], also_keep: int | None
) -> Iterator[RunDirectory]:
    """Lay out a branch with its parent's history up to `step`, so that `moerl train` resumes it.

    `also_keep` is the step of another checkpoint to take along. The folder gets its name when the block succeeds.
    """
    with files.filling_folder(Path(recipe.run_dir)) as folder:
        run = RunDirectory(folder)
        shared = [path for path, written in parent.records().items() if written <= step] + [
            parent.probe,
            parent.reference,
        ]
        shared += [parent.checkpoint(kept) for kept in {step, also_keep} if kept is not None]
        for path in filter(Path.exists, shared):
            destination = folder / path.relative_to(parent.path)
            destination.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                shutil.copytree(path, destination, copy_function=_link_or_copy)
            else:
                _link_or_copy(path, destination)
        for name in run.evaluated_sets():
            parent.copy_manifest(run.evaluation(name, 0).parent)
        files.write_jsonl(run.metrics, [row for row in parent.read_metrics() if row["step"] <= step])
        files.write_text(run.config, dump_recipe(recipe))
        files.write_json(run.manifest, manifest)
        yield run


def differences(old: Recipe, new: Recipe) -> dict[str, dict[str, Any]]:
    """Return the keys on which two recipes differ, each with what it `was` and is `now`."""
    before = flatten(old)
    return {key: {"was": before[key], "now": now} for key, now in flatten(new).items() if now != before[key]}


def changed_keys(old: Recipe, new: Recipe) -> dict[str, Any]:
    """Return the `differences` other than `run_dir`."""
    return {key: change for key, change in differences(old, new).items() if key != "run_dir"}


def changed_contents(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Return the names of the hashes that differ between two manifests."""
    return [name for name, digest in new["hashes"].items() if old["hashes"].get(name) != digest]


def require_same_model(run: RunDirectory, recipe: Recipe, changed: list[str]) -> None:
    """Refuse a `changed` hash that the run's checkpoints depend on.

    Under LoRA that includes the base weights, which the adapters' checkpoints do not hold.
    """
    for name in changed:
        if name in _CONTENTS and (not _CONTENTS[name][0] or (name == "base_weights" and recipe.lora.rank)):
            raise InputError(
                f"{run.path} began with other contents of {_CONTENTS[name][1]}, on which its checkpoints depend. "
                "Restore them, or choose a new run_dir."
            )


def require_loadable(old: Recipe, new: Recipe) -> None:
    """Refuse a `new` recipe under which a checkpoint of `old` would mean something else."""
    fixed = [key for key in differences(old, new) if key in Recipe.keys_with(Trait.DEFINES_WEIGHTS)]
    if new.seed != old.seed and new.lora.rank and new.model.starts_random:
        fixed.append("seed, which draws the adapters' base model,")
    if (old.router.freeze_after == 0) != (new.router.freeze_after == 0) and not new.lora.rank:
        fixed.append("router.freeze_after=0, which leaves the routers no optimizer state,")
    if (old.router.bias_update == 0) != (new.router.bias_update == 0) and new.lora.rank:
        fixed.append("router.bias_update=0, which leaves the routers' biases out of LoRA's checkpoints,")
    if fixed:
        raise InputError(
            f"{fixed[0]} cannot change while a run's weights and optimizer go on. Choose a new run_dir; model.path "
            "may be the folder that `moerl convert` makes of a checkpoint."
        )


def allow_changes_override(recipe: Recipe, *keys: str) -> str:
    """Return the override that lets these keys change too, quoted for a shell."""
    allowed = dict.fromkeys([*recipe.checkpoint.allow_changes, *keys])
    return f"'checkpoint.allow_changes=[{', '.join(allowed)}]'"


def _allowed_changes(run: RunDirectory, old: Recipe, recipe: Recipe) -> dict[str, dict[str, Any]]:
    """Return the changed keys that affect what the run learns, and refuse any that the recipe does not allow."""
    changes = {key: change for key, change in differences(old, recipe).items() if key not in _FREE_KEYS}
    summary = "; ".join(f"{key} was {change['was']!r} and is now {change['now']!r}" for key, change in changes.items())
    try:
        require_loadable(old, recipe)
        pins = _pinned_limits(old, recipe)
        if recipe.promotion.validation and _promotion_settings(old, pins) != _promotion_settings(recipe, pins):
            raise InputError("Promotion gates and their evaluations are fixed before a run. Choose a new run_dir.")
        _require_same_measurement(old, recipe, "Choose a new run_dir")
    except InputError as error:
        raise InputError(f"{run.path} holds a different run: {summary}. {error}") from None
    if changes.keys() - set(recipe.checkpoint.allow_changes):
        raise InputError(
            f"{run.path} holds a different run: {summary}. Undo that, choose a new run_dir, or go on with "
            f"{allow_changes_override(recipe, *changes)}."
        )
    return changes


def _require_countable_epochs(recipe: Recipe, changing: Iterable[str], manifest: dict[str, Any]) -> None:
    """Refuse `train.epochs` if the batch size changes now or has changed, as it would miscount the steps taken."""
    changed = {*changing, *(key for past in manifest.get("changes", ()) if past["after_step"] for key in past["keys"])}
    if (parent := manifest.get("parent")) and parent["step"]:
        changed.update(parent["changes"])
    for key in ("rollout.prompts_per_step", "sft.batch_size"):
        if recipe.train.epochs and key in changed:
            raise InputError(
                f"{key} changes during this run, and train.epochs counts every step at one batch size. "
                "Give the step at which the run ends instead, with train.steps."
            )


def changed_measurement(old: Recipe, new: Recipe) -> list[str]:
    """Return the changed keys that reach the evaluations, so that their effect would pass for the model's gain."""
    pins = _pinned_limits(old, new)
    return [key for key in differences(old, new) if key in _MEASURING_KEYS and key not in pins]


def _require_same_measurement(old: Recipe, new: Recipe, way_out: str) -> None:
    if not (new.promotion.validation and (changed := changed_measurement(old, new))):
        return
    if (name := changed[0].removeprefix("rollout.")) in _LIMITS and len(values := set(_limits(old, name))) == 1:
        way_out += f", or keep them as they were with eval.{name}={values.pop()}"
    raise InputError(f"{changed[0]} would change the evaluations, which promotion compares with step 0. {way_out}.")


def _pinned_limits(old: Recipe, new: Recipe) -> list[str]:
    """Return the keys of the evaluations' length and temperature, as far as every set keeps its value of them."""
    kept = [name for name in _LIMITS if _limits(old, name) == _limits(new, name)]
    return [f"{section}.{name}" for name in kept for section in ("eval", "rollout")]


def _limits(recipe: Recipe, name: str) -> list[float]:
    """Return each held-out set's value of one of `_LIMITS`."""
    return [getattr(recipe.eval_protocol(source), name) for source in recipe.data.eval_sources.values()]


def _promotion_settings(recipe: Recipe, left_out: list[str]) -> list[Any]:
    """Return the settings that promotion's verdict rests on.

    How a source is read is left out, because its digest shows whether it still gives the same rows.
    """
    reading = set(recipe.data.keys_with(Trait.DEFINES_ROWS))  # a source has its own version of some
    sources = {name: source.model_dump(exclude=reading) for name, source in recipe.data.eval_sources.items()}
    keys = {key: value for key, value in flatten(recipe).items() if key in _PROMOTION_KEYS and key not in left_out}
    return [sources, keys | {"data.eval": None}]


def without_promotion(recipe: Recipe) -> str:
    """Return the overrides that turn promotion off, as evaluations of different rows cannot be compared."""
    off = differences(recipe, recipe.model_copy(update={"promotion": PromotionConfig()}))
    resets = " ".join(f"{key}={json.dumps(change['now'])}" for key, change in off.items())
    return f"{resets} {allow_changes_override(recipe, *off, 'data.eval')}"


def _newest_whole_step(run: RunDirectory) -> int | None:
    """Return the step of the newest whole checkpoint, or None if there are no checkpoints at all."""
    damaged: list[str] = []
    for step in reversed(run.checkpoint_steps()):
        if not (damage := damage_to(run.checkpoint(step))):
            for fault in damaged:
                log.warning(f"{fault}, so the run goes back to step {step}.")
            return step
        damaged.append(f"{run.checkpoint(step)} is damaged ({damage})")
    if damaged:
        start_over = "move them all away, with metrics.jsonl, to start from step 0"
        restart = "choose a new run_dir" if run.exports() else start_over
        raise InputError(f"{'; '.join(damaged)}. Restore a checkpoint, or {restart}.")
    return None


def _require_resumable(run: RunDirectory, recipe: Recipe, records: Sequence[Path], step: int) -> None:
    """Refuse to resume after `step` if that is past the end, the run broke in its last step, or a record is lost."""
    if step > recipe.train.steps:
        raise InputError(f"{run.path} is already at step {step}, past train.steps={recipe.train.steps}.")
    if step == recipe.train.steps and run.incident(step).exists() and recipe.doctor.stop_on_fatal:
        raise RunError(
            f"{run.path} broke in its last step; `moerl doctor` says how. Go back with `moerl branch`, or export "
            "those weights all the same with doctor.stop_on_fatal=false."
        )
    if untraced := [due for due in recipe.train.profile_steps if due <= step and not run.profile(due, 0).exists()]:
        log.warning(f"train.profile_steps: the run is already past step {max(untraced)}, so that will not be traced.")
    for record in records:
        if not record.exists():
            raise InputError(f"{record} is missing. It records the initial policy: restore it or choose a new run_dir.")


def _link_or_copy(source: str | Path, destination: str | Path) -> None:
    """Hard-link a file, which takes no room and is safe because a run replaces its files and never writes into them."""
    try:
        os.link(source, destination)
    except OSError:  # another file system
        shutil.copy2(source, destination)
