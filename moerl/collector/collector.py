"""Making a step's batch: from problems to graded sequences, with their records in the run directory."""

import functools
import itertools
import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from statistics import fmean
from time import monotonic

import numpy as np

from moerl import heartbeat
from moerl.analysis.evaluation import Evaluation
from moerl.batch import TokenSequence, share_prefixes
from moerl.collector.drawing import ProblemQueue, count_mastery, mastery_key
from moerl.collector.episodes import Episode, Segment, candidates_of, routes_of
from moerl.collector.rows import Row, as_row, rollout_metrics, staleness_metrics, with_grade
from moerl.collector.runner import EpisodeRunner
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
class _Group:
    """A group's rows, and what training needs of it. A held-out group has only rows."""

    rows: list[Row]
    sequences: list[TokenSequence]
    """They lack their group's number, advantage and reward."""
    episodes: list[int]
    """The row of each sequence."""
    disagreement: float
    """The share of their common tokens' routes on which the sequences differed."""
    annotated: Future[list[TokenSequence]] | None = None
    """The sequences as the teacher will have scored them, if it has been asked."""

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
    used_rows: list[list[Row]]
    """The rows of each of those, with the groups that dynamic sampling dropped."""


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
        interrupt: Callable[[], None] = lambda: None,
    ) -> None:
        """`interrupt` is called often while a batch or an evaluation is sampled, and what it raises ends that."""
        self._recipe, self._arch, self._dataset, self._renderer = recipe, arch, dataset, renderer
        self._engine, self._teacher, self._interrupt = engine, teacher, interrupt
        self._stream = dataset.stream(recipe.seed)
        self._runner, self._grader = EpisodeRunner(recipe, arch, renderer, engine, pool), Grader(recipe, pool)
        self._run = RunDirectory(recipe.run_dir)
        self._queue, self._reading = ProblemQueue(Progress()), threading.Lock()
        self._ahead: dict[int, Future[_Batch]] = {}
        self._mastered: dict[str, int] = {}
        self._manifest = self._run.read_manifest() if recipe.data.retire_after else {}
        self._gone: set[str] | None = None

    def collect(self, progress: Progress) -> Rollouts:
        """The batch for the step after `progress`, whose weights the sampler holds.

        Under `rollout.max_staleness` this also starts every later batch that may use those weights. Each batch waits
        for its longest response, so nothing grows too stale and nothing is dropped.
        """
        step, config = progress.step + 1, self._recipe.rollout
        self._mastered, retire_after = progress.mastered, self._recipe.data.retire_after
        if not self._ahead:
            self._queue = ProblemQueue(progress, self._is_retired if retire_after else None, self._dataset.epoch())
        if config.max_staleness:
            for later in range(step + len(self._ahead), min(step + config.max_staleness, self._recipe.train.steps) + 1):
                self._ahead[later] = in_thread(self._make_batch, later, self._queue.draw(config.prompts_per_step))
            batch = self._ahead.pop(step).result()
        else:
            batch = self._make_batch(step, self._queue.draw(config.prompts_per_step))
        files.write_jsonl(self._run.rollouts(step), batch.rows)
        progress, metrics = self._queue.settle(batch.positions, replace(progress, step=step)), batch.metrics
        if retire_after:
            keys = (mastery_key(self._problem_at(position), self._manifest) for position in batch.positions)
            mastered = count_mastery(self._still_in_data(progress.mastered), zip(keys, batch.used_rows, strict=True))
            progress = replace(progress, mastered=mastered)
            metrics = metrics | {"reward/retired_problems": sum(count >= retire_after for count in mastered.values())}
        return Rollouts(batch.groups, metrics, progress)

    def probe(self, responses: int, max_new_tokens: int) -> ProbeSample:
        """Ungraded first turns, always on the same problems: held-out ones if there are any."""
        config, seed = self._recipe.rollout, derive_seed(self._recipe.seed, "probe")
        stream = self._dataset.held_out_stream(seed)
        encoded = self._renderer.encode_prompts([stream[index] for index in range(responses)])
        prompts = [Prompt(ids, seed + index) for index, ids in enumerate(encoded)]
        room = self._arch.max_positions - max(map(len, encoded))  # a held-out prompt leaves only an evaluation's length
        tokens, stop_ids = min(max_new_tokens, config.max_new_tokens, room), self._renderer.stop_ids
        sampling = self._for_training(Sampling(1, tokens, config.temperature, stop_ids, stop=tuple(config.stop)))
        completions = [completion for (completion,) in self._engine.generate(prompts, sampling)]
        sequences = [
            TokenSequence(
                ids,
                reply.ids,
                sampler_logprobs=reply.logprobs,
                routes=routes_of(reply, len(ids) + len(reply.ids), self._arch),
                **candidates_of([reply], [len(reply.ids)]),
            )
            for ids, reply in zip(encoded, completions, strict=True)
        ]
        return ProbeSample(sequences, min(reply.policy_version for reply in completions))

    def evaluate(self, step: int, interrupt: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Sample, grade and record the held-out sets. `interrupt` is called often, and what it raises ends this."""
        recipe, metrics = self._recipe, dict[str, float]()
        for name, problems in self._dataset.held_out.items():
            samples, temperature, top_p, top_k, tokens = recipe.eval_protocol(recipe.data.eval_sources.get(name))
            sampling = self._sampling(samples, temperature, interrupt)
            sampling = replace(sampling, top_p=top_p, top_k=top_k, max_new_tokens=tokens)
            seeded = [(problem, derive_seed(recipe.seed, "eval", problem.id)) for problem in problems]
            graded = self._play_and_grade(seeded, sampling, range(step, step + 1), name)
            rows = [row for group in graded for row in group.rows]
            path = self._run.evaluation(name, step)
            files.write_jsonl(path, [{key: row[key] for key in row if key != "reward"} for row in rows])
            self._run.copy_manifest(path.parent)
            metrics |= Evaluation(rows).metrics(name)
        return metrics

    def _problem_at(self, position: int) -> Problem:
        with self._reading:  # the stream keeps one epoch's order at a time
            return self._stream[position]

    def _still_in_data(self, mastered: dict[str, int]) -> dict[str, int]:
        """The counts, without those of a resumed run's problems that have since been removed or are graded anew."""
        if self._gone is None:
            problems = itertools.chain.from_iterable(self._dataset.train) if mastered else ()
            self._gone = set(mastered).difference(mastery_key(problem, self._manifest) for problem in problems)
        return {key: count for key, count in mastered.items() if key not in self._gone}

    def _is_retired(self, position: int) -> bool:
        needed, key = self._recipe.data.retire_after, mastery_key(self._problem_at(position), self._manifest)
        return needed is not None and self._mastered.get(key, 0) >= needed

    def _sampling(self, count: int, temperature: float, interrupt: Callable[[], None] = lambda: None) -> Sampling:
        def either() -> None:
            self._interrupt()
            interrupt()

        config, stop_ids = self._recipe.rollout, self._renderer.stop_ids
        return Sampling(count, config.max_new_tokens, temperature, stop_ids, either, stop=tuple(config.stop))

    def _for_training(self, sampling: Sampling) -> Sampling:
        """`sampling` with the recipe's top-p and top-k, and asking for all that the trainer needs of the sampler."""
        config, top_logprobs = self._recipe.rollout, self._recipe.mismatch.top_logprobs
        top_p, top_k = config.top_p, config.most_kept
        return replace(sampling, top_p=top_p, top_k=top_k, returns_kept_sets=bool(top_k), top_logprobs=top_logprobs)

    def _make_batch(self, step: int, positions: list[int]) -> _Batch:
        config, objective = self._recipe.rollout, self._recipe.objective
        with ExitStack() as unfinished:
            sampled, kept = self._fill_batch(step, positions, unfinished)
            self._queue.give_back(positions[len(sampled) :])
            kept = [self._ask_teacher(group, unfinished) for group in kept]
            groups = [self._with_advantages(group, number) for number, group in enumerate(kept)]
        tied = fmean(group.is_tied("reward") for group in kept)
        if tied == 1 and self._teacher is None:
            log.warning(f"Step {step}: every group's rewards are tied, so the rewards teach nothing.")
        seen, rows = ([row for group in some for row in group.rows] for some in (sampled, kept))
        metrics = rollout_metrics(seen, by_source=len(self._dataset.train) > 1)
        metrics["reward/tied_groups"] = tied
        metrics["policy/sampled_entropy"] = _entropy([each for group in sampled for each in group.sequences])
        if config.most_kept:
            metrics["policy/kept_tokens"] = _mean_kept([each for group in sampled for each in group.sequences])
        if self._arch.experts:
            metrics["router/prompt_disagreement"] = fmean(group.disagreement for group in kept)
        if objective.dynamic_sampling_rounds > 1:
            metrics["reward/dropped_groups"] = 1 - len(kept) / len(sampled)
        if config.max_staleness:
            metrics |= staleness_metrics(rows, step - 1)
        return _Batch(groups, rows, metrics, positions[: len(sampled)], [group.rows for group in sampled])

    def _ask_teacher(self, group: _Group, unfinished: ExitStack) -> _Group:
        """Have any teacher start on a group, unless it has. Closing `unfinished` ends its work."""
        if self._teacher is None or group.annotated is not None:
            return group
        annotated = self._teacher.submit(group.sequences)
        unfinished.callback(annotated.cancel)
        return replace(group, annotated=annotated)

    def _with_advantages(self, group: _Group, number: int) -> list[TokenSequence]:
        """A group's sequences as they are trained on. Its rows get their number and advantage too."""
        rewards = group.rewards
        advantages = group_advantages(rewards, [number] * len(rewards), self._recipe.objective.advantage)
        for row, advantage in zip(group.rows, advantages, strict=True):
            row.update(group=number, advantage=advantage)
        sequences = group.sequences if group.annotated is None else group.annotated.result()
        return [
            replace(sequence, group=number, advantage=advantages[episode], reward=rewards[episode])
            for sequence, episode in zip(sequences, group.episodes, strict=True)
        ]

    def _fill_batch(self, step: int, positions: list[int], unfinished: ExitStack) -> tuple[list[_Group], list[_Group]]:
        """The groups that this step uses up, and those of them to train on.

        They differ under dynamic sampling, which adds its further draws to `positions`.
        """
        config, rounds = self._recipe.rollout, self._recipe.objective.dynamic_sampling_rounds
        sampling = self._for_training(self._sampling(config.group_size, config.temperature))
        size, versions = config.prompts_per_step, range(max(0, step - 1 - config.max_staleness), step)
        signal = "reward" if self._recipe.reward.control else "correctness"  # a control must not see correctness
        sampled: list[_Group] = []

        def on_sampled(group: _Group) -> _Group:  # dynamic sampling may yet drop it, and waste the teacher's time
            return self._ask_teacher(group, unfinished) if rounds == 1 else group

        mixed: list[int] = []
        while len(mixed) < size and len(sampled) < rounds * size:
            if sampled:
                likely_needed = math.ceil((size - len(mixed)) * len(sampled) / len(mixed)) if mixed else size
                positions += self._queue.draw(min(likely_needed, size, rounds * size - len(sampled)))
            fresh = positions[len(sampled) :]
            seeded = [(self._problem_at(at), derive_seed(self._recipe.seed, "sample", at)) for at in fresh]
            sampled += self._play_and_grade(seeded, sampling, versions, on_sampled=on_sampled)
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
        self,
        seeded: list[tuple[Problem, int]],
        sampling: Sampling,
        versions: range,
        held_out: str | None = None,
        on_sampled: Callable[[_Group], _Group] = lambda group: group,
    ) -> list[_Group]:
        """A graded group for each problem. Each is graded while the later ones are still being sampled."""
        spoke = monotonic()
        what = f"data.eval.{held_out}" if held_out else f"step {versions.stop}"
        started: dict[int, tuple[_Group, Callable[[], list[Grade]]]] = {}
        for index, episodes in self._runner.play(seeded, sampling, versions):
            group, wait = self._start_grading(episodes, is_held_out=held_out is not None)
            started[index] = on_sampled(group), wait
            if monotonic() > spoke + _QUIET_SECONDS:
                log.info(f"Sampled {len(started):,} of {len(seeded):,} problems for {what}.")
                spoke = monotonic()

        groups, every_grade = [], []
        for index in range(len(seeded)):
            heartbeat.beat()
            sampling.interrupt()
            group, wait = started.pop(index)
            grades = wait()
            groups.append(replace(group, rows=list(map(with_grade, group.rows, grades))))
            every_grade += grades
        require_few_faults(every_grade, self._recipe.reward, what)
        return groups

    def _start_grading(self, episodes: list[Episode], is_held_out: bool) -> tuple[_Group, Callable[[], list[Grade]]]:
        """A group that lacks its grades, and a function that waits for them. Neither keeps the episodes' own arrays."""
        segments = [episode.segments() for episode in episodes]
        decode_prompt = functools.cache(lambda ids: self._renderer.decode_prompt(list(ids)))
        samples = [self._sample(*pair, decode_prompt) for pair in zip(episodes, segments, strict=True)]
        whole = [sample for episode, sample in zip(episodes, samples, strict=True) if not episode.fault]
        wait = self._grader.submit(whole, only_correctness=is_held_out) if whole else list[Grade]
        faults, forfeits = [each.fault for each in episodes], [each.is_forfeit for each in episodes]

        def finish() -> list[Grade]:
            given = iter(wait())
            grades = [Grade(fault=fault) if fault else next(given) for fault in faults]
            lowest = min((grade.correctness for grade in grades if grade.correctness is not None), default=0.0)
            has_control = bool(self._recipe.reward.control) and not is_held_out
            return [
                _lowered(grade, lowest, has_control) if is_forfeit else grade
                for is_forfeit, grade in zip(forfeits, grades, strict=True)
            ]

        rows = [as_row(*part, self._recipe) for part in zip(episodes, segments, samples, strict=True)]
        return _group(rows, [] if is_held_out else segments), finish

    def _sample(
        self, episode: Episode, segments: list[Segment], decode_prompt: Callable[[tuple[int, ...]], str]
    ) -> Sample:
        """An episode as rewards get it: all its turns in order, and the text of the segment that has the last."""
        turns = [message for turn in episode.turns for message in turn.messages]
        prompt_ids, ids, response = episode.prompt_ids, list[int](), ""
        if last := episode.last_of(segments):
            prompt_ids, ids = last.prompt_ids, last.ids
            response = turns[-1]["content"] if len(last.turns) == 1 else self._renderer.decode_response(ids)
        return Sample(
            episode.problem,
            response,
            turns,
            ids,
            episode.seed,
            openings=tuple(turn.opening for turn in episode.turns),
            prompt_text=decode_prompt(tuple(prompt_ids)),
            prompt_ids=prompt_ids,
            is_truncated=episode.is_truncated,
            score=episode.score,
        )


def _group(rows: list[Row], segments: list[list[Segment]]) -> _Group:
    """The group with these rows, and with a sequence for each segment of each episode."""
    sequences, disagreement = share_prefixes(
        [
            TokenSequence(
                segment.prompt_ids,
                segment.ids,
                sampler_logprobs=segment.logprobs,
                routes=segment.routes(),
                response_mask=None if segment.is_sampled.all() else segment.is_sampled,
                is_segment=number > 0,
                **segment.candidates(),
            )
            for of_episode in segments
            for number, segment in enumerate(of_episode)
        ]
    )
    episodes = [episode for episode, of_episode in enumerate(segments) for _ in of_episode]
    return _Group(rows, sequences, episodes, disagreement)


def _entropy(sequences: list[TokenSequence]) -> float:
    """The sampler's entropy, as estimated by the mean of its tokens' log-probs."""
    logprobs = [each.sampler_logprobs for each in sequences if each.sampler_logprobs is not None]
    return -sum(float(each.sum(dtype=np.float64)) for each in logprobs) / sum(map(len, logprobs))


def _mean_kept(sequences: list[TokenSequence]) -> float:
    """The mean size of a kept set."""
    sets = [each.kept_sets for each in sequences if each.kept_sets is not None]
    return sum(len(each.ids) for each in sets) / sum(len(each.sizes) for each in sets)


def _lowered(grade: Grade, lowest: float, has_control: bool) -> Grade:
    """A forfeited episode's grade, whose 0 is lowered to its group's worst. Under a ±1 reward, 0 would be a prize."""
    if grade.reward is None:
        return grade
    return replace(grade, correctness=lowest, reward=grade.reward if has_control else grade.reward + lowest)
