"""One RL step's training: the updates on a batch of rollouts, and their learning rates."""

import logging
import math
from dataclasses import dataclass, replace
from statistics import fmean

from torch import Tensor

from moerl.backend.trainer import Trainer
from moerl.batch import RankBatch
from moerl.config.schema import Recipe
from moerl.objectives.entropy import adapt_bonus
from moerl.objectives.loss import Objective, needs_reference
from moerl.objectives.mismatch import spans_segments
from moerl.objectives.router import bias_change
from moerl.runs.directory import Progress
from moerl.runtime.seeds import derive_seed
from moerl.training.metrics import MetricAccumulator, summarise_step
from moerl.training.update import Update

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepReport:
    """What a step's training gave. It is the same on every rank."""

    progress: Progress
    metrics: dict[str, float]
    layers: dict[str, Tensor]
    """Router statistics by layer."""
    amendments: list[dict[str, float]]
    """For each episode with a sequence, the fields that only the trainer could work out. Empty if there are none."""


class Learner:
    """The part of a rank that turns rollouts into optimizer updates. All ranks call every method together."""

    def __init__(self, trainer: Trainer, recipe: Recipe, reference: dict[str, Tensor] | None = None) -> None:
        """`reference` is the initial policy, from `Weights.read_changing`."""
        assert (reference is not None) == needs_reference(recipe)
        self._trainer, self._recipe, self._reference = trainer, recipe, reference
        self._objective = Objective(recipe)

    def step(self, rank_batches: list[RankBatch], progress: Progress, rates: list[float]) -> StepReport:
        """Take step `progress.step`, with one optimizer update for each rank batch in each pass, at these `rates`."""
        recipe, accumulator = self._recipe, MetricAccumulator()
        updates = self.prepare(rank_batches, progress.step, accumulator)
        amendments = []
        if recipe.objective.kl_in == "reward":
            for penalties, advantages in map(Update.penalise_reward, updates):
                pairs = zip(penalties.tolist(), advantages.tolist(), strict=True)
                amendments += [{"kl_penalty": penalty, "advantage": advantage} for penalty, advantage in pairs]
        bonus = recipe.entropy.bonus_coef
        if recipe.entropy.bonus_target:
            entropy = accumulator.over_ranks().means()["policy/entropy"]
            bonus, carried = adapt_bonus(progress.entropy_bonus, entropy, recipe.entropy)
            progress = replace(progress, entropy_bonus=carried)

        frozen = self._trainer.trained_routers() if recipe.router.is_frozen_in(progress.step) else []
        norms = []
        for update, rate in zip(updates * recipe.train.passes, rates, strict=True):
            update.compute_gradient(self._objective, bonus)
            norms.append(self._trainer.optimizer.step(rate, frozen))

        metrics, layers = summarise_step(accumulator.over_ranks(), len(rates))
        if recipe.router.bias_update and not recipe.router.is_frozen_in(progress.step):
            self._trainer.move_selection_biases(bias_change(layers["load"], recipe.router.bias_update))
        metrics |= _optimizer_metrics(norms, rates)
        if metrics["mismatch/ess"] == 0:
            log.warning(
                f"Step {progress.step}: the mismatch correction masked every token, so the rewards teach nothing. "
                "Widen mismatch.geometric_range, or IcePop's mismatch.floor and mismatch.cap."
            )
        if recipe.entropy.bonus_target:
            metrics["entropy/bonus"] = bonus
        if recipe.router.freeze_after is not None:
            metrics["router/frozen"] = int(recipe.router.is_frozen_in(progress.step))
        if amendments:
            metrics["reward/kl_penalty"] = fmean(row["kl_penalty"] for row in amendments)
        return StepReport(progress, metrics, layers, amendments)

    def prepare(self, rank_batches: list[RankBatch], step: int, accumulator: MetricAccumulator) -> list[Update]:
        """The step's updates, with all that must be scored before the weights change."""
        recipe = self._recipe
        updates = []
        for number, rank_batch in enumerate(rank_batches):
            seed = derive_seed(recipe.seed, "update", step, number)
            updates.append(Update(self._trainer, recipe, rank_batch, seed, accumulator, is_first=number == 0))
        # As a rule, the first update's training pass tells all that is needed of its old policy.
        needs_first = (
            recipe.router.replay == "trainer"
            or recipe.train.passes > 1
            or any(term.needs_old_pass for term in self._objective.terms)
            or spans_segments(rank_batches[0].totals, recipe.mismatch)
        )
        for update in updates if needs_first else updates[1:]:
            update.score_old()
        if self._reference is not None:
            with self._trainer.swapped_weights(self._reference):
                for update in updates:
                    update.score_initial()
        return updates


def _optimizer_metrics(norms: list[float], rates: list[float]) -> dict[str, float]:
    finite = [norm for norm in norms if math.isfinite(norm)]
    if skipped := len(norms) - len(finite):
        log.warning(f"Skipped {skipped} of {len(norms)} updates, whose gradients were not finite.")
    return {
        "optim/lr": rates[-1],
        "optim/grad_norm": fmean(finite) if finite else math.nan,
        "optim/skipped_updates": skipped,
    }


def learning_rates(recipe: Recipe, step: int, per_step: int | None = None) -> list[float]:
    """The rate of each update of `step`, which counts from 1. There is no scheduler state to save."""
    config, per_step = recipe.optimizer, per_step or recipe.train.all_updates
    warmup, total = config.warmup_steps * per_step, recipe.train.steps * per_step

    def rate(update: int) -> float:
        if update <= warmup:
            return config.lr * update / warmup
        if config.schedule == "constant":
            return config.lr
        done = (update - 1 - warmup) / (total - warmup)
        return config.min_lr + (config.lr - config.min_lr) * (1 + math.cos(math.pi * done)) / 2

    return [rate((step - 1) * per_step + update) for update in range(1, per_step + 1)]
