"""The loss of one micro-batch: the policy objective, and the terms that a recipe adds to it.

To add a term, give it a recipe key, write its function here, and list it in `TERMS` with what it needs. A term is
computed only through that table, which also decides whether tied groups may be skipped and a reference is kept.
Shapes are those of `moerl.batch`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from moerl.batch import MicroBatch, UpdateTotals
from moerl.config.schema import Recipe
from moerl.objectives import router
from moerl.objectives.mismatch import SMALLEST_REST, centering_coefficients, correction_weights, token_kl
from moerl.objectives.policy import MAX_LOG_RATIO, PolicyLoss, Tokens, UserLoss, aggregate, preset_loss


@dataclass(frozen=True)
class LossInputs:
    """What the loss reads beside the live policy's log-probs and entropy. `training.update` works these out."""

    old_logprobs: Tensor
    """[R], without a gradient, as are the next four."""
    reference_logprobs: Tensor | None = None
    clip_cov: Tensor | None = None
    """The tokens that Clip-Cov selected."""
    kl_cov: Tensor | None = None
    """The tokens that KL-Cov selected."""
    router_shift: Tensor | None = None
    """Each token's weight under router-shift weighting. None in a step's first update, when nothing has moved."""
    entropy_bonus: float = 0.0
    """The entropy bonus's weight in this step."""
    teacher_token_logprobs: Tensor | None = None
    """[R, k], the live policy's log-probs of the teacher's likeliest tokens."""
    episode_log_rho: Tensor | None = None
    """[B], for a mismatch correction that spans an episode's segments."""
    top_logprobs: Tensor | None = None
    """[R, k], the live policy's log-probs of the sampler's likeliest tokens."""
    old_top_logprobs: Tensor | None = None
    """[R, k], the old policy's, without a gradient."""


@dataclass(frozen=True)
class TermContext:
    """All that a term's function is given about one micro-batch."""

    recipe: Recipe
    batch: MicroBatch
    totals: UpdateTotals
    """A term divides by these and never by the micro-batch's own counts, so that no layout changes its gradient."""
    tokens: Tokens
    inputs: LossInputs
    clipped: Tensor
    """[R], the tokens that the objective clipped."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """A term may put [R] values here, and the step logs their mean under that name."""


@dataclass(frozen=True, kw_only=True)
class LossTerm:
    """One optional part of the loss: when it is on, what the step must provide for it, and how it is computed."""

    is_on: Callable[[Recipe], object]
    needs_tied_groups: bool
    """Whether it learns from a response whose advantage is 0. If no term does, those responses are not computed."""
    needs_old_pass: bool = False
    """Whether the old policy must score every response before the step's first update begins."""
    needs_reference: bool = False
    """Whether it reads the policy that RL began with, whose weights are then kept."""
    per_token: Callable[[Tensor, TermContext], Tensor] | None = None
    """Turns the [R] losses into new ones, before the objective averages them."""
    extra: Callable[[TermContext], Tensor | None] | None = None
    """Gives a scalar to add after that average."""
    is_in_policy_loss: bool = False
    """Whether the metric `policy/loss` includes `extra`."""
    per_router: router.RouterTerm | None = None
    """Gives a loss on one layer's router, inside the forward pass."""


def _center_scores(losses: Tensor, context: TermContext) -> Tensor:
    """Add what cancels the gradient that the sampler's tokens would give on average if they all had this advantage."""
    live, old, sampler = (
        context.inputs.top_logprobs,
        context.inputs.old_top_logprobs,
        context.batch.sampler_top_logprobs,
    )
    assert live is not None and old is not None and sampler is not None
    ratios = (live.detach() - old).clamp(max=MAX_LOG_RATIO).exp()
    expected = (centering_coefficients(old, sampler, context.recipe.mismatch) * ratios * live).sum(-1)
    if context.recipe.objective.name != "cispo":  # under the others, a clipped token has no gradient to centre
        expected = expected.masked_fill(context.clipped, 0)
    context.metrics["mismatch/top_mass"] = sampler.exp().sum(-1)
    return losses + context.tokens.advantages * expected


def _weigh_by_router_shift(losses: Tensor, context: TermContext) -> Tensor:
    weights = context.inputs.router_shift
    return losses if weights is None else losses * weights


def _drop_clip_cov_tokens(losses: Tensor, context: TermContext) -> Tensor:
    assert context.inputs.clip_cov is not None
    return losses.masked_fill(context.inputs.clip_cov, 0)


def _add_kl_cov(losses: Tensor, context: TermContext) -> Tensor:
    assert context.inputs.kl_cov is not None
    movement = (context.tokens.logprobs - context.tokens.old_logprobs).abs()
    return losses + context.inputs.kl_cov * context.recipe.entropy.kl_cov_coef * movement


def _add_reference_kl(losses: Tensor, context: TermContext) -> Tensor:
    assert context.inputs.reference_logprobs is not None
    logprobs = context.tokens.logprobs
    reference = context.inputs.reference_logprobs.clamp(max=logprobs.detach() + MAX_LOG_RATIO)
    return losses + context.recipe.objective.kl_coef * token_kl(reference, logprobs).to(losses.dtype)


def _entropy_bonus(context: TermContext) -> Tensor | None:
    weight = context.inputs.entropy_bonus
    return -(weight * context.tokens.entropy.sum() / context.totals.response_tokens) if weight else None


def _distillation(context: TermContext) -> Tensor:
    """KL(student, teacher) over the teacher's top k tokens, with all other tokens counted as one.

    Renormalising over the k instead would not mind a student that avoids them all.
    """
    student, teacher = context.inputs.teacher_token_logprobs, context.batch.teacher_logprobs
    assert student is not None and teacher is not None
    is_used = teacher.isfinite()  # -inf marks an unused place
    p, q = student.exp() * is_used, teacher.exp()
    p_rest, q_rest = ((1 - probs.sum(-1)).clamp(min=SMALLEST_REST) for probs in (p, q))
    kl = (p * torch.where(is_used, student - teacher, 0)).sum(-1) + p_rest * (p_rest / q_rest).log()
    context.metrics["distill/kl"] = kl
    return context.recipe.distill.coef * kl.sum() / context.totals.response_tokens


# They apply in this order, so a weight scales only the terms above it.
TERMS = {
    # It replaces the built-in objective, and may read anything.
    "user's loss": LossTerm(is_on=lambda recipe: recipe.objective.is_user_loss, needs_tied_groups=True),
    "score centering": LossTerm(
        is_on=lambda recipe: recipe.mismatch.score_centering, needs_tied_groups=False, per_token=_center_scores
    ),
    "router shift": LossTerm(
        is_on=lambda recipe: recipe.router.shift_coef, needs_tied_groups=False, per_token=_weigh_by_router_shift
    ),
    "Clip-Cov": LossTerm(
        is_on=lambda recipe: recipe.entropy.clip_cov_fraction,
        needs_tied_groups=True,
        needs_old_pass=True,
        per_token=_drop_clip_cov_tokens,
    ),
    "KL-Cov": LossTerm(
        is_on=lambda recipe: recipe.entropy.kl_cov_fraction,
        needs_tied_groups=True,
        needs_old_pass=True,
        per_token=_add_kl_cov,
    ),
    "reference KL": LossTerm(
        is_on=lambda recipe: recipe.objective.kl_coef and recipe.objective.kl_in == "loss",
        needs_tied_groups=True,
        needs_reference=True,
        per_token=_add_reference_kl,
    ),
    # It acts through the advantages: see `Update.penalise_reward`.
    "reference KL in the reward": LossTerm(
        is_on=lambda recipe: recipe.objective.kl_coef and recipe.objective.kl_in == "reward",
        needs_tied_groups=True,
        needs_old_pass=True,
        needs_reference=True,
    ),
    "entropy bonus": LossTerm(
        is_on=lambda recipe: recipe.entropy.bonus_target,
        needs_tied_groups=True,
        needs_old_pass=True,
        extra=_entropy_bonus,
        is_in_policy_loss=True,
    ),
    "fixed entropy bonus": LossTerm(
        is_on=lambda recipe: recipe.entropy.bonus_coef,
        needs_tied_groups=True,
        extra=_entropy_bonus,
        is_in_policy_loss=True,
    ),
    "distillation": LossTerm(is_on=lambda recipe: recipe.distill.teacher, needs_tied_groups=True, extra=_distillation),
    "load balancing": LossTerm(
        is_on=lambda recipe: recipe.router.balance_coef, needs_tied_groups=True, per_router=router.balance_loss
    ),
    "z-loss": LossTerm(is_on=lambda recipe: recipe.router.z_coef, needs_tied_groups=True, per_router=router.z_loss),
    "router KL to the old policy": LossTerm(
        is_on=lambda recipe: recipe.router.anchored_to("old"), needs_tied_groups=True, per_router=router.anchor_kl
    ),
    "router KL to the initial policy": LossTerm(
        is_on=lambda recipe: recipe.router.anchored_to("initial"),
        needs_tied_groups=True,
        needs_reference=True,
        per_router=router.anchor_kl,
    ),
    # It has no gradient, but counts every token's experts: see `Learner.step`.
    "bias update": LossTerm(is_on=lambda recipe: recipe.router.bias_update, needs_tied_groups=True),
}


def active_terms(recipe: Recipe) -> list[LossTerm]:
    return [term for term in TERMS.values() if term.is_on(recipe)]


def skips_tied_groups(recipe: Recipe) -> bool:
    """Whether responses without an advantage are left out of the forward and backward passes."""
    return recipe.train.skip_tied and not any(term.needs_tied_groups for term in active_terms(recipe))


def needs_reference(recipe: Recipe) -> bool:
    """Whether the weights that RL began with must be kept."""
    return any(term.needs_reference for term in active_terms(recipe))


def stores_reference(recipe: Recipe) -> bool:
    """Whether the run directory holds those weights. Under LoRA they are the base model, with its adapters off."""
    return needs_reference(recipe) and not recipe.lora.rank


@dataclass(frozen=True)
class LossResult:
    """One micro-batch's part of the update's loss, without the router terms, and what is logged about it."""

    loss: Tensor
    policy_loss: Tensor
    clipped: Tensor
    """[R], the tokens that the objective clipped."""
    metrics: dict[str, Tensor] = field(default_factory=dict)


class Objective:
    """A recipe's loss: its policy objective, the mismatch correction and its active terms."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, config = recipe, recipe.objective
        self._policy_loss: PolicyLoss = partial(preset_loss, config=config)
        if config.is_user_loss:
            self._policy_loss = UserLoss(config.name)
        self.terms = active_terms(recipe)

    def __call__(
        self, logprobs: Tensor, entropy: Tensor, batch: MicroBatch, totals: UpdateTotals, inputs: LossInputs
    ) -> LossResult:
        if batch.is_filler:
            nothing = logprobs.sum()
            return LossResult(nothing, nothing, torch.zeros_like(logprobs, dtype=torch.bool))
        recipe, tokens = self._recipe, Tokens.of(batch, logprobs, inputs.old_logprobs, entropy)
        losses, clipped = self._policy_loss(tokens)
        context = TermContext(recipe, batch, totals, tokens, inputs, clipped)
        # All weights act outside the clip. Inside GSPO's narrow range, even 0.99 would clip every negative response.
        losses = (
            losses * correction_weights(inputs.old_logprobs, batch, totals, recipe.mismatch, inputs.episode_log_rho)[0]
        )
        for term in self.terms:
            if term.per_token:
                losses = term.per_token(losses, context)

        loss = aggregate(losses, batch, totals, recipe.objective, recipe.rollout.max_new_tokens)
        policy_loss = loss.detach()
        for term in self.terms:
            if term.extra and (extra := term.extra(context)) is not None:
                loss = loss + extra
                if term.is_in_policy_loss:
                    policy_loss = policy_loss + extra.detach()
        return LossResult(loss, policy_loss, clipped, context.metrics)
