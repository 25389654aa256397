"""The gap between the sampler and the trainer at the same weights."""

import math

import torch
from torch import Tensor


def truncated_importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    return (old_logprobs - sampler_logprobs).detach().clamp(max=math.log(cap)).exp()


def token_kl(old_logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """Each token's non-negative estimate of KL(sampler, trainer): rho - 1 - log(rho)."""
    log_ratio = (old_logprobs - sampler_logprobs).double()
    return torch.expm1(log_ratio) - log_ratio
