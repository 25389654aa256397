"""`moerl sft`, as every trainer rank runs it. A step is one update."""

from collections.abc import Iterable
from contextlib import closing

from moerl.backend.trainer import Trainer
from moerl.config.job import Job
from moerl.data.batch import Sequence
from moerl.data.store import Dataset
from moerl.runs.directory import Progress, RunDirectory
from moerl.training.journal import Journal
from moerl.training.saving import Checkpointer, export_model, load_trainer
from moerl.training.schedule import learning_rates
from moerl.training.speed import Speedometer, profiling
from moerl.training.supervised import mean_loss, supervised_update


def sft(job: Job) -> None:
    recipe, run, trainer = job.recipe, RunDirectory(job.recipe.run_dir), load_trainer(job)
    dataset, saved = Dataset[list[Sequence]].load(job.data), run.saved_progress()
    stream, size, budget = dataset.stream(recipe.seed), recipe.sft.batch_size, recipe.train.max_tokens_per_microbatch
    speed = Speedometer(trainer)

    with Journal.resuming(run, saved) as journal, closing(Checkpointer(job, trainer, run)) as checkpointer:
        if saved:
            trainer.load(run.checkpoint(saved.step))
        elif dataset.held_out:
            journal.record(0, _evaluate(trainer, dataset, budget))
        progress = saved or Progress()
        for step in checkpointer.steps_after(progress):
            (rate,) = learning_rates(recipe, step, per_step=1)
            with profiling(recipe, run, step), journal.timed("step"), speed.measuring():
                sequences = _joined(stream[progress.problems_issued + offset] for offset in range(size))
                frozen = trainer.trained_routers() if recipe.router.is_frozen_in(step) else []
                fit = supervised_update(trainer, sequences, rate, budget, frozen)
            progress = Progress(step, progress.problems_issued + size)
            metrics = {"sft/loss": fit.loss, "optim/lr": rate, "optim/grad_norm": fit.grad_norm} | speed.metrics
            metrics["sft/tokens"] = sum(sequence.scored_length for sequence in sequences)
            if recipe.evaluates_in(step):
                metrics |= _evaluate(trainer, dataset, budget)
            journal.record(step, metrics)
            if checkpointer.save_if_due(progress):
                return
        export_model(trainer, run, progress, run.model)


def _evaluate(trainer: Trainer, dataset: Dataset[list[Sequence]], budget: int) -> dict[str, float]:
    return {f"eval/{name}/loss": mean_loss(trainer, _joined(rows), budget) for name, rows in dataset.held_out.items()}


def _joined(conversations: Iterable[list[Sequence]]) -> list[Sequence]:
    return [each for sequences in conversations for each in (sequences if isinstance(sequences, list) else [sequences])]
