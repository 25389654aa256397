"""Episodes: playing them, and turning them into rows of the run directory and those into metrics.

An episode is one turn of the model's, or several with an environment's between them.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from moerl import heartbeat
from moerl.analysis.evaluation import row_accuracy
from moerl.config.schema import Recipe
from moerl.config.task import TOOLS
from moerl.data.problem import Messages, Problem
from moerl.data.rendering import Renderer
from moerl.data.replies import has_open_reasoning, with_opening, without_reasoning
from moerl.environments import INSTRUCTIONS, EnvironmentRunner, Turn
from moerl.errors import SamplerError
from moerl.inference.engine import Completion, Engine, Prompt, Sampling, ServerAffinity
from moerl.isolation.pool import Fault, WorkerPool
from moerl.models.architecture import Architecture
from moerl.rewards.grader import Grade
from moerl.routing import checked_routes
from moerl.runtime.seeds import derive_seed

Row = dict[str, Any]


def open_renderer(model_folder: Path, recipe: Recipe, today: datetime) -> Renderer:
    """The renderer of a recipe's prompts, with its built-in environment's instructions."""
    instructions = INSTRUCTIONS.get(recipe.environment.name or "")
    return Renderer(model_folder, recipe.data, today, instructions, recipe.model.trust_tokenizer_code)


@dataclass
class Episode:
    """One attempt at a problem, as it grows turn by turn."""

    problem: Problem
    prompt_ids: list[int]
    seed: int
    affinity: ServerAffinity
    openings: list[str]
    """For each of the model's turns, the text before it that had opened its reasoning, if any had."""
    ids: list[int] = field(default_factory=list)
    """All that follows the prompt. It ends with a sampled token, and no token changes once it has been read."""
    is_sampled: list[bool] = field(default_factory=list)
    logprobs: list[np.ndarray] = field(default_factory=list)
    """One array for each of the model's turns, as in `versions` and `routes`."""
    versions: list[np.ndarray] = field(default_factory=list)
    routes: list[np.ndarray] = field(default_factory=list)
    turns: Messages = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)
    finish: str = "stop"
    is_over: bool = False
    fault: str | None = None

    def drop_stop_token(self) -> None:
        """Remove the last token. Nothing has read it yet, so it has no route."""
        del self.ids[-1], self.is_sampled[-1]
        self.logprobs[-1], self.versions[-1] = self.logprobs[-1][:-1], self.versions[-1][:-1]


class EpisodeRunner:
    """The loop that alternates between the sampler and the environment until each episode is over."""

    def __init__(
        self, recipe: Recipe, arch: Architecture, renderer: Renderer, engine: Engine, pool: WorkerPool
    ) -> None:
        self._config, self._arch, self._renderer = recipe.environment, arch, renderer
        self._engine, self._pool = engine, pool
        self._environment = partial(EnvironmentRunner, recipe.environment, recipe.sandbox)

    def play(
        self, seeded: list[tuple[Problem, int]], sampling: Sampling, versions: range
    ) -> Iterator[tuple[int, list[Episode]]]:
        """Each problem's index and group, as soon as that is over. The environment works while others are sampled.

        A token from weights outside `versions` is an error.
        """
        encoded = self._renderer.encode_prompts([problem for problem, _ in seeded])
        firsts = [Prompt(ids, seed) for (_, seed), ids in zip(seeded, encoded, strict=True)]
        groups = {
            index: self._begin(problem, first, sampling.count)
            for index, ((problem, _), first) in enumerate(zip(seeded, firsts, strict=True))
        }
        requests = [(index, group, firsts[index]) for index, group in groups.items()]
        while requests:
            waiting: list[tuple[int, Episode, Future[list[Any]]]] = []
            for position, completions in self._engine.stream([prompt for *_, prompt in requests], sampling):
                index, episodes, _ = requests[position]
                for episode, completion in zip(episodes, completions, strict=True):
                    if turn := self._add_reply(episode, completion, versions):
                        waiting.append((index, episode, self._pool.submit(self._environment, [turn])))
                yield from _if_over(groups, index)

            requests = []
            for index, episode, output in sorted(waiting, key=lambda item: item[1].seed):  # not as they finished
                heartbeat.beat()
                sampling.interrupt()
                if prompt := self._add_output(episode, output.result()[0], sampling.max_new_tokens):
                    requests.append((index, [episode], prompt))
                yield from _if_over(groups, index)
            sampling = replace(sampling, count=1)

    def _begin(self, problem: Problem, first: Prompt, count: int) -> list[Episode]:
        opening = self._renderer.opening(problem)
        return [Episode(problem, first.ids, first.seed + member, first.affinity, [opening]) for member in range(count)]

    def _add_reply(self, episode: Episode, completion: Completion, versions: range) -> Turn | None:
        """Append the model's turn. Returns what to ask the environment, unless the episode is over."""
        if wrong := set(completion.versions.tolist()).difference(versions):
            allowed = f"step {versions[0]}" if len(versions) == 1 else f"steps {versions[0]} to {versions[-1]}"
            raise SamplerError(f"The sampler used the weights of step {min(wrong)}, not those of {allowed}.")
        episode.versions.append(completion.versions)
        episode.ids += completion.ids
        episode.is_sampled += [True] * len(completion.ids)
        episode.logprobs.append(completion.logprobs)
        # Earlier tokens keep the routes that their own log-probs came from, even if the sampler computed them again.
        routes = routes_of(completion, len(episode.prompt_ids) + len(episode.ids), self._arch)
        episode.routes.append(routes[sum(map(len, episode.routes)) :])
        episode.turns.append({"role": "assistant", "content": self._renderer.decode_response(completion.ids)})
        episode.finish = completion.finish
        is_last = self._config.name is None or len(episode.logprobs) == self._config.max_turns
        episode.is_over = is_last or completion.finish == "length"
        if episode.is_over:
            return None
        reply, problem = self._renderer.decode_response(completion.ids, keep_special=True), episode.problem
        if self._config.name in TOOLS:  # a call inside reasoning is only a draft
            whole = with_opening(episode.openings[-1], episode.turns[-1]["content"])
            reply = "" if has_open_reasoning(whole) else without_reasoning(whole)
        return Turn(reply, problem.messages + episode.turns, problem.answer, problem.row, episode.state)

    def _add_output(self, episode: Episode, result: Any, max_tokens: int) -> Prompt | None:
        """Append the environment's turn. Returns the prompt of the next one, unless the episode is over."""
        episode.is_over = True
        if isinstance(result, Fault):
            episode.fault = f"the environment {self._config.name} failed on {episode.problem.id}: {result.cause}"
            return None
        output, episode.state = result
        if output is None:
            return None
        ids = self._renderer.encode_output(episode.problem, output, self._config)
        # The model may have stopped on another token than the one with which the template ends such a turn.
        has_template = self._renderer.template is not None
        kept = len(episode.ids) - 1 if has_template else len(episode.ids)
        if (room := max_tokens - kept - len(ids)) < 1:
            episode.finish = "length"
            return None
        if has_template and ids[0] == episode.ids[-1]:
            ids = ids[1:]
        elif has_template:
            episode.drop_stop_token()
        episode.is_over = False
        episode.ids += ids
        episode.is_sampled += [False] * len(ids)
        episode.turns.append({"role": self._config.role, "content": output})
        episode.openings.append(self._renderer.opening(episode.problem, episode.turns))
        seed = derive_seed(episode.seed, "turn", len(episode.turns))
        return Prompt(episode.prompt_ids + episode.ids, seed, room, episode.affinity)


def routes_of(completion: Completion, tokens: int, arch: Architecture) -> np.ndarray:
    """A completion's checked routes. `tokens` counts the prompt's too."""
    shape = (tokens - 1, arch.moe_layers, arch.top_k)
    routes = np.zeros((tokens - 1, 0, 0), np.uint8) if completion.routes is None else completion.routes
    return checked_routes(routes, shape, arch.experts)


def _if_over(groups: dict[int, list[Episode]], index: int) -> Iterator[tuple[int, list[Episode]]]:
    if all(episode.is_over for episode in groups[index]):
        yield index, groups[index]


def as_row(episode: Episode, prompt: str, response: str, grade: Grade, recipe: Recipe) -> Row:
    """A graded episode as a row of the run's rollouts."""
    versions = [version for turn in episode.versions for version in turn.tolist()]
    row = {
        "problem_id": episode.problem.id,
        "prompt": prompt,
        "response": response,
        "answer": None if episode.problem.answer is None else str(episode.problem.answer),
        **grade.as_fields(),
        "finish": episode.finish,
        "policy_version": min(versions),
        "prompt_ids": episode.prompt_ids,
        "response_ids": episode.ids,
    }
    if recipe.rollout.max_staleness:
        row["token_versions"] = [[version, len(list(tokens))] for version, tokens in itertools.groupby(versions)]
    if recipe.environment.name:
        mask = list(map(int, episode.is_sampled))
        row |= {"response_mask": mask, "turns": len(episode.logprobs), "tool_calls": len(episode.turns) // 2}
    return row


def rollout_metrics(rows: list[Row], by_source: bool) -> dict[str, float]:
    """The means over a step's rows. A response with a fault counts in no reward but the share of faults."""
    values = defaultdict[str, list[float]](list)
    for row in rows:
        length = sum(row["response_mask"]) if "turns" in row else len(row["response_ids"])
        values["reward/faults"].append("fault" in row)
        values["response/length"].append(length)
        if (accuracy := row_accuracy(row)) is not None:
            values["reward/accuracy"].append(accuracy)
            values["response/length_right" if accuracy == 1 else "response/length_wrong"].append(length)
        values["response/truncated"].append(row["finish"] == "length")
        for key, metric in (
            ("reward", "reward/mean"),
            ("correctness", "reward/correctness"),
            ("extracted", "reward/extracted"),
            ("overlong_penalty", "reward/overlong_penalty"),
            ("turns", "response/turns"),
            ("tool_calls", "response/tool_calls"),
        ):
            if row.get(key) is not None:
                values[metric].append(row[key])
        for name, value in row.get("auxiliary", {}).items():
            values[f"reward/auxiliary/{name}"].append(value)
        for name, value in row.get("extras", {}).items():
            values[f"reward/extra/{name}"].append(value)
        if by_source and "fault" not in row:
            values[f"reward/source/{row['problem_id'].rpartition(':')[0]}"].append(row["correctness"])
    if values.get("reward/accuracy") == values.get("reward/correctness"):
        values.pop("reward/accuracy", None)
    return {name: fmean(column) for name, column in values.items()}


def staleness_metrics(rows: list[Row], version: int) -> dict[str, float]:
    """How far the tokens' weights lag `version`, which trains on them."""
    runs = [run for row in rows for run in row["token_versions"]]
    lags, tokens = [version - sampled_by for sampled_by, _ in runs], [count for _, count in runs]
    return {"staleness/mean": fmean(lags, tokens), "staleness/max": max(lags)}
