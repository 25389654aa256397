"""The policy objectives: GSPO and the other presets, and a loss from the user's file.

Every preset is a ratio, a way to bound it, and an average. Tensors are [R].
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from moerl.batch import MicroBatch, TokenSequence, UpdateTotals
from moerl.config.objective import ObjectiveConfig
from moerl.config.user_code import describe_crash, file_of, import_function, wanted_arguments
from moerl.errors import InputError, RunError

MAX_LOG_RATIO = 10.0


@dataclass(frozen=True)
class Tokens:
    """What a policy loss is given about a micro-batch's response tokens. A user's function asks for these by name."""

    logprobs: Tensor
    old_logprobs: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    entropy: Tensor
    sequence: Tensor
    """Which of the micro-batch's responses each token belongs to. A response is never split.

    Each segment of an episode is a response here, with only the tokens that it trains.
    """
    response_lengths: Tensor
    sequence_log_ratio: Tensor
    """The response's mean log-ratio in value, the token's own in gradient: GSPO's token form (arXiv:2507.18071)."""

    @classmethod
    def of(cls, batch: MicroBatch, logprobs: Tensor, old_logprobs: Tensor, entropy: Tensor) -> "Tokens":
        assert batch.sampler_logprobs is not None
        lengths = batch.response_lengths[batch.sequence]
        mean_log_ratio = batch.sum_by_sequence(logprobs.detach() - old_logprobs)[batch.sequence] / lengths
        return cls(
            logprobs=logprobs,
            old_logprobs=old_logprobs,
            sampler_logprobs=batch.sampler_logprobs,
            advantages=batch.advantages[batch.sequence],
            entropy=entropy,
            sequence=batch.sequence,
            response_lengths=lengths,
            sequence_log_ratio=mean_log_ratio + (logprobs - logprobs.detach()),
        )


PolicyLoss = Callable[[Tokens], tuple[Tensor, Tensor]]
"""Each token's loss, and whether it was clipped."""


def preset_loss(tokens: Tokens, config: ObjectiveConfig) -> tuple[Tensor, Tensor]:
    """The `PolicyLoss` of the built-in objective that `config` names."""
    log_ratio = tokens.sequence_log_ratio if config.name == "gspo" else tokens.logprobs - tokens.old_logprobs
    bound = {"cispo": _clipped_weight, "sapo": _soft_gate}.get(config.name, _clipped_ratio)
    return bound(log_ratio.clamp(max=MAX_LOG_RATIO).exp(), tokens, config)


def _clipped_ratio(ratio: Tensor, tokens: Tokens, config: ObjectiveConfig) -> tuple[Tensor, Tensor]:
    """PPO's: a token stops learning once its ratio has left the range in the direction that its advantage pushes.

    Dual clip (arXiv:1912.09729) also stops one with a negative advantage that has gone far the other way.
    """
    low, high = _clip_range(config)
    clipped = ((tokens.advantages > 0) & (ratio > high)) | ((tokens.advantages < 0) & (ratio < low))
    bounds = ratio.detach().clamp(low, high)
    if config.dual_clip is not None:
        is_far = (tokens.advantages < 0) & (ratio > config.dual_clip)
        clipped, bounds = clipped | is_far, bounds.masked_fill(is_far, config.dual_clip)
    return -tokens.advantages * torch.where(clipped, bounds, ratio), clipped


def _clipped_weight(ratio: Tensor, tokens: Tokens, config: ObjectiveConfig) -> tuple[Tensor, Tensor]:
    """CISPO's (arXiv:2506.13585): every token keeps its gradient, under a bounded weight."""
    weights = ratio.detach().clamp(*_clip_range(config))
    return -weights * tokens.advantages * tokens.logprobs, (weights != ratio) & (tokens.advantages != 0)


def _soft_gate(ratio: Tensor, tokens: Tokens, config: ObjectiveConfig) -> tuple[Tensor, Tensor]:
    """SAPO's (arXiv:2511.20347): the gradient fades smoothly as the ratio leaves 1."""
    assert config.tau_positive and config.tau_negative
    tau = torch.full_like(ratio, config.tau_negative).masked_fill(tokens.advantages > 0, config.tau_positive)
    return -4 / tau * (tau * (ratio - 1)).sigmoid() * tokens.advantages, torch.zeros_like(ratio, dtype=torch.bool)


def _clip_range(config: ObjectiveConfig) -> tuple[float, float]:
    return (
        0.0 if config.clip_low is None else 1 - config.clip_low,
        math.inf if config.clip_high is None else 1 + config.clip_high,
    )


def aggregate(
    losses: Tensor, batch: MicroBatch, totals: UpdateTotals, config: ObjectiveConfig, max_length: int
) -> Tensor:
    """A micro-batch's term. The denominators are the whole update's, so the terms add up however it is split.

    They count episodes, so a token weighs the same however many segments its episode has.
    """
    if config.aggregation == "token":
        return losses.sum() / totals.response_tokens
    if config.aggregation == "sequence":
        return (losses / totals.episode_response_tokens[batch.slots][batch.sequence]).sum() / totals.episodes
    return (losses / max_length).sum() / totals.episodes


class UserLoss:
    """A `PolicyLoss` from the user's file, whose arguments and results are checked."""

    def __init__(self, name: str) -> None:
        self._function = import_function("objective.name", name)
        self.code, self._name = file_of(name), name
        offered = [field.name for field in fields(Tokens)]
        self._wanted = wanted_arguments("objective.name", name, self._function, offered)

    def dry_run(self) -> None:
        """Refuse, before the job starts, a function that cannot take a small made-up micro-batch."""
        old = np.linspace(-3, -0.1, 5, dtype=np.float32)
        batch = MicroBatch.pack([TokenSequence([0], [0] * 3, 1.0, old[:3]), TokenSequence([0], [0] * 2, -1.0, old[3:])])
        logprobs, entropy = torch.tensor(old, requires_grad=True), torch.ones(5, requires_grad=True)
        tried = "objective.name, tried on a small batch"
        try:
            losses, _ = self(Tokens.of(batch, logprobs, logprobs.detach(), entropy))
        except RunError as error:
            raise InputError(f"{tried}: {error}") from None
        if not losses.isfinite().all():
            raise InputError(f"{tried}: {self._name} returned {losses.tolist()}.")
        try:
            gradients = torch.autograd.grad(losses.sum(), (logprobs, entropy), materialize_grads=True)
        except Exception as error:
            cause = describe_crash(error)
            raise InputError(f"{tried}: the backward pass through {self._name} failed:\n{cause}") from None
        if not torch.cat(gradients).isfinite().all():
            raise InputError(
                f"{tried}: the gradient of {self._name} is not finite where `logprobs` equals `old_logprobs`, "
                "as it does in every step's first update."
            )

    def __call__(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        try:
            # Copies, so that an edit in place cannot reach the other terms or later updates.
            result = self._function(**{key: getattr(tokens, key).clone() for key in self._wanted})
        except (Exception, SystemExit) as error:
            raise RunError(f"{self._name} failed:\n{describe_crash(error)}") from None
        parts = result if isinstance(result, tuple) else (result, torch.zeros_like(tokens.logprobs))
        if len(parts) != 2 or not all(torch.is_tensor(part) and part.shape == tokens.logprobs.shape for part in parts):
            raise RunError(
                f"{self._name} must return a loss for each token, or that and a mask of clipped tokens, shaped like "
                "`logprobs`. moerl does the averaging, so that no layout changes the gradient."
            )
        if not parts[0].requires_grad:
            raise RunError(f"{self._name} returned losses that carry no gradient.")
        return parts[0], parts[1].bool()
