"""Checkpoints and the final export. Each appears whole or not at all. All ranks call these together."""

from collections import deque

from moerl.backend import parallel
from moerl.backend.convert import describe_model
from moerl.backend.trainer import Trainer
from moerl.models import hf_folder
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory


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


def export_model(trainer: Trainer, run: RunDirectory, progress: Progress) -> None:
    tensors = (entry.stored.split(whole.cpu()) for entry, whole in trainer.gather_weights())
    if parallel.rank() != 0:
        deque(tensors, maxlen=0)
        return
    with files.building_folder(run.model) as folder:
        hf_folder.write_weights(folder, tensors)
        hf_folder.copy_description(trainer.spec.folder, folder, trainer.dtype)
        run.stamp(folder, progress)
