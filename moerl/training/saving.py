"""A run's weights on disk. Each folder appears whole or not at all. All ranks call these together."""

from collections import deque
from pathlib import Path

import torch
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.convert import describe_model
from moerl.backend.trainer import Trainer
from moerl.config.job import Job
from moerl.config.schema import Recipe
from moerl.models import hf_folder
from moerl.models.sources import open_model
from moerl.rollout.vllm_engine import VllmEngine
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory
from moerl.training.feed import take_cards


def load_trainer(job: Job) -> Trainer:
    parallel.set_layout(job.placement.layout)
    spec, source = open_model(job.model_folder, job.recipe)
    if job.placement.takes_turns:  # vLLM starts with the cards to itself
        take_cards(job, VllmEngine.of(job, spec))
    return Trainer(spec, source, job.recipe, getattr(torch, job.placement.dtype))


def save_checkpoint(trainer: Trainer, run: RunDirectory, progress: Progress, recipe: Recipe) -> None:
    final = run.checkpoint(progress.step)
    partial = files.partial_path(final)
    partial.mkdir(parents=True, exist_ok=True)
    parallel.barrier()
    trainer.save(partial)
    if parallel.rank() == 0:
        describe_model(trainer.spec, partial, recipe)
        run.stamp(partial, progress)
        files.publish_folder(final)
        run.rotate_checkpoints(recipe.checkpoint.keep)
    parallel.barrier()


def save_if_due(job: Job, trainer: Trainer, run: RunDirectory, progress: Progress) -> bool:
    """After a step. Returns whether the job has been asked to stop short."""
    recipe = job.recipe
    is_last = progress.step == recipe.train.steps
    stops = not is_last and parallel.on_first_rank(job.stop_request.exists)
    if is_last or stops or progress.step % recipe.checkpoint.every == 0:
        save_checkpoint(trainer, run, progress, recipe)
    return stops


def export_model(trainer: Trainer, run: RunDirectory, progress: Progress, destination: Path) -> None:
    tensors = (entry.stored.split(whole.cpu()) for entry, whole in trainer.gather_weights())
    if parallel.rank() == 0:
        with files.building_folder(destination) as folder:
            hf_folder.write_weights(folder, tensors)
            hf_folder.copy_description(trainer.spec.folder, folder, trainer.dtype)
            run.stamp(folder, progress)
    else:
        deque(tensors, maxlen=0)
    parallel.barrier()


def load_reference(job: Job, trainer: Trainer, run: RunDirectory) -> dict[str, Tensor]:
    stored = job.recipe.stores_reference
    source = hf_folder.TensorFiles(run.reference).read if stored else open_model(job.model_folder, job.recipe)[1]
    return trainer.weights.read_changing(source)
