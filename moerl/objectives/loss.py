"""One micro-batch's term of the loss on response tokens: the objective, and all that a recipe adds to it."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from moerl.config.schema import Recipe
from moerl.data.batch import MicroBatch, Outline
from moerl.objectives.mismatch import correction_weights, token_kl
from moerl.objectives.policy import MAX_LOG_RATIO, PolicyLoss, Tokens, aggregate, preset_loss
from moerl.objectives.user_loss import UserLoss


@dataclass(frozen=True)
class Fixed:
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

    def __call__(self, logprobs: Tensor, entropy: Tensor, batch: MicroBatch, whole: Outline, fixed: Fixed) -> Term:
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
