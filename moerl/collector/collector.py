"""Making a step's batch: from problems to graded sequences, with their records in the run directory."""

import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from statistics import fmean
from time import monotonic

import numpy as np

from moerl import heartbeat
from moerl.analysis.evaluation import Evaluation
from moerl.batch import TokenSequence
from moerl.collector.episodes import (
    Episode,
    EpisodeRunner,
    Row,
    as_row,
    rollout_metrics,
    routes_of,
    staleness_metrics,
)
from moerl.collector.teacher import Teacher
from moerl.config.schema import Recipe
from moerl.data.dataset import Dataset
from moerl.data.problem import Problem
from moerl.data.rendering import Renderer
from moerl.inference.engine import Engine, Prompt, Sampling
from moerl.isolation.pool import WorkerPool
from moerl.models.architecture import Architecture
from moerl.objectives.advantages import group_advantages
from moerl.rewards.grader import Grade, Grader, require_few_faults
from moerl.rewards.sample import Sample
from moerl.routing import share_prompt_routes
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory
from moerl.runtime.background import in_thread
from moerl.runtime.seeds import derive_seed

log = logging.getLogger(__name__)

_QUIET_SECONDS = 120


@dataclass(frozen=True)
class Rollouts:
    """One step's sequences by group, with their advantages."""

    groups: list[list[TokenSequence]]
    metrics: dict[str, float]
    progress: Progress
    """Where the run stands once these have been trained on."""


@dataclass(frozen=True)
class ProbeSample:
    """A few ungraded responses, and the oldest policy version that sampled any of them."""

    sequences: list[TokenSequence]
    policy_version: int


@dataclass(frozen=True)
class _GradedGroup:
    episodes: list[Episode]
    rows: list[Row]

    def is_tied(self, field: str) -> bool:
        return len({row[field] for row in self.rows} - {None}) < 2

    @property
    def rewards(self) -> list[float]:
        return [math.nan if row["reward"] is None else row["reward"] for row in self.rows]


@dataclass(frozen=True)
class _Batch:
    groups: list[list[TokenSequence]]
    rows: list[Row]
    metrics: dict[str, float]
    positions: list[int]
    """Of the problems that it uses up."""


class Collector:
    """The source of batches and evaluations. It draws problems, has them sampled and graded, and adds advantages."""

    def __init__(
        self,
        recipe: Recipe,
        arch: Architecture,
        dataset: Dataset[Problem],
        renderer: Renderer,
        engine: Engine,
        pool: WorkerPool,
        teacher: Teacher | None = None,
    ) -> None:
        self._recipe, self._arch, self._dataset, self._renderer = recipe, arch, dataset, renderer
        self._engine, self._teacher = engine, teacher
        self._stream = dataset.stream(recipe.seed)
        self._runner, self._grader = EpisodeRunner(recipe, arch, renderer, engine, pool), Grader(recipe, pool)
        self._run = RunDirectory(recipe.run_dir)
        self._queue, self._reading = ProblemQueue(Progress()), threading.Lock()
        self._ahead: dict[int, Future[_Batch]] = {}

    def collect(self, progress: Progress) -> Rollouts:
        """The batch for the step after `progress`, whose weights the sampler holds.

        Under `rollout.max_staleness` this also starts every later batch that may use those weights. Each batch waits
        for its longest response, so nothing grows too stale and nothing is dropped.
        """
        step, config = progress.step + 1, self._recipe.rollout
        if not self._ahead:
            self._queue = ProblemQueue(progress)
        if config.max_staleness:
            for later in range(step + len(self._ahead), min(step + config.max_staleness, self._recipe.train.steps) + 1):
                self._ahead[later] = in_thread(self._make_batch, later, self._queue.draw(config.prompts_per_step))
            batch = self._ahead.pop(step).result()
        else:
            batch = self._make_batch(step, self._queue.draw(config.prompts_per_step))
        files.write_jsonl(self._run.rollouts(step), batch.rows)
        return Rollouts(batch.groups, batch.metrics, self._queue.settle(batch.positions, replace(progress, step=step)))

    def probe(self, responses: int, max_new_tokens: int) -> ProbeSample:
        """Ungraded first turns, always on the same problems: held-out ones if there are any."""
        config, seed = self._recipe.rollout, derive_seed(self._recipe.seed, "probe")
        stream = self._dataset.held_out_stream(seed)
        encoded = self._renderer.encode_prompts([stream[index] for index in range(responses)])
        prompts = [Prompt(ids, seed + index) for index, ids in enumerate(encoded)]
        sampling = Sampling(1, min(max_new_tokens, config.max_new_tokens), config.temperature, self._renderer.stop_ids)
        completions = [completion for (completion,) in self._engine.generate(prompts, sampling)]
        sequences = [
            TokenSequence(ids, reply.ids, 0.0, reply.logprobs, routes_of(reply, len(ids) + len(reply.ids), self._arch))
            for ids, reply in zip(encoded, completions, strict=True)
        ]
        return ProbeSample(sequences, min(reply.policy_version for reply in completions))

    def evaluate(self, step: int, interrupt: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Sample, grade and record the held-out sets. `interrupt` is called often, and what it raises ends this."""
        recipe, metrics, stop_ids = self._recipe, dict[str, float](), self._renderer.stop_ids
        tokens, temperature = recipe.rollout.max_new_tokens, recipe.eval_temperature
        sampling = Sampling(recipe.eval.samples, tokens, temperature, stop_ids, interrupt)
        for name, problems in self._dataset.held_out.items():
            seeded = [(problem, derive_seed(recipe.seed, "eval", problem.id)) for problem in problems]
            graded = self._play_and_grade(seeded, sampling, range(step, step + 1), name)
            rows = [row for group in graded for row in group.rows]
            path = self._run.evaluation(name, step)
            files.write_jsonl(path, [{key: row[key] for key in row if key != "reward"} for row in rows])
            self._run.copy_manifest(path.parent)
            metrics |= Evaluation(rows).metrics(name)
        return metrics

    def _make_batch(self, step: int, positions: list[int]) -> _Batch:
        config, objective = self._recipe.rollout, self._recipe.objective
        sampled, kept = self._fill_batch(step, positions)
        self._queue.give_back(positions[len(sampled) :])
        for number, group in enumerate(kept):
            advantages = group_advantages(group.rewards, [number] * len(group.rows), objective.advantage)
            for row, advantage in zip(group.rows, advantages, strict=True):
                row.update(group=number, advantage=advantage)

        by_group, disagreements = zip(*map(self._sequences, kept), strict=True)
        sequences = [sequence for group in by_group for sequence in group]
        tied = fmean(group.is_tied("reward") for group in kept)
        if self._teacher is not None:
            sequences = self._teacher.annotate(sequences)
        elif tied == 1:
            log.warning(f"Step {step}: every group's rewards are tied, so the rewards teach nothing.")
        seen, rows = ([row for group in groups for row in group.rows] for groups in (sampled, kept))
        metrics = rollout_metrics(seen, by_source=len(self._dataset.train) > 1)
        metrics["reward/tied_groups"] = tied
        logprobs = [turn for group in sampled for episode in group.episodes for turn in episode.logprobs]
        metrics["policy/sampled_entropy"] = -float(np.concatenate(logprobs).mean(dtype=np.float64))
        if self._arch.experts:
            metrics["router/prompt_disagreement"] = fmean(disagreements)
        if objective.dynamic_sampling_rounds > 1:
            metrics["reward/dropped_groups"] = 1 - len(kept) / len(sampled)
        if config.max_staleness:
            metrics |= staleness_metrics(rows, step - 1)
        groups = list(map(list, itertools.batched(sequences, config.group_size)))
        return _Batch(groups, rows, metrics, positions[: len(sampled)])

    def _fill_batch(self, step: int, positions: list[int]) -> tuple[list[_GradedGroup], list[_GradedGroup]]:
        """The groups that this step uses up, and those of them to train on.

        They differ under dynamic sampling, which adds its further draws to `positions`.
        """
        config, rounds = self._recipe.rollout, self._recipe.objective.dynamic_sampling_rounds
        sampling = Sampling(config.group_size, config.max_new_tokens, config.temperature, self._renderer.stop_ids)
        size, versions = config.prompts_per_step, range(max(0, step - 1 - config.max_staleness), step)
        signal = "reward" if self._recipe.reward.control else "correctness"  # a control must not see correctness
        sampled: list[_GradedGroup] = []
        mixed: list[int] = []
        while len(mixed) < size and len(sampled) < rounds * size:
            if sampled:
                likely_needed = math.ceil((size - len(mixed)) * len(sampled) / len(mixed)) if mixed else size
                positions += self._queue.draw(min(likely_needed, size, rounds * size - len(sampled)))
            with self._reading:  # the stream keeps one epoch's order at a time
                fresh = positions[len(sampled) :]
                seeded = [(self._stream[at], derive_seed(self._recipe.seed, "sample", at)) for at in fresh]
            sampled += self._play_and_grade(seeded, sampling, versions)
            mixed = [index for index, group in enumerate(sampled) if not group.is_tied(signal)]
        if len(mixed) >= size:  # problems past the last one needed are left for a later step
            return sampled[: mixed[size - 1] + 1], [sampled[index] for index in mixed[:size]]
        if rounds > 1:
            log.warning(
                f"Step {step}: only {len(mixed)} of {len(sampled)} groups differ in {signal}, so tied ones fill the "
                "batch. Raise objective.dynamic_sampling_rounds, or match the problems to the model."
            )
        tied = sorted(set(range(len(sampled))) - set(mixed))
        return sampled, [sampled[index] for index in sorted(mixed + tied[: size - len(mixed)])]

    def _play_and_grade(
        self, seeded: list[tuple[Problem, int]], sampling: Sampling, versions: range, held_out: str | None = None
    ) -> list[_GradedGroup]:
        """A graded group for each problem. Each is graded while the later ones are still being sampled."""
        spoke = monotonic()
        what = f"data.eval.{held_out}" if held_out else f"step {versions.stop}"
        started: dict[int, tuple[list[Episode], list[Sample], Callable[[], list[Grade]]]] = {}
        for index, episodes in self._runner.play(seeded, sampling, versions):
            prompt = self._renderer.decode_prompt(episodes[0].prompt_ids)
            samples = [self._sample(episode, prompt) for episode in episodes]
            started[index] = episodes, samples, self._grader.submit(samples, only_correctness=held_out is not None)
            if monotonic() > spoke + _QUIET_SECONDS:
                log.info(f"Sampled {len(started):,} of {len(seeded):,} problems for {what}.")
                spoke = monotonic()

        groups, every_grade = [], []
        for episodes, samples, wait in (started[index] for index in range(len(seeded))):
            heartbeat.beat()
            sampling.interrupt()
            grades = [Grade(fault=e.fault) if e.fault else grade for e, grade in zip(episodes, wait(), strict=True)]
            rows = [
                as_row(episode, sample.prompt_text or "", sample.response, grade, self._recipe)
                for episode, sample, grade in zip(episodes, samples, grades, strict=True)
            ]
            groups.append(_GradedGroup(episodes, rows))
            every_grade += grades
        require_few_faults(every_grade, self._recipe.reward, what)
        return groups

    def _sample(self, episode: Episode, prompt: str) -> Sample:
        turns = episode.turns
        response = turns[0]["content"] if len(turns) == 1 else self._renderer.decode_response(episode.ids)
        return Sample(
            episode.problem,
            response,
            turns,
            episode.ids,
            episode.seed,
            openings=tuple(episode.openings),
            prompt_text=prompt,
            prompt_ids=episode.prompt_ids,
            is_truncated=episode.finish == "length",
        )

    def _sequences(self, group: _GradedGroup) -> tuple[list[TokenSequence], float]:
        """A group's sequences, and the share of its prompt's routes on which its members differed."""
        prompt_ids = group.episodes[0].prompt_ids
        routes, disagreement = share_prompt_routes([np.concatenate(e.routes) for e in group.episodes], len(prompt_ids))
        sequences = [
            TokenSequence(
                prompt_ids,
                episode.ids,
                advantage=row["advantage"],
                sampler_logprobs=np.concatenate(episode.logprobs),
                routes=routed,
                group=row["group"],
                reward=reward,
                response_mask=None if all(episode.is_sampled) else np.array(episode.is_sampled),
            )
            for episode, row, routed, reward in zip(group.episodes, group.rows, routes, group.rewards, strict=True)
        ]
        return sequences, disagreement


class ProblemQueue:
    """The positions in the stream of problems that have been issued, and those of them not yet trained on.

    Each position is settled exactly once, however many batches draw at a time, and across any resume.
    """

    def __init__(self, progress: Progress) -> None:
        self._lock, self._issued = threading.Lock(), progress.problems_issued
        self._waiting, self._drawn = sorted(progress.pending), set[int]()

    def draw(self, count: int) -> list[int]:
        """The next positions, beginning with any that were given back."""
        with self._lock:
            positions, self._waiting = self._waiting[:count], self._waiting[count:]
            fresh = range(self._issued, self._issued + count - len(positions))
            self._issued += len(fresh)
            self._drawn.update(positions, fresh)
            return [*positions, *fresh]

    def give_back(self, positions: list[int]) -> None:
        """Return unused positions, which are then drawn first."""
        with self._lock:
            self._drawn.difference_update(positions)
            self._waiting = sorted(self._waiting + positions)
            while self._waiting and self._waiting[-1] == self._issued - 1:
                self._issued = self._waiting.pop()

    def settle(self, positions: Iterable[int], progress: Progress) -> Progress:
        """Mark these as used up, and return where the run then stands."""
        with self._lock:
            self._drawn.difference_update(positions)
            return replace(
                progress, problems_issued=self._issued, pending=tuple(sorted([*self._waiting, *self._drawn]))
            )
