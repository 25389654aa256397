"""The RL loop of `moerl train`, and its sampling alone for `moerl audit`, as every trainer rank runs them."""

import logging
from contextlib import closing
from dataclasses import dataclass

from moerl.backend import parallel
from moerl.backend.trainer import Trainer
from moerl.batch import RankBatch
from moerl.collector.service import StepBatch
from moerl.objectives.loss import stores_reference
from moerl.runs.directory import Progress, RunDirectory
from moerl.runtime.job import Job
from moerl.training.checkpointing import Checkpointer, export_model, export_results, load_reference, load_trainer
from moerl.training.health import HealthMonitor
from moerl.training.metrics import MetricsLogger, ThroughputMeter, profiling
from moerl.training.probe import Probe
from moerl.training.rollout_client import RolloutClient
from moerl.training.sampler_check import require_sound_sampler
from moerl.training.step import Learner, learning_rates
from moerl.training.supervised import warm_start

log = logging.getLogger(__name__)


def train(job: Job) -> None:
    """Begin or resume the run, and take its steps."""
    run, trainer = RunDirectory(job.recipe.run_dir), load_trainer(job)
    saved = run.saved_progress()
    with (
        MetricsLogger.resuming(run, saved) as metrics_log,
        closing(RolloutClient(job, trainer)) as client,
        closing(Checkpointer(job, trainer, run)) as checkpointer,
    ):
        loop = _Loop(job, run, trainer, client, metrics_log, checkpointer, HealthMonitor(job, trainer, client, run))
        if probe := loop.resume(saved) if saved else loop.begin():
            loop.take_steps(probe, saved or Progress())


@dataclass(frozen=True)
class _Loop:
    """The parts of one rank's RL run. `take_steps` is the main loop."""

    job: Job
    run: RunDirectory
    trainer: Trainer
    client: RolloutClient
    metrics_log: MetricsLogger
    checkpointer: Checkpointer
    health: HealthMonitor

    def take_steps(self, probe: Probe, progress: Progress) -> None:
        recipe, client, metrics_log = self.job.recipe, self.client, self.metrics_log
        speed = ThroughputMeter(self.trainer)
        learner = Learner(self.trainer, recipe, load_reference(self.job, self.trainer, self.run))
        for step in self.checkpointer.steps_after(progress):
            with profiling(recipe, self.run, step), metrics_log.timed("step"):
                if (batch := self._collect(progress)) is None:
                    return
                with metrics_log.timed("update"), speed.measuring():
                    report = learner.step(batch.rank_batches, batch.progress, learning_rates(recipe, step))
                progress, layers = report.progress, report.layers
                metrics = batch.metrics | report.metrics | speed.metrics
                if recipe.probes_in(step):
                    with metrics_log.timed("probe"):
                        drift, drift_by_layer = probe.measure()
                    metrics, layers = metrics | drift, layers | drift_by_layer
                with metrics_log.timed("sync"), self.checkpointer.shutting_down_on_failure():
                    client.sync_weights(step)
                    metrics |= self.health.check_sync(step, metrics["mismatch/kl"])
            metrics_log.amend_rollouts(step, report.amendments)
            metrics_log.record_layers(step, layers)
            if not self._conclude(progress, metrics, recipe.evaluates_in(step), batch.rank_batches):
                return
            del batch  # or it would be held beside the next one
        export_results(self.trainer, recipe, self.run, progress)

    def begin(self) -> Probe | None:
        """Step 0: any warm start, the initial policy's records and the first evaluation. Returns None after a stop."""
        job, trainer, recipe, metrics = self.job, self.trainer, self.job.recipe, {}
        if recipe.warm_start.max_updates:
            with self.metrics_log.timed("warm_start"):
                metrics = warm_start(job, trainer)
        self.client.sync_weights(0)
        responses = require_sound_sampler(job, trainer, self.client, version=0)
        probe = Probe.create(trainer, recipe, self.run.probe, responses)
        if stores_reference(recipe):
            export_model(trainer, self.run, Progress(), self.run.reference)
        evaluates = recipe.evaluates_in(0)
        if (metrics or evaluates) and not self._conclude(Progress(), metrics, evaluates, []):
            return None
        return probe

    def resume(self, saved: Progress) -> Probe | None:
        """Load the saved step, and evaluate it if that is still owed. Returns None after a stop."""
        log.info(f"Resuming after step {saved.step}.")
        probe = Probe(self.trainer, self.job.recipe, self.run.probe)
        self.trainer.load(self.run.checkpoint(saved.step))
        self.client.sync_weights(saved.step)
        require_sound_sampler(self.job, self.trainer, self.client, version=saved.step)
        metrics = parallel.on_first_rank(lambda: self.run.awaiting_evaluation(saved.step))
        if metrics is not None and not self._conclude(saved, metrics, self.job.recipe.may_evaluate(saved.step), []):
            return None
        return probe

    def _collect(self, progress: Progress) -> StepBatch | None:
        """The next step's batch, or None if the job is to end, with the step before saved."""
        with self.metrics_log.timed("collect"), self.checkpointer.shutting_down_on_failure():
            return self.client.collect(progress)
        self.checkpointer.save_to_end(progress)  # the block has swallowed a failure
        return None

    def _conclude(
        self, progress: Progress, metrics: dict[str, float], evaluates: bool, rank_batches: list[RankBatch]
    ) -> bool:
        """Save, evaluate and record a step. Returns whether the run goes on."""
        step, checkpointer, health = progress.step, self.checkpointer, self.health
        metrics = metrics | self.metrics_log.take_times()
        if evaluates:
            scores = checkpointer.save_and_evaluate(
                progress, metrics, self.metrics_log, lambda: self.client.evaluate(step)
            )
            if scores is None:
                return False
            metrics = metrics | scores
        self.metrics_log.record(step, metrics)
        health.observe({"step": step} | metrics)
        if health.is_fatal:
            checkpointer.save(progress)
            checkpointer.finish()
            health.give_up(step, rank_batches)
        return not checkpointer.save_if_due(progress, health.best)


def audit(job: Job) -> None:
    """Sample and grade a run's batches, after any warm start, and do not train on them."""
    trainer, progress, steps = load_trainer(job), Progress(), job.recipe.train.steps
    if job.recipe.warm_start.max_updates:
        warm_start(job, trainer)
    with closing(RolloutClient(job, trainer)) as client:
        while progress.step < steps:
            client.sync_weights(progress.step)
            progress = client.collect(progress).progress
            if steps > 1:
                log.info(f"Sampled batch {progress.step:,} of {steps:,}.")
