"""Corrections for the training-inference mismatch: truncated (TIS) and masked importance sampling.

rho is the trainer's probability of a token over the sampler's.
"""

import math

import torch
from torch import Tensor

from moerl.batch import MicroBatch
from moerl.config.objective import MismatchConfig


def correction_weights(old_logprobs: Tensor, batch: MicroBatch, config: MismatchConfig) -> tuple[Tensor, Tensor]:
    """[R] weights on the token losses, and which of them were capped or masked."""
    assert batch.sampler_logprobs is not None
    log_rho = old_logprobs.detach() - batch.sampler_logprobs
    sequence_log_rho = batch.sum_by_sequence(log_rho)[batch.sequence]
    log_weights = {"sequence": sequence_log_rho, "none": torch.zeros_like(log_rho)}.get(config.correction, log_rho)
    log_cap = math.log(config.upper_bound)
    weights, capped = log_weights.clamp(max=log_cap).exp(), log_weights > log_cap

    masked = capped | (weights < config.floor) if config.correction == "icepop" else torch.zeros_like(capped)
    if config.geometric_range is not None:
        masked |= (sequence_log_rho / batch.response_lengths[batch.sequence]).expm1().abs() > config.geometric_range
    return weights.masked_fill(masked, 0), capped | masked


def token_kl(logprobs: Tensor, sampled_from: Tensor) -> Tensor:
    """Each token's non-negative estimate (k3) of KL(the policy that it was `sampled_from`, the other)."""
    log_ratio = (logprobs - sampled_from).double()
    return torch.expm1(log_ratio) - log_ratio
