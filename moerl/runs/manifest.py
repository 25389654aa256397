"""What a run was made from, and whether a command may continue it."""

import hashlib
import logging
import subprocess
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import moerl
from moerl.config.loading import flatten, load_recipe
from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.runs.directory import RunDirectory

FORMAT_VERSION = 1

_PACKAGES = ("torch", "megatron-core", "transformers", "vllm", "math-verify")
# These decide how long, where and how fast a run goes, not what it learns.
_FREE_ON_RESUME = (
    "run_dir",
    "train.steps",
    "train.max_tokens_per_microbatch",
    "train.recompute",
    "train.logit_chunk",
    "train.share_prompts",
    "train.skip_tied",
    "train.profile_steps",
    "reward.timeout",
    "reward.max_fault_rate",
    "reward.workers",
    "rollout.engine",
    "rollout.max_concurrent",
    "rollout.kv_cache_gib",
    "rollout.sync_chunk_mib",
    "rollout.max_staleness",
    "rollout.transport",
    "rollout.servers",
    "rollout.max_restarts",
    "rollout.hang_seconds",
    "mismatch.max_kl",
    "mismatch.check_at_start",
    "router.probe_every",
    "eval.every",
    "doctor.",
    "wandb.",
    "checkpoint.",
    "cluster.",
    "parallel.",
    "offload.",
    "model.backend",
)
_SHAPE_EVALUATION = (
    *("data.system_prompt", "data.chat_template_kwargs", "environment.", "sandbox.", "eval.samples"),
    *("rollout.max_new_tokens", "rollout.quantization", "rollout.kv_cache_dtype"),
)

log = logging.getLogger(__name__)


def sha256(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


def build_manifest(
    task: str, created: datetime, hardware: dict[str, Any], model_revision: str | None, hashes: dict[str, str]
) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "task": task,
        "created": created.isoformat(timespec="seconds"),
        "packages": {"moerl": moerl.__version__} | {name: _installed_version(name) for name in _PACKAGES},
        "hardware": hardware,
        "git_commit": _git_commit(),
        "model_revision": model_revision,
        "hashes": hashes,
    }


def describe_evaluation(recipe: Recipe, sampler_dtype: str, held_out: dict[str, dict[str, str]]) -> dict[str, Any]:
    """What two evaluations must share to be comparable, beside the hashes."""
    settings = {key: value for key, value in flatten(recipe).items() if key.startswith(_SHAPE_EVALUATION)}
    resolved = {"eval.temperature": recipe.eval_temperature, "rollout.dtype": sampler_dtype}
    return {"evaluation": settings | resolved, "held_out": held_out}


def require_same_recipe(run: RunDirectory, recipe: Recipe) -> None:
    if (version := run.read_manifest().get("format_version")) != FORMAT_VERSION:
        raise InputError(f"{run.manifest} has format_version {version}; this moerl reads {FORMAT_VERSION}.")
    before, now = flatten(load_recipe(str(run.config))), flatten(recipe)
    changes = [
        f"{key} was {before[key]!r} and is now {now[key]!r}"
        for key in now
        if before[key] != now[key] and not key.startswith(_FREE_ON_RESUME)
    ]
    if changes:
        raise InputError(f"{run.path} holds a different run: {'; '.join(changes)}. Undo that or choose a new run_dir.")


def require_same_inputs(run: RunDirectory, hashes: dict[str, str]) -> None:
    before = run.read_manifest()["hashes"]
    changed = [name for name in hashes if before.get(name) != hashes[name]]
    for name in ("reward", "loss", "environment"):
        if f"{name}_code" in changed:  # allowed: mending a crash in that code must not cost the run
            changed.remove(f"{name}_code")
            log.warning(f"The {name}'s code has changed since this run began.")
    if changed:
        named = ", ".join(f"{name} (those at model.path)" if name == "base_weights" else name for name in changed)
        raise InputError(f"{run.path} began with other contents of: {named}. Restore them or choose a new run_dir.")


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _git_commit() -> str | None:
    """moerl's own commit, when it runs from a checkout."""
    root = Path(moerl.__file__).parents[1]
    if not (root / ".git").exists():
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None
