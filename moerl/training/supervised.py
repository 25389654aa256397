"""Cross-entropy on given responses, for `moerl sft` and the warm start. All ranks call these together."""

import logging
import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.trainer import Scores, Trainer
from moerl.batch import TokenSequence
from moerl.collector.episodes import open_renderer
from moerl.data.dataset import Dataset
from moerl.data.problem import Problem
from moerl.errors import RunError
from moerl.routing import RouterInputs
from moerl.runtime.job import Job
from moerl.runtime.seeds import derive_seed
from moerl.training.update import local_rank_batch

log = logging.getLogger(__name__)


class Fit(NamedTuple):
    """How well the weights before a supervised update fitted its batch."""

    loss: float
    """The mean over the assistant's tokens."""
    success: float
    """The mean probability of a whole response."""
    grad_norm: float


def supervised_update(
    trainer: Trainer, sequences: list[TokenSequence], lr: float, max_tokens: int, frozen: Collection[Tensor] = ()
) -> Fit:
    """Take one optimizer update on these sequences, leaving the `frozen` parameters as they are."""
    rank_batch = local_rank_batch(sequences, max_tokens)
    batches, sums = rank_batch.micro_batches, torch.zeros(2, device=trainer.device)

    def cross_entropy(index: int, scores: Scores) -> Tensor:
        loss = -scores.logprobs.sum() / rank_batch.totals.response_tokens
        sums.add_(torch.stack([loss, batches[index].sum_by_sequence(scores.logprobs).exp().sum()]).detach())
        return loss

    trainer.backward(batches, [RouterInputs()] * len(batches), 1.0, cross_entropy)
    if not math.isfinite(norm := trainer.optimizer.step(lr, list(frozen))):
        raise RunError("The supervised gradient is not finite. Lower the learning rate.")
    loss, success = parallel.sum_over_data_ranks(parallel.from_last_stage(sums)).tolist()
    return Fit(loss, success / rank_batch.totals.sequences, norm)


def mean_loss(trainer: Trainer, sequences: list[TokenSequence], max_tokens: int) -> float:
    """The cross-entropy per scored token, without training."""
    rank_batch = local_rank_batch(sequences, max_tokens)
    router_inputs = [RouterInputs()] * len(rank_batch.micro_batches)
    sums = trainer.score(rank_batch.micro_batches, router_inputs, 1.0, lambda _, scores: scores.logprobs.sum())
    return -parallel.sum_over_data_ranks(torch.stack(sums).sum()).item() / rank_batch.totals.response_tokens


def warm_start(job: Job, trainer: Trainer) -> dict[str, float]:
    """Train on the gold answers until the model is right often enough for RL to have a signal. Returns its metrics."""
    recipe, config = job.recipe, job.recipe.warm_start
    renderer = open_renderer(job.model_folder, recipe, job.created)
    stream = Dataset[Problem].load(job.data).stream(derive_seed(recipe.seed, "warm start"))
    log.info(f"Warm start: supervised training until the model is right {config.until_success:.0%} of the time.")
    for update in range(config.max_updates):
        problems = [stream[update * config.batch_size + offset] for offset in range(config.batch_size)]
        sequences = [part for problem in problems for part in renderer.encode_conversation(problem, problem.gold_turns)]
        success = supervised_update(trainer, sequences, config.lr, recipe.train.max_tokens_per_microbatch).success
        if success >= config.until_success:
            log.info(f"Warm start: {success:.0%} after {update + 1} updates.")
            break
    else:
        log.warning(f"Warm start: only {success:.0%} after warm_start.max_updates={config.max_updates}.")
    trainer.optimizer.reset()
    return {"warm_start/updates": update + 1, "warm_start/success": success}
