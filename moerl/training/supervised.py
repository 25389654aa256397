"""Cross-entropy on given responses, for `moerl sft` and the warm start. All ranks call these together."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.trainer import Scores, Trainer
from moerl.data.batch import Sequence
from moerl.errors import RunError
from moerl.routing.steering import Steering
from moerl.training.tally import own_share


class Fit(NamedTuple):
    """Of the weights before the update."""

    loss: float
    """Mean over the assistant's tokens."""
    success: float
    """Mean probability of a whole response."""
    grad_norm: float


def supervised_update(
    trainer: Trainer, sequences: list[Sequence], lr: float, max_tokens: int, frozen: Collection[Tensor] = ()
) -> Fit:
    share = own_share(sequences, max_tokens)
    batches, totals = share.micro_batches, torch.zeros(2, device=trainer.device)

    def cross_entropy(index: int, scores: Scores) -> Tensor:
        loss = -scores.logprobs.sum() / share.whole.response_tokens
        totals.add_(torch.stack([loss, batches[index].sum_by_sequence(scores.logprobs).exp().sum()]).detach())
        return loss

    trainer.backward(batches, [Steering()] * len(batches), 1.0, cross_entropy)
    if not math.isfinite(norm := trainer.optimizer.step(lr, list(frozen))):
        raise RunError("The supervised gradient is not finite. Lower the learning rate.")
    loss, success = parallel.total(parallel.from_last_stage(totals)).tolist()
    return Fit(loss, success / share.whole.sequences, norm)


def mean_loss(trainer: Trainer, sequences: list[Sequence], max_tokens: int) -> float:
    share = own_share(sequences, max_tokens)
    steering = [Steering()] * len(share.micro_batches)
    sums = trainer.score(share.micro_batches, steering, 1.0, lambda _, scores: scores.logprobs.sum())
    return -parallel.total(torch.stack(sums).sum()).item() / share.whole.response_tokens
