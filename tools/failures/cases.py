"""The study's runs: the shipped recipes, faults that no recipe can cause, and healthy variants."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

from moerl.config.loading import SHIPPED

HEALTHY = "failures/healthy"
_FAULTS_FROM = 10
"""The step at about which a delayed fault begins."""


@dataclass(frozen=True)
class Case:
    """One kind of run in the study, and what the doctor should say of it."""

    name: str
    symptom: str | None
    """The symptom that the doctor should name, or None if the run is healthy."""
    recipe: str = HEALTHY
    overrides: list[str] = field(default_factory=list)
    fault: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Gives a context manager that plants a fault in moerl while the run lasts."""
    shares_warm_start: bool = True
    """Whether the run begins from the warm-started model that all runs of its seed share."""


def _ignored_sync() -> AbstractContextManager[Any]:
    """Make the sampler report each new version, but keep its old weights."""
    from moerl.inference.transformers_engine import TransformersEngine

    load = TransformersEngine.load_weights

    def load_or_pretend(self: TransformersEngine, chunks: Iterable[Any], version: int) -> None:
        if version < _FAULTS_FROM:
            load(self, chunks, version)
        self._version = version

    return mock.patch.object(TransformersEngine, "load_weights", load_or_pretend)


def _overflowing_loss() -> AbstractContextManager[Any]:
    """Make the loss infinite after the first updates."""
    from moerl.backend.trainer import Trainer

    backward, updates = Trainer.backward, iter(range(10**6))

    def overflow(self: Trainer, batches: Any, router_inputs: Any, temperature: float, loss: Any) -> None:
        scale = 1.0 if next(updates) < 2 * _FAULTS_FROM else float("inf")
        backward(self, batches, router_inputs, temperature, lambda index, scores: scale * loss(index, scores))

    return mock.patch.object(Trainer, "backward", overflow)


def _shifted_routes() -> AbstractContextManager[Any]:
    """Make the sampler report each token's routes one token late."""
    import numpy as np

    from moerl.inference.transformers_engine import TransformersEngine

    generate = TransformersEngine._generate_rows

    def shifted(*arguments: Any) -> list[Any]:
        return [
            replace(completion, routes=np.roll(np.asarray(completion.routes), 1, axis=0))
            for completion in generate(*arguments)
        ]

    return mock.patch.object(TransformersEngine, "_generate_rows", shifted)


def cure_of(recipe: str) -> list[str]:
    """The overrides in the `# Cure:` comment of a shipped failure recipe."""
    (cure,) = re.findall(r"^# Cure: (.+)", (SHIPPED / f"{recipe}.yaml").read_text(), re.MULTILINE)
    return cure.split()


SHIPPED_FAILURES = [
    Case(
        name=path.stem,
        symptom=path.stem if path.stem == "over-clipping" else path.stem.replace("-", " "),
        recipe=f"failures/{path.stem}",
        shares_warm_start=path.stem not in ("cold-start", "entropy-collapse"),  # theirs is part of the failure
    )
    for path in sorted(SHIPPED.glob("failures/*.yaml"))
    if path.stem != "healthy"
]
PLANTED_FAILURES = [
    Case("ignored-sync", "stale sampler weights", overrides=["rollout.dtype=bfloat16"], fault=_ignored_sync),
    Case("overflowing-loss", "NaN gradient", fault=_overflowing_loss),
    Case(
        "shifted-routes",
        "misaligned routes",
        overrides=["mismatch.check_at_start=false", "train.steps=10"],
        fault=_shifted_routes,
    ),
]
CURES = [
    replace(case, name=f"{case.name}-cured", symptom=None, overrides=cure_of(case.recipe)) for case in SHIPPED_FAILURES
]
HEALTHY_CASES = [
    Case("gspo", None),
    Case("grpo-bfloat16", None, overrides=["objective.name=grpo", "router.replay=none", "rollout.dtype=bfloat16"]),
    Case("dapo", None, overrides=["objective.name=dapo", "objective.overlong_buffer=0"]),
    Case("quickstart", None, "quickstart", ["rollout.engine=transformers", "cluster.trainer_ranks=1"]),
]
