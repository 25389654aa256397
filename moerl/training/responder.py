"""The collector's side of a job: it answers each request with one reply for each rank."""

from dataclasses import dataclass
from typing import Any, Literal

from moerl.config.job import Job
from moerl.data.batch import Share
from moerl.data.store import Dataset
from moerl.errors import GradingError
from moerl.models.spec import ModelSpec
from moerl.rewards.grader import open_pool
from moerl.rollout.collector import Collector
from moerl.rollout.engine import Engine
from moerl.rollout.episodes import open_renderer
from moerl.rollout.teacher import Teacher
from moerl.rollout.vllm_http import Server
from moerl.runs.directory import Progress
from moerl.training.packing import divide_step

Request = tuple[Literal["ready", "collect", "evaluate", "probe"], Any]
"""What to do, and its argument."""


@dataclass(frozen=True)
class StepBatch:
    """One rank's part of a step."""

    shares: list[Share]
    metrics: dict[str, float]
    progress: Progress


class NeedsWeights:
    """An interim reply: a server has restarted, and the request may not finish until the ranks have filled it."""


class CutShort(Exception):
    """An evaluation was given up, because the job has been asked to stop."""


class Responder:
    def __init__(self, job: Job, engine: Engine) -> None:
        self._job, self._engine = job, engine
        recipe, arch = job.recipe, ModelSpec.read(job.model_folder).arch
        renderer, self._pool = open_renderer(job.model_folder, recipe, job.created), open_pool(recipe.reward)
        teacher = None
        if job.teacher_url:
            server = Server("teacher", job.teacher_url, job.secret)
            teacher = Teacher(server, recipe.distill.top_k, arch.vocab, recipe.rollout.hang_seconds)
        self._collector = Collector(recipe, arch, Dataset.load(job.data), renderer, engine, self._pool, teacher)

    def close(self) -> None:
        self._pool.close()

    def answer(self, request: Request) -> list[Any]:
        kind, argument = request
        layout, recipe = self._job.placement.layout, self._job.recipe
        ranks = layout.ranks
        if kind == "ready":
            return [None] * ranks
        if kind == "probe":
            return [self._collector.probe(*argument)] * ranks
        try:
            if kind == "evaluate":
                return [self._collector.evaluate(argument, self._cut_short_if_stopped)] * ranks
            rollouts = self._collector.collect(argument)
        except (GradingError, CutShort) as error:
            return [type(error)(str(error))] * ranks  # every rank must hear of it, to save together
        updates, budget = recipe.train.updates_per_step, recipe.train.max_tokens_per_microbatch
        shares = divide_step(rollouts.groups, updates, layout.data, budget, recipe.shares_prompts, recipe.skips_tied)
        metrics = rollouts.metrics | self._engine.take_metrics()
        return [StepBatch(shares[layout.data_rank(rank)], metrics, rollouts.progress) for rank in range(ranks)]

    def _cut_short_if_stopped(self) -> None:
        if self._job.stop_request.exists():
            raise CutShort
