"""Supervised training on the gold answers, until the model is right often enough for RL to have a signal."""

import logging
import math

import torch
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.trainer import Scores, Trainer
from moerl.config.schema import Recipe
from moerl.data.batch import Sequence
from moerl.data.problem import Problem
from moerl.data.rendering import Renderer
from moerl.data.stream import Stream
from moerl.errors import RunError
from moerl.routing.steering import Steering
from moerl.seeds import derive_seed
from moerl.training.packing import divide_update

log = logging.getLogger(__name__)


def warm_start(trainer: Trainer, problems: list[Problem], renderer: Renderer, recipe: Recipe) -> dict[str, float]:
    config = recipe.warm_start
    demonstrations = [
        Sequence(renderer.encode_prompt(problem), renderer.encode_answer(problem)) for problem in problems
    ]
    stream = Stream(demonstrations, derive_seed(recipe.seed, "warm start"))
    log.info(f"Warm start: supervised training until the model is right {config.until_success:.0%} of the time.")
    for update in range(config.max_updates):
        sequences = [stream[update * config.batch_size + offset] for offset in range(config.batch_size)]
        success = supervised_update(trainer, sequences, config.lr, recipe.train.max_tokens_per_microbatch)
        if success >= config.until_success:
            log.info(f"Warm start: {success:.0%} after {update + 1} updates.")
            break
    else:
        log.warning(f"Warm start: only {success:.0%} after warm_start.max_updates={config.max_updates}.")
    trainer.optimizer.reset()
    return {"warm_start/updates": update + 1, "warm_start/success": success}


def supervised_update(trainer: Trainer, sequences: list[Sequence], lr: float, max_tokens: int) -> float:
    """One update on the responses' mean token cross-entropy. Returns their mean probability before it."""
    share = divide_update(sequences, parallel.world_size(), max_tokens)[parallel.rank()]
    batches = share.to(trainer.device).micro_batches
    success = torch.zeros((), device=trainer.device)

    def cross_entropy(index: int, scores: Scores) -> Tensor:
        success.add_(batches[index].sum_by_sequence(scores.logprobs.detach()).exp().sum())
        return -scores.logprobs.sum() / share.whole.response_tokens

    trainer.backward(batches, [Steering()] * len(batches), 1.0, cross_entropy)
    if not math.isfinite(trainer.optimizer.step(lr)):
        raise RunError("The warm start's gradient is not finite. Lower warm_start.lr.")
    return parallel.total(success).item() / share.whole.sequences
