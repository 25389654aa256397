"""One update's raw GSPO gradients: the trainer's, and those of transformers under the paper's formula."""

from dataclasses import replace

import numpy as np
import torch

from moerl.backend import parallel
from moerl.objectives.loss import Objective
from moerl.runs.directory import Progress
from moerl.training.metrics import MetricAccumulator
from moerl.training.step import Learner
from moerl.training.update import Update
from tests.support.oracle import Oracle, sequence_gspo
from tests.support.training import make_recipe, make_trainer, raw_gradients

TEMPERATURE = 0.8


def planted_log_ratio(advantages):
    """How far each sequence has moved from the old policy: some beyond each clip edge, and some not."""
    return 0.01 * torch.sin(5 * torch.as_tensor(advantages))


def expected_gradients(folder, sequences, replay=True, cap=2.0):
    oracle, terms = Oracle(folder), []
    for each in sequences:
        logprobs = oracle.logprobs(each.prompt_ids, each.response_ids, TEMPERATURE, each.routes if replay else None)
        logprobs = logprobs if each.response_mask is None else logprobs[each.response_mask]
        old = logprobs.detach() - planted_log_ratio(each.advantage)
        weights = (old - torch.from_numpy(each.sampler_logprobs)).exp().clamp(max=cap) if cap else 1.0
        weighted = logprobs.detach() + weights * (logprobs - logprobs.detach())  # same value, weighted gradient
        terms.append(sequence_gspo(weighted, old, each.advantage))
    return oracle.gradients(torch.stack(terms).mean())


def actual_gradients(folder, shares, ep=1, dtype=torch.float32, choices=None, **sections):
    recipe = make_recipe(**{"rollout": {"temperature": TEMPERATURE}} | sections)
    trainer = make_trainer(folder, recipe, ep, dtype, **choices or {})
    update = Update(trainer, recipe, shares[parallel.data_rank()], 0, MetricAccumulator(), is_first=False)
    update.score_old()
    update.old = [
        replace(snapshot, logprobs=snapshot.logprobs - planted_log_ratio(batch.advantages)[batch.sequence])
        for batch, snapshot in zip(update.rank_batch.micro_batches, update.old, strict=True)
    ]
    # Training goes in another order, so that any routes left over from the scoring pass would be the wrong ones.
    update.rank_batch.micro_batches.reverse()
    update.old.reverse()
    update.compute_gradient(Objective(recipe), entropy_bonus=0.0)
    return raw_gradients(trainer)


def train_step(trainer, shares, recipe, rates):
    return Learner(trainer, recipe).step(shares, Progress(step=1), rates).metrics


def with_tool_output(sequence):
    is_sampled = np.arange(len(sequence.response_ids))[::-1] % 5 < 2  # an episode ends with the model's own token
    return replace(sequence, response_mask=is_sampled, sampler_logprobs=sequence.sampler_logprobs[is_sampled])
