"""The sampling of `moerl audit`, as every trainer rank runs it: a run's first batch, and no training on it."""

from contextlib import closing

from moerl.config.job import Job
from moerl.runs.directory import Progress
from moerl.training.feed import Feed
from moerl.training.saving import load_trainer
from moerl.training.warm_start import warm_start


def audit(job: Job) -> None:
    trainer = load_trainer(job)
    if job.recipe.warm_start.max_updates:
        warm_start(job, trainer)
    with closing(Feed(job, trainer)) as feed:
        feed.sync_weights(0)
        feed.collect(Progress())
