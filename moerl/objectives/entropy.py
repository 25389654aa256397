"""Entropy control. Clip-Cov and KL-Cov (Cui et al., arXiv:2505.22617) choose among a whole update's [M] tokens."""

import torch
from torch import Tensor

from moerl.config.objective import EntropyConfig


def covariance(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """Each token's covariance of log-prob and advantage. Where it is positive, the update lowers the entropy."""
    logprobs, advantages = logprobs.double(), advantages.double()
    return (logprobs - logprobs.mean()) * (advantages - advantages.mean())


def select_clip_cov(cov: Tensor, config: EntropyConfig, seed: int) -> Tensor:
    """The mask of a random few of the tokens whose covariance is inside the band."""
    order = torch.randperm(len(cov), generator=torch.Generator().manual_seed(seed)).to(cov.device)
    in_band = (cov > config.clip_cov_min) & (cov < config.clip_cov_max)
    return _first(order[in_band[order]], config.clip_cov_fraction, len(cov))


def select_kl_cov(cov: Tensor, config: EntropyConfig) -> Tensor:
    """The mask of the tokens with the largest covariance."""
    return _first(cov.argsort(descending=True, stable=True), config.kl_cov_fraction, len(cov))


def _first(candidates: Tensor, fraction: float, tokens: int) -> Tensor:
    """The mask of the first candidates: at least one, as in the authors' code, or a small batch would have none."""
    selected = candidates.new_zeros(tokens, dtype=torch.bool)
    selected[candidates[: max(1, int(fraction * tokens))]] = True
    return selected


def adapt_bonus(weight: float, entropy: float, config: EntropyConfig) -> tuple[float, float]:
    """The bonus's weight in this step, and the one to carry to the next (Skywork-OR1, arXiv:2505.22312)."""
    assert config.bonus_target is not None
    change = config.bonus_step if entropy < config.bonus_target else -config.bonus_step
    return weight if entropy <= config.bonus_target else 0.0, max(0.0, weight + change)
