"""Loading the trainer, and saving its checkpoints and exports.

Each folder appears whole or not at all. All ranks call these together.
"""

import functools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from time import monotonic

import torch
from torch import Tensor

from moerl.backend import flash, parallel
from moerl.backend.checkpoints import finish_checkpoint
from moerl.backend.trainer import Trainer
from moerl.config.schema import Recipe
from moerl.errors import JobEndingError, MoerlError
from moerl.inference.vllm_engine import VllmEngine
from moerl.models import hf_folder
from moerl.models.card import Origin, write_card
from moerl.models.hf_folder import correct_export_config, write_export
from moerl.models.peft_adapter import write_adapter
from moerl.models.sources import open_model
from moerl.objectives.loss import needs_reference, stores_reference
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory
from moerl.runtime.background import in_thread
from moerl.runtime.job import Job, cause_of_shutdown, shut_down
from moerl.training.metrics import MetricsLogger
from moerl.training.rollout_client import take_gpus

log = logging.getLogger(__name__)


def load_trainer(job: Job) -> Trainer:
    """This rank's trainer, with the weights at `model.path`."""
    parallel.set_layout(job.placement.layout)
    dtype = getattr(torch, job.placement.dtype)
    spec, source = open_model(job.model_folder, job.recipe, dtype)
    spec = replace(spec, stop_ids=job.stop_ids)
    if job.placement.time_shared:  # vLLM starts with the GPUs to itself
        take_gpus(job, VllmEngine.of(job, spec))
    if job.placement.device == "cuda" and job.recipe.model.backend == "torch":
        log.info(f"The trainer's attention kernel is {flash.choose_kernel()}.")
    return Trainer(spec, source, job.recipe, dtype, job.placement)


class Checkpointer:
    """The writer of a run's checkpoints, which also decides when one is due and which are kept.

    Under `checkpoint.background` the run goes on while a thread writes one, and only the next optimizer step waits.
    """

    def __init__(self, job: Job, trainer: Trainer, run: RunDirectory) -> None:
        self._job, self._trainer, self._run = job, trainer, run
        self._writing: Future[None] | None = None
        self._saved_step = parallel.on_first_rank(lambda: max(run.checkpoint_steps(), default=None))
        self._saved_at = monotonic()

    def steps_after(self, progress: Progress) -> range:
        """The steps that remain. From here on, whatever ends the job waits for a checkpoint."""
        self._job.stepping.touch()
        return range(progress.step + 1, self._job.recipe.train.steps + 1)

    def is_due(self, step: int) -> bool:
        recipe, config = self._job.recipe, self._job.recipe.checkpoint
        if not step:
            return recipe.warm_start.max_updates > 0
        if step == recipe.train.steps or step % config.every == 0:
            return True
        minutes = parallel.on_first_rank(lambda: (monotonic() - self._saved_at) / 60)  # one clock, so that all agree
        return config.every_minutes is not None and minutes >= config.every_minutes

    def is_asked_to_stop(self) -> bool:
        return parallel.on_first_rank(lambda: self._job.stop_request.exists() or self._job.shutting_down.exists())

    def save(self, progress: Progress, unevaluated: dict[str, float] | None = None) -> None:
        """Save the step, unless it is saved already. `unevaluated` are its metrics, if its evaluation is to come."""
        if progress.step == self._saved_step:
            return
        self.close()
        self._job.stepping.touch()  # a warm start, too, is worth waiting for
        recipe, run, final = self._job.recipe, self._run, self._run.checkpoint(progress.step)
        partial = files.partial_path(final)
        partial.mkdir(parents=True, exist_ok=True)
        parallel.barrier()
        tensors = self._trainer.begin_checkpoint(partial)

        def publish() -> None:
            tensors.result()
            if parallel.rank() == 0:
                run.stamp(partial, progress)
                if unevaluated is not None:
                    run.note_unevaluated(partial, unevaluated)
                finish_checkpoint(self._trainer.spec, partial, recipe)
                run.note_checkpoint(progress.step)
                files.publish_folder(final)

        self._writing, self._saved_step = in_thread(publish), progress.step
        self._saved_at = monotonic()
        if not recipe.checkpoint.background:
            self.finish()

    def save_if_due(self, progress: Progress, best: int | None = None) -> bool:
        """Save a finished step if it is due or is the `best`. Returns whether the job has been asked to stop short."""
        if self._writing is not None and self._writing.done():
            self.close()
        step, is_last = progress.step, progress.step == self._job.recipe.train.steps
        stops = not is_last and self.is_asked_to_stop()
        if stops or step in (best, self._saved_step) or self.is_due(step):
            self.save(progress)
            if not self._has_failed():
                self._rotate(step, best)
        if is_last:  # the export that follows marks the run as finished
            self.finish()
        return stops

    def save_and_evaluate(
        self,
        progress: Progress,
        metrics: dict[str, float],
        metrics_log: MetricsLogger,
        evaluate: Callable[[], dict[str, float]],
    ) -> dict[str, float] | None:
        """Evaluate a step, after any checkpoint that is due, since an evaluation may take longer than many steps.

        Returns None if a stop or a failure has cut it short. The step is then saved, and a resumed run evaluates it.
        """
        scores = None
        try:
            if self.is_due(progress.step):
                self.save(progress, unevaluated=metrics)
            if not self.is_asked_to_stop():
                with self.shutting_down_on_failure(), metrics_log.timed("eval"):
                    scores = evaluate()
            if scores is None:
                self.save_to_end(progress, unevaluated=metrics)
        finally:
            if scores is None and metrics:  # the step itself was taken, whatever has ended the run
                metrics_log.record_unevaluated(progress.step, metrics)
        return scores

    def save_to_end(self, progress: Progress, unevaluated: dict[str, float] | None = None) -> None:
        """Save once sampling has been given up. No earlier checkpoint goes, as these weights may be what broke it.

        A run that fails before its first step stays unsaved, so that its recipe is still free to change.
        """
        if progress.step or not self._has_failed():
            self.save(progress, unevaluated)

    @contextmanager
    def shutting_down_on_failure(self) -> Iterator[None]:
        """Turn a sampler's or a reward's failure, which all ranks see, into a shutdown that the supervisor reports."""
        try:
            yield
        except JobEndingError:
            pass
        except MoerlError as error:
            parallel.on_first_rank(functools.partial(shut_down, self._job, error))

    def finish(self) -> None:
        """Wait until every rank's part of the last checkpoint is on disk."""
        self.close()
        parallel.barrier()

    def close(self) -> None:
        """Wait for the checkpoint that is being written, and raise its error if it had one."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _has_failed(self) -> bool:
        return parallel.on_first_rank(lambda: cause_of_shutdown(self._job) is not None)

    def _rotate(self, step: int, best: int | None) -> None:
        """Remove old checkpoints and records, once the checkpoint of `step` is whole.

        This is apart from `save`, because an evaluation may yet change which step is best, and the earlier checkpoints
        of a run that has broken are its way back.
        """
        config, run, writing = self._job.recipe.checkpoint, self._run, self._writing

        def rotate() -> None:
            if writing is not None:
                writing.result()
            if parallel.rank() == 0:
                run.rotate_checkpoints(config.keep, best)
                if config.keep_rollouts:
                    run.rotate_records(step + 1 - config.keep_rollouts)

        self._writing = in_thread(rotate)
        if not config.background:
            self.finish()


def export_results(trainer: Trainer, recipe: Recipe, run: RunDirectory, progress: Progress) -> None:
    """Write a finished run's `adapter/` and `model/`, or the one that it has. The last marks the run as finished."""
    origin, obstacle = None, recipe.adapter_obstacle
    if parallel.rank() == 0:
        origin = Origin.of_run(run, recipe, progress.step)
        for export, is_written in ((run.model, recipe.export.merged), (run.adapter, not obstacle)):
            if not is_written and (moved := run.set_aside(export, progress.step)):
                log.warning(f"{export} held an earlier step's weights, which are now in {moved}.")
    if not obstacle:
        gathered = trainer.gather_weights(trainer.spec.trained(recipe))
        matrices = {entry.name: whole.detach().to("cpu", copy=True) for entry, whole in gathered}
        if origin:
            with files.building_folder(run.adapter) as folder:
                write_adapter(folder, trainer.spec, matrices, recipe.lora.scale, origin, trainer.spec.folder)
                run.stamp_export(folder, progress)
        del matrices
        parallel.barrier()
    if recipe.export.merged:
        export_model(trainer, run, progress, run.model, origin)


def export_model(
    trainer: Trainer, run: RunDirectory, progress: Progress, destination: Path, origin: Origin | None = None
) -> None:
    """Write the weights as a Hugging Face folder, with any adapters merged, and with a card if given their `origin`."""
    tensors = (entry.stored.split(whole.cpu()) for entry, whole in trainer.gather_for_export())
    if parallel.rank() == 0:
        with files.building_folder(destination) as folder:
            base = hf_folder.TensorFiles(trainer.spec.folder) if trainer.spec.has_carried_tensors else None
            write_export(folder, trainer.spec, tensors, trainer.dtype, base)
            correct_export_config(trainer.spec, folder)
            if origin:
                write_card(folder, origin)
            run.stamp_export(folder, progress)
    else:
        deque(tensors, maxlen=0)
    parallel.barrier()


def load_reference(job: Job, trainer: Trainer, run: RunDirectory) -> dict[str, Tensor] | None:
    """This rank's part of the initial policy in host memory, if a loss term needs it."""
    if not needs_reference(job.recipe):
        return None
    if stores_reference(job.recipe):
        return trainer.weights.read_changing(hf_folder.TensorFiles(run.reference).read)
    return trainer.weights.read_changing(open_model(job.model_folder, job.recipe, trainer.dtype)[1])
