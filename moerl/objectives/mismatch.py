"""Corrections for the training-inference mismatch: truncated (TIS) and masked importance sampling.

rho is the trainer's probability of a token over the sampler's.
"""

import math

import torch
from torch import Tensor

from moerl.batch import MicroBatch, UpdateTotals
from moerl.config.objective import MismatchConfig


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


def token_kl(logprobs: Tensor, sampled_from: Tensor) -> Tensor:
    """Each token's non-negative estimate (k3) of KL(the policy that it was `sampled_from`, the other)."""
    log_ratio = (logprobs - sampled_from).double()
    return torch.expm1(log_ratio) - log_ratio
