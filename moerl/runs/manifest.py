"""The records that vouch for a run: its manifest, which says what it was made from, and its checkpoints' checksums.

The checksums tell a whole checkpoint from one that was cut, lost a file or had a byte changed, without loading it.
"""

import hashlib
import json
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import moerl
from moerl import heartbeat
from moerl.config.loading import KEYS, flatten
from moerl.config.schema import Recipe
from moerl.config.section import Trait
from moerl.errors import InputError
from moerl.runs import files

FORMAT_VERSION = 1
"""The version of what moerl stores. Each release reads every earlier one."""
CHECKSUMS = "checksums.json"
UNRECORDED_DEFAULTS = {
    key: KEYS[key].default
    for key in (
        *("rollout.stop", "environment.tools", "environment.agent", "environment.max_segments"),
        *("eval.top_p", "eval.top_k", "eval.max_new_tokens"),
    )
}
"""The settings of an evaluation that a manifest has only if they differ from these, as the first release had none."""
_PACKAGES = ("torch", "megatron-core", "transformers", "vllm", "math-verify")
_BLOCK_BYTES, _THREADS = 2**22, 8


def build_manifest(
    task: str, created: datetime, hardware: dict[str, Any], model_revision: str | None, hashes: dict[str, str]
) -> dict[str, Any]:
    """Return a new run's manifest. `hashes` are those of its data, model and code, which resuming compares."""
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
    """Return the manifest's entries that two evaluations must share, beside the hashes, to be comparable."""
    shaping = set(Recipe.keys_with(Trait.SHAPES_EVALUATION)) - {"environment.max_concurrent"}
    settings = {key: value for key, value in flatten(recipe).items() if key in shaping}
    for key, default in UNRECORDED_DEFAULTS.items():
        if settings[key] == default:
            del settings[key]
    resolved = {"eval.temperature": recipe.eval_protocol().temperature, "rollout.dtype": sampler_dtype}
    sets: dict[str, dict[str, Any]] = {name: dict(entry) for name, entry in held_out.items()}
    for name, source in recipe.data.eval_sources.items():
        replaced = source.model_dump()["environment"] or {}
        sets[name] |= {f"environment.{key}": value for key, value in replaced.items()}
        if source.samples:
            protocol = recipe.eval_protocol(source)
            sets[name] |= {"eval.samples": protocol.samples, "eval.temperature": protocol.temperature}
    return {"evaluation": settings | resolved, "held_out": sets}


def evaluation_settings(manifest: dict[str, Any], name: str) -> dict[str, Any]:
    """Return how a manifest says that the held-out set `name` was evaluated, with what it leaves out filled in."""
    settings = UNRECORDED_DEFAULTS | manifest.get("evaluation", {}) | manifest.get("held_out", {}).get(name, {})
    return settings | {"eval.max_new_tokens": settings["eval.max_new_tokens"] or settings.get("rollout.max_new_tokens")}


def sha256(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


def read_versioned(path: Path) -> dict[str, Any]:
    """Read a JSON file, and refuse it unless this release knows its `format_version`."""
    content = files.read_json(path)
    _require_known_version(path, content.get("format_version"))
    return content


def write_checksums(checkpoint: Path) -> None:
    """Record the checksums of the files that a checkpoint has now."""
    names = sorted(path.name for path in checkpoint.iterdir())
    files.write_json(checkpoint / CHECKSUMS, {"format_version": FORMAT_VERSION, "crc32": _checksums(checkpoint, names)})


def damage_to(checkpoint: Path) -> str | None:
    """Return what is wrong with a checkpoint, or None if it is whole. This reads every byte."""
    try:
        record = json.loads((checkpoint / CHECKSUMS).read_bytes())
        if not record["format_version"] >= 1:
            raise ValueError
        _require_known_version(checkpoint / CHECKSUMS, record["format_version"])
        expected = dict(record["crc32"])
        found = _checksums(checkpoint, list(expected))
    except PermissionError as error:  # the files may be sound
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
    except OSError as error:
        return f"{Path(error.filename or checkpoint).name}: {error.strerror}"
    except (ValueError, KeyError, TypeError):
        return f"{CHECKSUMS} cannot be read"
    return next((f"{name} is not as it was written" for name in expected if found[name] != expected[name]), None)


def require_whole(checkpoint: Path) -> None:
    """Refuse a checkpoint that does not match its checksums."""
    if damage := damage_to(checkpoint):
        raise InputError(f"{checkpoint} is damaged ({damage}). Restore it, or choose another checkpoint.")


def _require_known_version(path: Path, version: object) -> None:
    if type(version) is not int or version < 1:
        raise InputError(f"{path} has no valid format_version, so it is damaged or is not moerl's.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version}, and this moerl reads up to {FORMAT_VERSION}. Upgrade moerl."
        )


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _git_commit() -> str | None:
    """Return moerl's own commit, if it runs from a checkout."""
    root = Path(moerl.__file__).parents[1]
    if not (root / ".git").exists():
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None


def _checksums(folder: Path, names: list[str]) -> dict[str, int]:
    def checksum_of(name: str) -> int:
        checksum = 0
        with (folder / name).open("rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                heartbeat.beat()
                checksum = zlib.crc32(block, checksum)
        return checksum

    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(names, pool.map(checksum_of, names), strict=True))
