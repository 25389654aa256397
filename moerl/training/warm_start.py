"""Supervised training on the gold answers, until the model is right often enough for RL to have a signal."""

import logging

from moerl.backend.trainer import Trainer
from moerl.config.job import Job
from moerl.data.batch import Sequence
from moerl.data.problem import Problem
from moerl.data.store import Dataset
from moerl.rollout.episodes import open_renderer
from moerl.seeds import derive_seed
from moerl.training.supervised import supervised_update

log = logging.getLogger(__name__)


def warm_start(job: Job, trainer: Trainer) -> dict[str, float]:
    recipe, config = job.recipe, job.recipe.warm_start
    renderer = open_renderer(job.model_folder, recipe, job.created)
    stream = Dataset[Problem].load(job.data).stream(derive_seed(recipe.seed, "warm start"))
    log.info(f"Warm start: supervised training until the model is right {config.until_success:.0%} of the time.")
    for update in range(config.max_updates):
        problems = [stream[update * config.batch_size + offset] for offset in range(config.batch_size)]
        sequences = list(map(Sequence, renderer.encode_prompts(problems), map(renderer.encode_answer, problems)))
        success = supervised_update(trainer, sequences, config.lr, recipe.train.max_tokens_per_microbatch).success
        if success >= config.until_success:
            log.info(f"Warm start: {success:.0%} after {update + 1} updates.")
            break
    else:
        log.warning(f"Warm start: only {success:.0%} after warm_start.max_updates={config.max_updates}.")
    trainer.optimizer.reset()
    return {"warm_start/updates": update + 1, "warm_start/success": success}
