"""The collector's service, which answers each of rank 0's requests with a reply for each rank.

With vLLM it runs in a separate process. With the in-process engine, rank 0 holds it.
"""

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from moerl.batch import ExpertSpread, RankBatch, divide_step
from moerl.collector.collector import Collector
from moerl.collector.episodes import open_renderer
from moerl.collector.teacher import Teacher
from moerl.data.dataset import Dataset
from moerl.data.problem import Problem
from moerl.errors import JobEndingError
from moerl.inference.engine import Engine
from moerl.inference.vllm_http import POLL_SECONDS, Server
from moerl.models.spec import ModelSpec
from moerl.objectives.loss import skips_tied_groups
from moerl.rewards.grader import open_pool
from moerl.runs.directory import Progress
from moerl.runtime.background import in_thread
from moerl.runtime.job import Job, raise_if_shutting_down
from moerl.runtime.reporting import as_moerl_error

Request = tuple[Literal["ready", "collect", "evaluate", "probe"], Any]
"""What to do, and its argument."""


@dataclass(frozen=True)
class StepBatch:
    """One rank's part of a step."""

    rank_batches: list[RankBatch]
    metrics: dict[str, float]
    progress: Progress


class NeedsWeights:
    """An interim reply: a server has restarted, and the request may not finish until the ranks have filled it."""


class CollectorService:
    """A job's `Collector` with its reward workers, behind the requests that `RolloutClient` sends."""

    def __init__(self, job: Job, engine: Engine) -> None:
        self._job, self._engine = job, engine
        recipe, arch = job.recipe, ModelSpec.read(job.model_folder).arch
        renderer, self._pool = open_renderer(job.model_folder, recipe, job.created), open_pool(recipe.reward)
        self._spread, teacher = ExpertSpread.of(arch.experts, job.placement.layout), None
        if job.teacher_url:
            server = Server("teacher", job.teacher_url, job.secret)
            teacher = Teacher(server, recipe.distill.top_k, arch.vocab, recipe.rollout.hang_seconds)
        dataset, interrupt = Dataset[Problem].load(job.data), partial(raise_if_shutting_down, job)
        self._collector = Collector(recipe, arch, dataset, renderer, engine, self._pool, teacher, interrupt)
        self._closed = threading.Event()
        in_thread(self._close_on_shutdown)

    def close(self) -> None:
        self._closed.set()
        self._pool.close()

    def answer(self, request: Request) -> list[Any]:
        """One reply for each rank. An error is a reply too: every rank must hear of it, to save together."""
        try:
            return self._answer(*request)
        except Exception as error:
            return [as_moerl_error(error)] * self._job.placement.layout.ranks

    def _answer(self, kind: str, argument: Any) -> list[Any]:
        layout, recipe = self._job.placement.layout, self._job.recipe
        ranks = layout.ranks
        if kind == "ready":
            return [None] * ranks
        if kind == "probe":
            return [self._collector.probe(*argument)] * ranks
        if kind == "evaluate":
            return [self._collector.evaluate(argument, self._raise_if_stopped)] * ranks
        rollouts = self._collector.collect(argument)
        updates, budget = recipe.train.updates_per_step, recipe.train.max_tokens_per_microbatch
        rank_batches = divide_step(
            rollouts.groups,
            updates,
            layout.data,
            budget,
            recipe.shares_prompts,
            skips_tied_groups(recipe),
            self._spread,
        )
        metrics = rollouts.metrics | self._engine.take_metrics()
        return [StepBatch(rank_batches[layout.data_rank(rank)], metrics, rollouts.progress) for rank in range(ranks)]

    def _raise_if_stopped(self) -> None:
        if self._job.stop_request.exists():
            raise JobEndingError("The job has been asked to stop.")

    def _close_on_shutdown(self) -> None:
        """End the workers once the job shuts down, and with them any wait for a reward or an environment."""
        while not self._closed.wait(POLL_SECONDS):
            if self._job.shutting_down.exists():
                self.close()
