"""From problems to graded sequences, with their records in the run directory."""

import logging
import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from moerl.config.schema import Recipe
from moerl.data.batch import Sequence
from moerl.data.problem import Problem
from moerl.data.readers import Dataset
from moerl.data.rendering import Renderer
from moerl.data.stream import Stream
from moerl.errors import SamplerError
from moerl.models.architecture import Architecture
from moerl.objectives.advantages import group_advantages, overlong_penalty
from moerl.rewards.grader import load_grader
from moerl.rollout.engine import Completion, Engine, Prompt, Sampling
from moerl.routing.routes import checked_routes, share_prompt_routes
from moerl.runs import files
from moerl.runs.directory import Progress, RunDirectory
from moerl.seeds import derive_seed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollouts:
    groups: list[list[Sequence]]
    metrics: dict[str, float]
    progress: Progress
    """Where the run stands once these have been trained on."""


@dataclass(frozen=True)
class ProbeSample:
    sequences: list[Sequence]
    policy_version: int


@dataclass(frozen=True)
class _GradedGroup:
    prompt_ids: list[int]
    completions: list[Completion]
    rows: list[dict[str, Any]]

    def is_tied(self, field: str) -> bool:
        return len({row[field] for row in self.rows}) == 1


class Collector:
    def __init__(
        self, recipe: Recipe, arch: Architecture, dataset: Dataset, renderer: Renderer, engine: Engine
    ) -> None:
        self._recipe, self._arch, self._renderer, self._engine = recipe, arch, renderer, engine
        self._held_out = dataset.held_out
        self._stream = Stream(dataset.train, recipe.seed)
        held_out = [problem for problems in dataset.held_out.values() for problem in problems]
        self._probe_stream = Stream(held_out or dataset.train, derive_seed(recipe.seed, "probe"))
        self._grader = load_grader(recipe.reward)
        self._run = RunDirectory(recipe.run_dir)

    def collect(self, progress: Progress) -> Rollouts:
        """The batch for the step after `progress`."""
        step, objective = progress.step + 1, self._recipe.objective
        sampled, kept = self._fill_batch(progress)
        for row in (row for group in sampled for row in group.rows):
            row["reward"] = row["correctness"]
            if objective.overlong_buffer:
                length, limit = len(row["response_ids"]), self._recipe.rollout.max_new_tokens
                row["overlong_penalty"] = overlong_penalty(length, limit, objective.overlong_buffer)
                row["reward"] -= row["overlong_penalty"]
        for number, group in enumerate(kept):
            rewards = [row["reward"] for row in group.rows]
            advantages = group_advantages(rewards, [number] * len(rewards), objective.advantage)
            for row, advantage in zip(group.rows, advantages, strict=True):
                row.update(group=number, advantage=advantage)
        files.write_jsonl(self._run.rollouts(step), [row for group in kept for row in group.rows])

        groups, disagreements = zip(*map(self._sequences, kept), strict=True)
        tied = fmean(group.is_tied("reward") for group in kept)
        if tied == 1:
            log.warning(f"Step {step}: every group's rewards are tied, so the rewards teach nothing.")
        rows = [row for group in sampled for row in group.rows]
        metrics = {
            "reward/mean": fmean(row["reward"] for row in rows),
            "reward/correctness": fmean(row["correctness"] for row in rows),
            "reward/tied_groups": tied,
            "response/length": fmean(len(row["response_ids"]) for row in rows),
            "response/truncated": fmean(row["finish"] == "length" for row in rows),
            "router/prompt_disagreement": fmean(disagreements),
        }
        if objective.overlong_buffer:
            metrics["reward/overlong_penalty"] = fmean(row["overlong_penalty"] for row in rows)
        if objective.dynamic_sampling_rounds > 1:
            metrics["reward/dropped_groups"] = 1 - len(kept) / len(sampled)
        after = replace(progress, step=step, problems_issued=progress.problems_issued + len(sampled))
        return Rollouts(list(groups), metrics, after)

    def probe(self, responses: int, max_new_tokens: int) -> ProbeSample:
        """Ungraded responses, always to the same problems: held-out ones if there are any."""
        config, seed = self._recipe.rollout, derive_seed(self._recipe.seed, "probe")
        problems = [self._probe_stream[index] for index in range(responses)]
        prompts = [Prompt(self._renderer.encode_prompt(problem), seed + i) for i, problem in enumerate(problems)]
        sampling = Sampling(1, min(max_new_tokens, config.max_new_tokens), config.temperature, self._renderer.stop_ids)
        completions = [completion for (completion,) in self._engine.generate(prompts, sampling)]
        sequences = [
            Sequence(prompt.ids, each.ids, 0.0, each.logprobs, self._checked_routes(prompt.ids, each))
            for prompt, each in zip(prompts, completions, strict=True)
        ]
        return ProbeSample(sequences, min(each.policy_version for each in completions))

    def evaluate(self, step: int) -> dict[str, float]:
        greedy = Sampling(1, self._recipe.rollout.max_new_tokens, 0.0, self._renderer.stop_ids)
        metrics = {}
        for name, problems in self._held_out.items():
            graded = self._sample_and_grade([(problem, 0) for problem in problems], greedy, version=step)
            rows = [group.rows[0] for group in graded]
            path = self._run.evaluation(name, step)
            files.write_jsonl(path, rows)
            self._run.copy_manifest(path.parent)
            metrics[f"eval/{name}/accuracy"] = fmean(row["correctness"] for row in rows)
            metrics[f"eval/{name}/truncated"] = fmean(row["finish"] == "length" for row in rows)
        return metrics

    def _fill_batch(self, progress: Progress) -> tuple[list[_GradedGroup], list[_GradedGroup]]:
        """The groups that this step uses up, and those of them to train on. They differ under dynamic sampling."""
        config, rounds = self._recipe.rollout, self._recipe.objective.dynamic_sampling_rounds
        sampling = Sampling(config.group_size, config.max_new_tokens, config.temperature, self._renderer.stop_ids)
        size = config.prompts_per_step
        sampled: list[_GradedGroup] = []
        mixed: list[int] = []
        while len(mixed) < size and len(sampled) < rounds * size:
            likely_needed = math.ceil((size - len(mixed)) * len(sampled) / len(mixed)) if mixed else size
            first = progress.problems_issued + len(sampled)
            positions = range(first, first + min(likely_needed, size, rounds * size - len(sampled)))
            seeded = [(self._stream[at], derive_seed(self._recipe.seed, "sample", at)) for at in positions]
            sampled += self._sample_and_grade(seeded, sampling, version=progress.step)
            mixed = [index for index, group in enumerate(sampled) if not group.is_tied("correctness")]
        if len(mixed) >= size:  # problems past the last one needed are left for the next step
            return sampled[: mixed[size - 1] + 1], [sampled[index] for index in mixed[:size]]
        if rounds > 1:
            log.warning(
                f"Step {progress.step + 1}: only {len(mixed)} of {len(sampled)} groups differ in correctness, so tied "
                "ones fill the batch. Raise objective.dynamic_sampling_rounds, or match the problems to the model."
            )
        tied = sorted(set(range(len(sampled))) - set(mixed))
        return sampled, [sampled[index] for index in sorted(mixed + tied[: size - len(mixed)])]

    def _sample_and_grade(
        self, seeded: list[tuple[Problem, int]], sampling: Sampling, version: int
    ) -> list[_GradedGroup]:
        prompts = [Prompt(self._renderer.encode_prompt(problem), seed) for problem, seed in seeded]
        groups = self._engine.generate(prompts, sampling)
        if stale := {completion.policy_version for group in groups for completion in group} - {version}:
            raise SamplerError(f"The sampler used the weights of step {min(stale)}, not those of step {version}.")
        return [
            _GradedGroup(prompt.ids, group, self._grade(problem, prompt.ids, group))
            for (problem, _), prompt, group in zip(seeded, prompts, groups, strict=True)
        ]

    def _grade(self, problem: Problem, prompt_ids: list[int], group: list[Completion]) -> list[dict[str, Any]]:
        prompt = self._renderer.decode_prompt(prompt_ids)
        responses = [self._renderer.decode_response(completion.ids) for completion in group]
        return [
            {
                "problem_id": problem.id,
                "prompt": prompt,
                "response": response,
                "answer": problem.answer,
                "correctness": self._grader.correctness(problem, response),
                "finish": completion.finish,
                "policy_version": completion.policy_version,
                "prompt_ids": prompt_ids,
                "response_ids": completion.ids,
            }
            for completion, response in zip(group, responses, strict=True)
        ]

    def _checked_routes(self, prompt_ids: list[int], completion: Completion) -> np.ndarray:
        arch, tokens = self._arch, len(prompt_ids) + len(completion.ids) - 1
        return checked_routes(completion.routes, (tokens, arch.layers, arch.top_k), arch.experts)

    def _sequences(self, group: _GradedGroup) -> tuple[list[Sequence], float]:
        checked = [self._checked_routes(group.prompt_ids, each) for each in group.completions]
        routes, disagreement = share_prompt_routes(checked, len(group.prompt_ids))
        sequences = [
            Sequence(group.prompt_ids, each.ids, row["advantage"], each.logprobs, own, row["group"], row["reward"])
            for each, row, own in zip(group.completions, group.rows, routes, strict=True)
        ]
        return sequences, disagreement
