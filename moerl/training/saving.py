"""A run's weights on disk. Each folder appears whole or not at all. All ranks call these together."""

from collections import deque
from pathlib import Path

import torch
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.convert import describe_model
from moerl.backend.trainer import Trainer
from moerl.config.job import Job
from moerl.models import hf_folder
from moerl.models.sources import open_model
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory


def load_trainer(job: Job) -> Trainer:
    parallel.set_layout(job.placement.expert_parallel)
    return Trainer(*open_model(job.model_folder, job.recipe), job.recipe, getattr(torch, job.placement.dtype))


def save_checkpoint(trainer: Trainer, run: RunDirectory, progress: Progress, keep: int) -> None:
    final = run.checkpoint(progress.step)
    partial = files.partial_path(final)
    partial.mkdir(parents=True, exist_ok=True)
    parallel.barrier()
    trainer.save(partial)
    if parallel.rank() == 0:
        describe_model(trainer.spec, partial)
        run.stamp(partial, progress)
        files.publish_folder(final)
        run.rotate_checkpoints(keep)
    parallel.barrier()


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


def load_reference(trainer: Trainer, run: RunDirectory) -> dict[str, Tensor]:
    return trainer.read_trained(hf_folder.TensorFiles(run.reference).read)
