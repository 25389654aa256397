"""Choosing a run's best checkpoint on validation data, and judging it on test data against the recipe's gates."""

from collections.abc import Container
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from moerl.analysis.arms import Measured
from moerl.analysis.comparison import Comparison, compare
from moerl.analysis.evaluation import restated
from moerl.config.evaluation import PromotionConfig
from moerl.errors import RunError
from moerl.runs.directory import RunDirectory

Row = dict[str, Any]

_TIED_STEPS = 10


@dataclass(frozen=True)
class Gate:
    key: str
    """In `promotion`."""
    subject: str
    value: float | None
    limit: float
    passed: bool


@dataclass(frozen=True)
class Promotion:
    promoted: bool
    step: int
    checkpoint: str
    """Within the run directory."""
    validation_accuracy: float
    test: Comparison
    """Step 0 against `step`."""
    gates: list[Gate]

    def __str__(self) -> str:
        low, high = self.test.interval
        failed = [
            f" {gate.subject} is {'unknown' if gate.value is None else format(gate.value, '.3g')}, against "
            f"promotion.{gate.key}={gate.limit}."
            for gate in self.gates
            if not gate.passed
        ]
        return (
            f"The best checkpoint on validation data is {self.checkpoint}. On test data it goes from "
            f"{self.test.a.accuracy:.3f} to {self.test.b.accuracy:.3f}: {self.test.difference:+.3f} ({low:+.3f} to "
            f"{high:+.3f}). It is {'promoted' if self.promoted else 'not promoted'}.{''.join(failed)}"
        )


def best_step(rows: list[Row], config: PromotionConfig, available: Container[int | None]) -> int | None:
    """Healthy steps come first, then accurate ones, then early ones. The test set has no say."""
    accuracy = f"eval/{config.validation}/accuracy"
    ranked = [
        (all(gate.passed for gate in _health(rows, index, config)), row[accuracy], -row["step"])
        for index, row in enumerate(rows)
        if row["step"] > 0 and row.get(accuracy) is not None and row["step"] in available
    ]
    return -max(ranked)[-1] if ranked else None


def judge(run: RunDirectory, config: PromotionConfig) -> Promotion:
    rows = restated(run, run.read_metrics())
    step = best_step(rows, config, run.checkpoint_steps())
    if step is None or config.test is None:
        raise RunError("No checkpoint has been evaluated, so none can be promoted. Raise train.steps.")
    index = [row["step"] for row in rows].index(step)
    test = compare(*([Measured.read(run.evaluation(config.test, own))] for own in (0, step)))
    least, enough = test.interval[0], config.min_problems
    gates = [
        Gate("min_gain", "The gain's lower bound", least, config.min_gain, least > config.min_gain),
        Gate("min_problems", "The number of test problems", test.problems, enough, test.problems >= enough),
        *_health(rows, index, config),
    ]
    checkpoint = str(run.checkpoint(step).relative_to(run.path))
    accuracy = rows[index][f"eval/{config.validation}/accuracy"]
    return Promotion(all(gate.passed for gate in gates), step, checkpoint, accuracy, test, gates)


def _health(rows: list[Row], index: int, config: PromotionConfig) -> list[Gate]:
    row, prefix = rows[index], f"eval/{config.validation}"
    tied = [own["reward/tied_groups"] for own in rows[max(0, index + 1 - _TIED_STEPS) : index + 1] if own["step"]]
    malformed = max(1 - row.get(f"{prefix}/extracted", 1), row[f"{prefix}/truncated"])
    measured = (
        ("max_tied_groups", "The share of tied groups", fmean(tied)),
        ("max_drift_kl", "The KL from the initial policy", row["policy/drift_kl"]),
        ("max_format_errors", "The share of format errors", malformed),
    )
    return [
        Gate(key, subject, value, getattr(config, key), value is not None and value <= getattr(config, key))
        for key, subject, value in measured
    ]
