"""From problems to graded sequences, with their records in the run directory."""

import logging
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from moerl.config.schema import Recipe
from moerl.data.batch import Sequence
from moerl.data.problem import Problem
from moerl.data.readers import Dataset
from moerl.data.rendering import Renderer
from moerl.data.stream import Stream
from moerl.errors import SamplerError
from moerl.models.architecture import Architecture
from moerl.objectives.advantages import zscore_advantages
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
class _GradedGroup:
    prompt_ids: list[int]
    completions: list[Completion]
    rows: list[dict[str, Any]]


class Collector:
    def __init__(
        self, recipe: Recipe, arch: Architecture, dataset: Dataset, renderer: Renderer, engine: Engine
    ) -> None:
        self._recipe, self._arch, self._renderer, self._engine = recipe, arch, renderer, engine
        self._held_out = dataset.held_out
        self._stream = Stream(dataset.train, recipe.seed)
        self._grader = load_grader(recipe.reward)
        self._run = RunDirectory(recipe.run_dir)

    def collect(self, progress: Progress) -> Rollouts:
        """The batch for the step after `progress`."""
        config = self._recipe.rollout
        after = Progress(progress.step + 1, progress.problems_issued + config.prompts_per_step)
        positions = range(progress.problems_issued, after.problems_issued)
        graded = self._sample_and_grade(
            [(self._stream[position], derive_seed(self._recipe.seed, "sample", position)) for position in positions],
            Sampling(config.group_size, config.max_new_tokens, config.temperature, self._renderer.stop_ids),
            version=progress.step,
        )
        rows = [row for group in graded for row in group.rows]
        for number, group in enumerate(graded):
            for row in group.rows:
                row.update(group=number, reward=row["correctness"])
        advantages = zscore_advantages([row["reward"] for row in rows], [row["group"] for row in rows])
        for row, advantage in zip(rows, advantages, strict=True):
            row["advantage"] = advantage
        files.write_jsonl(self._run.rollouts(after.step), rows)

        groups, disagreements = zip(*map(self._sequences, graded), strict=True)
        tied = fmean(len({row["reward"] for row in group.rows}) == 1 for group in graded)
        if tied == 1:
            log.warning(f"Step {after.step}: every group's rewards are tied, so the step has no gradient.")
        metrics = {
            "reward/mean": fmean(row["reward"] for row in rows),
            "reward/correctness": fmean(row["correctness"] for row in rows),
            "reward/tied_groups": tied,
            "response/length": fmean(len(row["response_ids"]) for row in rows),
            "response/truncated": fmean(row["finish"] == "length" for row in rows),
            "router/prompt_disagreement": fmean(disagreements),
        }
        return Rollouts(list(groups), metrics, after)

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

    def _sequences(self, group: _GradedGroup) -> tuple[list[Sequence], float]:
        arch, prompt_length = self._arch, len(group.prompt_ids)
        checked = [
            checked_routes(each.routes, (prompt_length + len(each.ids) - 1, arch.layers, arch.top_k), arch.experts)
            for each in group.completions
        ]
        routes, disagreement = share_prompt_routes(checked, prompt_length)
        sequences = [
            Sequence(group.prompt_ids, completion.ids, row["advantage"], completion.logprobs, own_routes)
            for completion, row, own_routes in zip(group.completions, group.rows, routes, strict=True)
        ]
        return sequences, disagreement
