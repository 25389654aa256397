"""`moerl sft`, as every trainer rank runs it. A step is one update."""

from collections.abc import Iterable
from contextlib import closing
from functools import partial
from itertools import batched
from statistics import fmean

from moerl.backend import parallel
from moerl.backend.trainer import Trainer
from moerl.batch import TokenSequence
from moerl.data.dataset import Dataset
from moerl.errors import JobEndingError
from moerl.runs.directory import Progress, RunDirectory
from moerl.runtime.job import Job
from moerl.training.checkpointing import Checkpointer, export_results, load_trainer
from moerl.training.metrics import MetricsLogger, ThroughputMeter, profiling
from moerl.training.step import learning_rates
from moerl.training.supervised import mean_loss, supervised_update

_EVALUATED_AT_ONCE = 128


def sft(job: Job) -> None:
    """Begin or resume the run, and take its steps."""
    recipe, run, trainer = job.recipe, RunDirectory(job.recipe.run_dir), load_trainer(job)
    dataset, saved = Dataset[list[TokenSequence]].load(job.data), run.saved_progress()
    stream, size, budget = dataset.stream(recipe.seed), recipe.sft.batch_size, recipe.train.max_tokens_per_microbatch
    speed = ThroughputMeter(trainer)

    with MetricsLogger.resuming(run, saved) as metrics_log, closing(Checkpointer(job, trainer, run)) as checkpointer:

        def conclude(progress: Progress, metrics: dict[str, float], evaluates: bool) -> bool:
            """Save, evaluate and record a step. Returns whether the run goes on."""
            metrics = metrics | metrics_log.take_times()
            if evaluates:
                evaluate = partial(_evaluate, trainer, dataset, budget, checkpointer)
                if (scores := checkpointer.save_and_evaluate(progress, metrics, metrics_log, evaluate)) is None:
                    return False
                metrics |= scores
            metrics_log.record(progress.step, metrics)
            return not checkpointer.save_if_due(progress)

        if saved:
            trainer.load(run.checkpoint(saved.step))
            owed = parallel.on_first_rank(lambda: run.awaiting_evaluation(saved.step))
            if owed is not None and not conclude(saved, owed, recipe.may_evaluate(saved.step)):
                return
        elif recipe.evaluates_in(0) and not conclude(Progress(), {}, evaluates=True):
            return
        progress = saved or Progress()
        for step in checkpointer.steps_after(progress):
            (rate,) = learning_rates(recipe, step, per_step=1)
            with profiling(recipe, run, step), metrics_log.timed("step"), speed.measuring():
                sequences = _joined(stream[progress.problems_issued + offset] for offset in range(size))
                frozen = trainer.trained_routers() if recipe.router.is_frozen_in(step) else []
                fit = supervised_update(trainer, sequences, rate, budget, frozen)
            progress = Progress(step, progress.problems_issued + size)
            metrics = {"sft/loss": fit.loss, "optim/lr": rate, "optim/grad_norm": fit.grad_norm} | speed.metrics
            metrics["sft/tokens"] = sum(sequence.scored_length for sequence in sequences)
            if not conclude(progress, metrics, recipe.evaluates_in(step)):
                return
        export_results(trainer, recipe, run, progress)


def _evaluate(
    trainer: Trainer, dataset: Dataset[list[TokenSequence]], budget: int, checkpointer: Checkpointer
) -> dict[str, float]:
    """Each held-out set's loss. Raises `JobEndingError` soon after the job is asked to stop."""
    scores = {}
    for name, rows in dataset.held_out.items():
        losses, tokens = [], []
        for part in batched(_joined(rows), _EVALUATED_AT_ONCE):
            if checkpointer.is_asked_to_stop():
                raise JobEndingError("The job has been asked to stop.")
            losses.append(mean_loss(trainer, list(part), budget))
            tokens.append(sum(sequence.scored_length for sequence in part))
        scores[f"eval/{name}/loss"] = fmean(losses, tokens)
    return scores


def _joined(conversations: Iterable[list[TokenSequence]]) -> list[TokenSequence]:
    return [sequence for sequences in conversations for sequence in sequences]
