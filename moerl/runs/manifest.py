"""What a run was made from."""

import hashlib
import subprocess
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import moerl
from moerl.config.loading import flatten
from moerl.config.schema import Recipe
from moerl.runs.formats import FORMAT_VERSION

_PACKAGES = ("torch", "megatron-core", "transformers", "vllm", "math-verify")
_SHAPE_EVALUATION = (
    *("data.system_prompt", "data.chat_template_kwargs", "environment.", "sandbox.", "eval.samples"),
    *("rollout.max_new_tokens", "rollout.quantization", "rollout.kv_cache_dtype"),
)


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
