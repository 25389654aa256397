"""Training on one step's rollouts."""

import logging
import math
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.trainer import Scores, Trainer
from moerl.config.schema import Recipe
from moerl.data.batch import Share
from moerl.objectives.gspo import gspo_loss
from moerl.training.measurements import measure_policy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gradient:
    """What one rank saw while computing an update's gradient."""

    scores: list[Scores]
    loss: Tensor
    clipped_tokens: Tensor


def train_step(trainer: Trainer, shares: list[Share], recipe: Recipe, rates: list[float]) -> dict[str, float]:
    """One optimizer update for each share. Every rank returns the same metrics."""
    shares = [replace(s, micro_batches=[batch.to(trainer.device) for batch in s.micro_batches]) for s in shares]
    # The first update's own forward pass is its old policy. A second pass could differ by more than the clip range.
    later_old = [score(trainer, share, recipe) for share in shares[1:]]
    gradients, norms = [], []
    for share, old, rate in zip(shares, [None, *later_old], rates, strict=True):
        gradients.append(compute_gradient(trainer, share, old, recipe))
        norms.append(trainer.optimizer.step(rate))

    finite = [norm for norm in norms if math.isfinite(norm)]
    if skipped := len(norms) - len(finite):
        log.warning(f"Skipped {skipped} of {len(norms)} updates, whose gradients were not finite.")
    loss = parallel.total(torch.stack([each.loss for each in gradients]).sum()).item()
    clipped = parallel.total(torch.stack([each.clipped_tokens for each in gradients]).sum()).item()
    batches = [batch for share in shares for batch in share.micro_batches]
    old_scores = [scores for own in (gradients[0].scores, *later_old) for scores in own]
    return measure_policy(batches, old_scores, trainer.spec.arch) | {
        "policy/loss": loss / len(shares),
        "policy/clip_fraction": clipped / sum(share.total_response_tokens for share in shares),
        "optim/lr": rates[-1],
        "optim/grad_norm": fmean(finite) if finite else math.nan,
        "optim/skipped_updates": skipped,
    }


def score(trainer: Trainer, share: Share, recipe: Recipe) -> list[Scores]:
    replay = recipe.router.replay == "rollout"
    return trainer.score(share.micro_batches, temperature=recipe.rollout.temperature, replay=replay)


def compute_gradient(trainer: Trainer, share: Share, old: list[Scores] | None, recipe: Recipe) -> Gradient:
    """`old` is None while the weights are still those that the step began with."""
    tally = torch.zeros(2, dtype=torch.float64, device=trainer.device)

    def loss(index: int, scores: Scores) -> Tensor:
        old_logprobs = scores.logprobs.detach() if old is None else old[index].logprobs
        batch = share.micro_batches[index]
        term, clipped = gspo_loss(scores.logprobs, old_logprobs, batch, share.total_sequences, recipe.objective)
        tally[0] += term.detach()
        tally[1] += clipped.sum()
        return term

    replay = recipe.router.replay == "rollout"
    scores = trainer.backward(share.micro_batches, loss, temperature=recipe.rollout.temperature, replay=replay)
    return Gradient(scores, *tally)
