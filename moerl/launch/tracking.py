"""Mirroring a run's metrics to Weights & Biases. The supervisor does it, so no rank ever waits for the network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from moerl.config.redaction import redact
from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.runs.directory import RunDirectory
from moerl.runs.manifest import sha256


@contextmanager
def mirroring(run: RunDirectory, recipe: Recipe) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function that takes each row of metrics. A resumed run goes on in the same W&B run."""
    import wandb

    identity = sha256(f"{run.path.resolve()} {run.read_manifest()['created']}")[:16]
    try:
        mirror = wandb.init(
            project=recipe.wandb.project,
            name=run.path.resolve().name,
            id=identity,
            resume="allow",
            dir=run.logs,
            config=_redacted(recipe.model_dump()),
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        raise InputError(f"wandb.project: {redact(str(error))} Run `wandb login`, or set WANDB_MODE=offline.") from None
    with mirror:
        mirror.define_metric("*", step_metric="step")  # W&B's own counter could not go back to a checkpoint
        yield lambda row: mirror.log({name: value for name, value in row.items() if value is not None})


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_redacted, value))
    return redact(value) if isinstance(value, str) else value
