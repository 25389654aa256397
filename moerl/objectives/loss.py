"""One micro-batch's term of the loss on response tokens: the objective, and all that a recipe adds to it."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from moerl.batch import MicroBatch, UpdateTotals
from moerl.config.schema import Recipe
from moerl.objectives.mismatch import correction_weights, token_kl
from moerl.objectives.policy import MAX_LOG_RATIO, PolicyLoss, Tokens, UserLoss, aggregate, preset_loss


@dataclass(frozen=True)
class LossInputs:
    """What the loss needs beside the live policy. Tensors are [R] and have no gradient."""

    old_logprobs: Tensor
    reference_logprobs: Tensor | None = None
    clip_cov: Tensor | None = None
    """Which tokens were selected, as for `kl_cov`."""
    kl_cov: Tensor | None = None
    router_shift: Tensor | None = None
    entropy_bonus: float = 0.0


@dataclass(frozen=True)
class Term:
    loss: Tensor
    clipped: Tensor
    """[R]"""


class Objective:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, config = recipe, recipe.objective
        self._policy_loss: PolicyLoss = (
            UserLoss(config.name) if config.is_users else partial(preset_loss, config=config)
        )

    def __call__(
        self, logprobs: Tensor, entropy: Tensor, batch: MicroBatch, whole: UpdateTotals, fixed: LossInputs
    ) -> Term:
        if batch.is_filler:
            return Term(logprobs.sum(), torch.zeros_like(logprobs, dtype=torch.bool))
        recipe = self._recipe
        tokens = Tokens.of(batch, logprobs, fixed.old_logprobs, entropy)
        losses, clipped = self._policy_loss(tokens)
        # All weights act outside the clip. Inside GSPO's narrow range, even 0.99 would clip every negative response.
        losses = losses * correction_weights(fixed.old_logprobs, batch, recipe.mismatch)[0]
        if fixed.router_shift is not None:
            losses = losses * fixed.router_shift
        if fixed.clip_cov is not None:
            losses = losses.masked_fill(fixed.clip_cov, 0)
        if fixed.kl_cov is not None:
            losses = losses + fixed.kl_cov * recipe.entropy.kl_cov_coef * (logprobs - fixed.old_logprobs).abs()
        if recipe.objective.kl_coef and recipe.objective.kl_in == "loss":
            assert fixed.reference_logprobs is not None
            reference = fixed.reference_logprobs.clamp(max=logprobs.detach() + MAX_LOG_RATIO)
            losses = losses + recipe.objective.kl_coef * token_kl(reference, logprobs).to(losses.dtype)

        loss = aggregate(losses, tokens, whole, recipe.objective, recipe.rollout.max_new_tokens)
        if fixed.entropy_bonus:
            loss = loss - fixed.entropy_bonus * entropy.sum() / whole.response_tokens
        return Term(loss, clipped)


# The mass outside the top k is 1 less a float32 sum, which resolves no finer than this.
_SMALLEST_REST = 1e-6


def top_k_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """[R] KL(student, teacher), from their [R, k] log-probs of the teacher's likeliest tokens.

    All other tokens count as one. Renormalising over the k instead would not mind a student that avoids them all.
    A teacher's log-prob of -inf marks an unused place.
    """
    is_used = teacher.isfinite()
    own, theirs = student.exp() * is_used, teacher.exp()
    own_rest, their_rest = ((1 - p.sum(-1)).clamp(min=_SMALLEST_REST) for p in (own, theirs))
    return (own * torch.where(is_used, student - teacher, 0)).sum(-1) + own_rest * (own_rest / their_rest).log()
