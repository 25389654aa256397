"""The RL loop, as every trainer rank runs it."""

import logging
from contextlib import closing

import torch

from moerl.backend import parallel
from moerl.backend.trainer import Trainer
from moerl.config.job import Job
from moerl.data.readers import load_dataset
from moerl.data.rendering import Renderer
from moerl.models.sources import open_model
from moerl.runs.directory import Progress, RunDirectory
from moerl.training.feed import Feed
from moerl.training.journal import Journal
from moerl.training.saving import export_model, save_checkpoint
from moerl.training.schedule import learning_rates
from moerl.training.update import train_step
from moerl.training.warm_start import warm_start

log = logging.getLogger(__name__)


def train(job: Job) -> None:
    recipe, run = job.recipe, RunDirectory(job.recipe.run_dir)
    parallel.set_layout(job.placement.expert_parallel)
    trainer = Trainer(*open_model(job.model_folder, recipe), recipe, getattr(torch, job.placement.dtype))
    saved = run.saved_progress()

    with closing(Journal(run, saved.step + 1 if saved else 0, writes=parallel.rank() == 0)) as journal:
        feed = _resume(job, trainer, run, saved) if saved else _begin(job, trainer, run, journal)
        progress = saved or Progress()
        while progress.step < recipe.train.steps:
            with journal.timed("step"):
                with journal.timed("collect"):
                    batch = feed.collect(progress)
                progress, metrics = batch.progress, batch.metrics
                with journal.timed("update"):
                    metrics |= train_step(trainer, batch.shares, recipe, learning_rates(recipe, progress.step))
                with journal.timed("sync"):
                    feed.sync_weights(progress)

            is_last = progress.step == recipe.train.steps
            if recipe.data.eval and (is_last or progress.step % recipe.eval.every == 0):
                with journal.timed("eval"):
                    metrics |= feed.evaluate(progress)
            journal.record(progress.step, metrics)
            if is_last or progress.step % recipe.checkpoint.every == 0:
                save_checkpoint(trainer, run, progress, recipe.checkpoint.keep)
    export_model(trainer, run, progress)


def _begin(job: Job, trainer: Trainer, run: RunDirectory, journal: Journal) -> Feed:
    """Step 0: any warm start, and the first evaluation."""
    recipe, metrics = job.recipe, {}
    if recipe.warm_start.max_updates:
        renderer = Renderer(job.model_folder, recipe.data, job.created)
        with journal.timed("warm_start"):
            metrics = warm_start(trainer, load_dataset(recipe).train, renderer, recipe)
    feed = Feed(job, trainer)
    feed.sync_weights(Progress())
    if recipe.data.eval:
        with journal.timed("eval"):
            metrics |= feed.evaluate(Progress())
    if metrics:
        journal.record(0, metrics)
    if recipe.warm_start.max_updates:
        save_checkpoint(trainer, run, Progress(), recipe.checkpoint.keep)
    return feed


def _resume(job: Job, trainer: Trainer, run: RunDirectory, saved: Progress) -> Feed:
    log.info(f"Resuming after step {saved.step}.")
    trainer.load(run.checkpoint(saved.step))
    feed = Feed(job, trainer)
    feed.sync_weights(saved)
    return feed
