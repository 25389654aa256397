"""GSPO in its token form (Zheng et al., arXiv:2507.18071)."""

import torch
from torch import Tensor

from moerl.config.schema import ObjectiveConfig
from moerl.data.batch import MicroBatch
from moerl.objectives.mismatch import truncated_importance_weights

_MAX_LOG_RATIO = 10.0


def gspo_loss(
    logprobs: Tensor, old_logprobs: Tensor, batch: MicroBatch, total_sequences: int, config: ObjectiveConfig
) -> tuple[Tensor, Tensor]:
    """This micro-batch's term of the update's loss, and which of its [R] tokens are clipped.

    `total_sequences` counts the whole update, so the terms add up to one loss however the update is split.
    """
    lengths = batch.response_lengths[batch.sequence]
    advantages = batch.advantages[batch.sequence]
    sequence_log_ratio = batch.sum_by_sequence(logprobs.detach() - old_logprobs)[batch.sequence] / lengths
    # The sequence's ratio in value, the token's own in gradient.
    ratio = (sequence_log_ratio + (logprobs - logprobs.detach())).clamp(max=_MAX_LOG_RATIO).exp()

    low, high = 1 - config.clip_low, 1 + config.clip_high
    clipped = ((advantages > 0) & (ratio > high)) | ((advantages < 0) & (ratio < low))
    losses = -advantages * torch.where(clipped, ratio.detach().clamp(low, high), ratio)
    if config.importance_cap is not None and batch.sampler_logprobs is not None:
        losses = losses * truncated_importance_weights(old_logprobs, batch.sampler_logprobs, config.importance_cap)
    return (losses / lengths).sum() / total_sequences, clipped
