"""Corrections for the training-inference mismatch: truncated (TIS) and masked importance sampling, and centering.

rho is the trainer's probability of a token over the sampler's.
"""

import math

import torch
from torch import Tensor

from moerl.batch import MicroBatch, UpdateTotals
from moerl.config.objective import MismatchConfig

# The mass outside the likeliest tokens is 1 less a float32 sum, which resolves no finer than this.
SMALLEST_REST = 1e-6


def spans_segments(totals: UpdateTotals, config: MismatchConfig) -> bool:
    """Whether a token's weight can depend on another segment of its episode, which any rank may hold."""
    is_sequence_level = config.correction == "sequence" or config.geometric_range is not None
    return is_sequence_level and totals.sequences > totals.episodes


def correction_weights(
    old_logprobs: Tensor,
    batch: MicroBatch,
    totals: UpdateTotals,
    config: MismatchConfig,
    episode_log_rho: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """[R] weights on the token losses, and which of them were capped or masked.

    `episode_log_rho` is [B], the sum over each episode's tokens. It is needed only if the correction `spans_segments`.
    """
    assert batch.sampler_logprobs is not None
    log_rho = old_logprobs.detach() - batch.sampler_logprobs
    if spans_segments(totals, config):
        assert episode_log_rho is not None
        sequence_log_rho = episode_log_rho[totals.episode[batch.slots]][batch.sequence].to(log_rho.dtype)
    else:
        sequence_log_rho = batch.sum_by_sequence(log_rho)[batch.sequence]
    log_weights = {"sequence": sequence_log_rho, "none": torch.zeros_like(log_rho)}.get(config.correction, log_rho)
    log_cap = math.log(config.upper_bound)
    weights, capped = log_weights.clamp(max=log_cap).exp(), log_weights > log_cap

    masked = capped | (weights < config.floor) if config.correction == "icepop" else torch.zeros_like(capped)
    if config.geometric_range is not None:
        lengths = totals.episode_response_tokens[batch.slots][batch.sequence]
        masked |= (sequence_log_rho / lengths).expm1().abs() > config.geometric_range
    return weights.masked_fill(masked, 0), capped | masked


def centering_coefficients(old_logprobs: Tensor, sampler_logprobs: Tensor, config: MismatchConfig) -> Tensor:
    """The [R, k] weights by which the scores of the sampler's likeliest tokens add up to the expected weighted score.

    Both arguments are log-probs of those tokens. This is score centering's estimator (arXiv:2609.20807). It takes the
    sampler's other tokens to have the trainer's proportions. As all of the trainer's scores average to zero, their sum
    is then a multiple of that of the likeliest.
    """
    q = sampler_logprobs.exp()
    p = torch.where(q > 0, old_logprobs, -torch.inf).exp()
    p_rest, q_rest = ((1 - probs.sum(-1, keepdim=True)).clamp(min=SMALLEST_REST) for probs in (p, q))
    return _weighted_mass(p, q, config) - _weighted_mass(p_rest, q_rest, config) / p_rest * p


def _weighted_mass(p: Tensor, q: Tensor, config: MismatchConfig) -> Tensor:
    """The sampler's probability `q` times the weight that the correction gives the ratio `p / q`."""
    if config.correction == "none":
        return q
    if config.correction == "icepop":
        return p * ((p >= config.floor * q) & (p <= config.upper_bound * q))
    return p.minimum(config.upper_bound * q)


def token_kl(logprobs: Tensor, sampled_from: Tensor) -> Tensor:
    """Each token's non-negative estimate (k3) of KL(the policy that it was `sampled_from`, the other)."""
    log_ratio = (logprobs - sampled_from).double()
    return torch.expm1(log_ratio) - log_ratio
