"""The RL loop, as every trainer rank runs it."""

import logging
from contextlib import closing

from moerl.backend.trainer import Trainer
from moerl.config.job import Job
from moerl.runs.directory import Progress, RunDirectory
from moerl.training.feed import Feed
from moerl.training.journal import Journal
from moerl.training.probe import Probe
from moerl.training.sampler_check import require_sound_sampler
from moerl.training.saving import Checkpointer, export_model, load_reference, load_trainer
from moerl.training.schedule import learning_rates
from moerl.training.speed import Speedometer, profiling
from moerl.training.step import Learner
from moerl.training.warm_start import warm_start
from moerl.training.watch import Watch

log = logging.getLogger(__name__)


def train(job: Job) -> None:
    recipe, run, trainer = job.recipe, RunDirectory(job.recipe.run_dir), load_trainer(job)
    saved = run.saved_progress()
    with (
        Journal.resuming(run, saved) as journal,
        closing(Feed(job, trainer)) as feed,
        closing(Checkpointer(job, trainer, run)) as checkpointer,
    ):
        probe = _resume(job, trainer, feed, run, saved) if saved else _begin(job, trainer, feed, run, journal)
        if not saved and recipe.warm_start.max_updates:
            checkpointer.save(Progress())
        _take_steps(job, trainer, feed, probe, journal, checkpointer, saved or Progress())


def _take_steps(
    job: Job, trainer: Trainer, feed: Feed, probe: Probe, journal: Journal, saver: Checkpointer, progress: Progress
) -> None:
    recipe, run, speed = job.recipe, RunDirectory(job.recipe.run_dir), Speedometer(trainer)
    learner, watch = Learner(trainer, recipe, load_reference(job, trainer, run)), Watch(job, trainer, feed, run)
    for step in saver.steps_after(progress):
        with profiling(recipe, run, step), journal.timed("step"):
            with journal.timed("collect"), saver.saving_if_grading_fails(progress, watch.best):
                batch = feed.collect(progress)
            with journal.timed("update"), speed.measuring():
                report = learner.step(batch.shares, batch.progress, learning_rates(recipe, step))
            progress, layers, metrics = report.progress, report.layers, batch.metrics | report.metrics | speed.metrics
            if recipe.probes_in(step):
                with journal.timed("probe"):
                    drift, drift_by_layer = probe.measure()
                metrics, layers = metrics | drift, layers | drift_by_layer
            with journal.timed("sync"):
                feed.sync_weights(step)
                metrics |= watch.check_sync(step, metrics["mismatch/kl"])
        if recipe.evaluates_in(step):
            with journal.timed("eval"):
                metrics |= feed.evaluate(step)
        journal.amend_rollouts(step, report.amendments)
        journal.record_layers(step, layers)
        journal.record(step, metrics)
        watch.observe({"step": step} | metrics)
        if watch.is_fatal:
            saver.save(progress, rotates=False)
            watch.give_up(step, batch.shares)
        if saver.save_if_due(progress, watch.best):
            return
    export_model(trainer, run, progress, run.model)


def _begin(job: Job, trainer: Trainer, feed: Feed, run: RunDirectory, journal: Journal) -> Probe:
    """Step 0: any warm start, the records of the initial policy, and the first evaluation."""
    recipe, metrics = job.recipe, {}
    if recipe.warm_start.max_updates:
        with journal.timed("warm_start"):
            metrics = warm_start(job, trainer)
    feed.sync_weights(0)
    probe = Probe.create(trainer, recipe, run.probe, require_sound_sampler(job, trainer, feed, version=0))
    if recipe.stores_reference:
        export_model(trainer, run, Progress(), run.reference)
    if recipe.data.eval:
        with journal.timed("eval"):
            metrics |= feed.evaluate(0)
    if metrics:
        journal.record(0, metrics)
    return probe


def _resume(job: Job, trainer: Trainer, feed: Feed, run: RunDirectory, saved: Progress) -> Probe:
    log.info(f"Resuming after step {saved.step}.")
    probe = Probe(trainer, job.recipe, run.probe)
    trainer.load(run.checkpoint(saved.step))
    feed.sync_weights(saved.step)
    require_sound_sampler(job, trainer, feed, version=saved.step)
    return probe
