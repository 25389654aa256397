"""The grader, which scores groups of responses in worker processes and combines the scores into rewards.

A response's reward is its correctness, plus the weighted and gated auxiliary rewards, minus the overlong penalty.
"""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from moerl.analysis.evaluation import accuracy_of
from moerl.config.schema import Recipe
from moerl.config.task import Auxiliary, RewardConfig, Source
from moerl.config.user_code import file_of, how_to_name, is_user_function
from moerl.data.generated import task_reward
from moerl.data.problem import Problem
from moerl.errors import GradingError, InputError
from moerl.isolation.coroutines import AsyncService, Clock
from moerl.isolation.pool import WorkerPool
from moerl.isolation.process import Fault
from moerl.rewards import built_in
from moerl.rewards.sample import Needs, Sample, Score
from moerl.rewards.user_function import UserFunction, load_async
from moerl.runtime.background import on_loop
from moerl.runtime.seeds import derive_seed

log = logging.getLogger(__name__)

_CORRECTNESS = "reward.correctness"
# Gated terms never take away more than this, so a right answer still outranks a wrong one.
_GATED_FLOOR = -0.5


@dataclass(frozen=True)
class Grade:
    """The result of grading one response. After a fault its scores are None, never 0."""

    correctness: float | None = None
    reward: float | None = None
    extracted: bool | None = None
    auxiliary: dict[str, float] = field(default_factory=dict)
    """Each auxiliary reward's score, before its weight and gate."""
    overlong_penalty: float | None = None
    fault: str | None = None
    """Why the response could not be graded, if it could not."""
    extras: dict[str, float] = field(default_factory=dict)
    """The other numbers that users' functions returned. An auxiliary reward's are named `REWARD/KEY`."""

    @property
    def accuracy(self) -> float | None:
        """How right the response is, from 0 to 1, whatever the reward's range."""
        return None if self.correctness is None else accuracy_of(self.correctness, self.extras)

    def as_fields(self) -> dict[str, Any]:
        """Return the grade as fields of a JSON row. Empty ones are left out, except `correctness` and `reward`."""
        present = {name: value for name, value in vars(self).items() if value not in (None, {})}
        return {"correctness": self.correctness, "reward": self.reward} | present


class Grader:
    """Runs a recipe's correctness and auxiliary rewards in a worker pool, and gives each response a `Grade`."""

    def __init__(self, recipe: Recipe, pool: WorkerPool) -> None:
        self._recipe, self._pool = recipe, pool
        self._has_warned_of_floor = False
        self._full_marks: dict[str, set[float]] = defaultdict(set)
        self._needs = cache(self._describe)
        self._auxiliaries: dict[str, partial[Any]] = {}
        self._room = cache(lambda *_: asyncio.Semaphore(recipe.environment.max_concurrent))  # for each async reward
        for name, auxiliary in recipe.reward.auxiliary.items():
            if auxiliary.function:
                self._auxiliaries[name] = partial(UserFunction, f"reward.auxiliary.{name}", auxiliary.function)
            else:
                max_tokens = recipe.rollout.max_new_tokens
                self._auxiliaries[name] = partial(built_in.load_auxiliary, name, auxiliary.pattern, max_tokens)
        if recipe.reward.control == "format":
            self._auxiliaries.setdefault("format", partial(built_in.load_auxiliary, "format", None, 1))

    def needs(self, reward: str) -> Needs:
        """Return what `reward` and the auxiliary rewards need together. This loads them, and refuses unusable ones."""
        declared = [self._needs(reward, None), *(self._needs(None, name) for name in self._auxiliaries)]
        token_ids = any(needs.token_ids for needs in declared) or self._recipe.objective.overlong_buffer > 0
        return Needs(answer=any(needs.answer for needs in declared), token_ids=token_ids)

    def code_files(self, rewards: list[str]) -> list[Path]:
        """Return the reward code whose hash goes into the manifest: this package's files and the user's."""
        names = [*rewards, *(auxiliary.function or "" for auxiliary in self._recipe.reward.auxiliary.values())]
        user_files = dict.fromkeys(file_of(name) for name in names if is_user_function(name))
        return [*sorted(Path(__file__).parent.rglob("*.py")), *user_files]

    def submit(self, group: list[Sample], only_correctness: bool = False) -> Callable[[], list[Grade]]:
        """Start grading responses to one problem. Call the result to wait for their grades."""
        correctness = self._start_correctness(group)
        auxiliaries = {} if only_correctness else {name: self._start(None, name, group) for name in self._auxiliaries}

        def grades() -> list[Grade]:
            scores = {_CORRECTNESS: correctness()} | {name: wait() for name, wait in auxiliaries.items()}
            by_sample = [{name: results[index] for name, results in scores.items()} for index in range(len(group))]
            return [self._grade(*pair, only_correctness) for pair in zip(group, by_sample, strict=True)]

        return grades

    def _service(self, reward: str | None, auxiliary: str | None) -> partial[Any]:
        """Return what a worker calls to load the correctness reward `reward`, or if that is None, `auxiliary`."""
        if reward is None:
            return self._auxiliaries[auxiliary or ""]
        if reward in built_in.CORRECTNESS:
            return partial(built_in.load_correctness, reward, self._recipe.sandbox)
        if not is_user_function(reward):
            raise InputError(f"There is no reward '{reward}'. Use math, exact, f1, code or {how_to_name(reward)}.")
        return partial(UserFunction, _CORRECTNESS, reward)

    def _describe(self, reward: str | None, auxiliary: str | None) -> Needs:
        """Load one reward in a worker, and return what it needs."""
        if reward == "code":
            self._recipe.require_time_for_sandbox()
        return self._pool.describe(self._service(reward, auxiliary))

    def _start_correctness(self, group: list[Sample]) -> Callable[[], list[Any]]:
        """Start the correctness reward on the responses that their agent has not scored."""
        unscored = [sample for sample in group if sample.score is None]
        wait = self._start(group[0].problem.reward, None, unscored) if unscored else list

        def scores() -> list[Score | Fault]:
            graded = iter(wait())
            return [next(graded) if sample.score is None else sample.score for sample in group]

        return scores

    def _start(self, reward: str | None, auxiliary: str | None, group: list[Sample]) -> Callable[[], list[Any]]:
        """Start one reward on a group. Call the result to wait for a `Score` or a `Fault` for each response."""
        service, needs, problem = self._service(reward, auxiliary), self._needs(reward, auxiliary), group[0].problem
        if needs.answer and _agent_of(problem) and built_in.lacks_answer(problem):  # other rows were checked as read
            cause = "it needs a gold answer, and the row has none"
            if reward is not None:
                cause = f"the agent returned None, so this reward was asked, but {cause}. Return a score from the agent"
            return lambda: [Fault(cause)] * len(group)
        as_one_call, one_call_each = len(group) > 1 and needs.whole_group, [[sample] for sample in group]
        if needs.is_async:
            room = self._room(reward, auxiliary)
            calls = [group] if as_one_call else one_call_each
            return on_loop(self._score_async(partial(load_async, *service.args), room, calls)).result
        future = self._pool.submit(service, [group] if as_one_call else one_call_each)

        def scores() -> list[Score | Fault]:
            results = future.result()
            if as_one_call and isinstance(results[0], Fault):  # find out which responses are the cause
                results = self._pool.submit(service, one_call_each).result()
            flat: list[Score | Fault] = []
            for result in results:
                flat += [result] if isinstance(result, Fault) else result
            return flat

        return scores

    async def _score_async(
        self, service: AsyncService, room: asyncio.Semaphore, calls: list[list[Sample]]
    ) -> list[Any]:
        """Make all these calls of an async reward at once, as far as there is room, and join their results."""

        async def score(samples: list[Sample]) -> list[Any]:
            async with room:
                result = await self._pool.coroutines.run(service, lambda: samples, Clock(self._pool.seconds))
            if isinstance(result, Fault) and len(samples) > 1:  # find out which responses are the cause
                return await self._score_async(service, room, [[sample] for sample in samples])
            return [result] if isinstance(result, Fault) else result

        return [result for results in await asyncio.gather(*map(score, calls)) for result in results]

    def _warn_if_full_marks_differ(self, reward: str, score: float) -> None:
        """Warn, once for each reward, when it has given two different scores that both count as right."""
        seen = self._full_marks[reward]
        if len(seen) < 2 and score not in seen:
            seen.add(score)
            if len(seen) == 2:
                log.warning(
                    f"{reward} gave scores of {min(seen):g} and {max(seen):g}, and accuracy counts both as right. "
                    "If it should not, return {'score': ..., 'acc': ...} with `acc` from 0 to 1."
                )

    def _grade(self, sample: Sample, scores: dict[str, Any], only_correctness: bool) -> Grade:
        """Combine one response's scores, by the name of their reward, into its grade."""
        for name, score in scores.items():
            if isinstance(score, Fault):
                label = sample.problem.reward if name == _CORRECTNESS else f"reward.auxiliary.{name}"
                return Grade(fault=f"{label} failed on {sample.problem.id}: {score.cause}")
        correctness, extracted, extras = scores.pop(_CORRECTNESS)
        extras = (extras or {}) | {
            f"{name}/{key}": value for name, score in scores.items() for key, value in (score.extras or {}).items()
        }
        if correctness >= 1 and accuracy_of(0, extras) != accuracy_of(1, extras):  # the reward returned no `acc`
            scorer = sample.problem.reward if sample.score is None else _agent_of(sample.problem) or "The environment"
            self._warn_if_full_marks_differ(scorer, correctness)
        if only_correctness:
            return Grade(correctness, correctness, extracted, extras=extras)

        recipe, values = self._recipe, {name: score.value for name, score in scores.items()}
        gated, ungated = _sum_auxiliaries(accuracy_of(correctness, extras), values, recipe.reward.auxiliary)
        if gated < _GATED_FLOOR and not self._has_warned_of_floor:
            self._has_warned_of_floor = True
            log.warning(
                f"The gated auxiliary rewards came to {gated:.3g} on {sample.problem.id}. They count as no less than "
                f"{_GATED_FLOOR}, or a wrong answer would outrank a right one. Lower their weights."
            )
        reward = correctness + max(gated, _GATED_FLOOR) + ungated
        if recipe.reward.control == "format":
            reward = values["format"]
        elif recipe.reward.control == "random":
            reward = float(derive_seed(sample.seed, "control") % 2)
        if not recipe.objective.overlong_buffer:
            return Grade(correctness, reward, extracted, values, extras=extras)
        penalty = overlong_penalty(len(sample.ids), recipe.rollout.max_new_tokens, recipe.objective.overlong_buffer)
        return Grade(correctness, reward - penalty, extracted, values, penalty, extras=extras)


def open_pool(config: RewardConfig) -> WorkerPool:
    """Create the pool of worker processes that run rewards and environments."""
    return WorkerPool(config.worker_count, config.timeout)


def reward_of(source: Source, config: RewardConfig) -> str:
    """Return the name of a source's correctness reward: its own, its generated task's, or else the recipe's."""
    return source.reward or task_reward(source.path) or config.correctness


def require_few_faults(grades: Sequence[Grade], config: RewardConfig, what: str) -> None:
    """Warn of responses that could not be graded. Raise if all failed, or more than `reward.max_fault_rate`."""
    if not (faults := [grade.fault for grade in grades if grade.fault]):
        return
    count = f"{len(faults)} of {len(grades)} responses in {what} could not be graded"
    if len(faults) == len(grades) or len(faults) > math.ceil(config.max_fault_rate * len(grades)):
        raise GradingError(f"{count}, which is more than reward.max_fault_rate allows. The first: {faults[0]}")
    log.warning(f"{count}, and are left out. The first: {faults[0]}")


def overlong_penalty(length: int, max_length: int, buffer_share: float) -> float:
    """Return DAPO's soft penalty: from 0, where the last `buffer_share` of `max_length` begins, to 1 at its end."""
    buffer = buffer_share * max_length
    return min(1.0, max(0.0, 1 - (max_length - length) / buffer)) if buffer else 0.0


def _agent_of(problem: Problem) -> str | None:
    return problem.environment.agent if problem.environment else None


def _sum_auxiliaries(accuracy: float, values: dict[str, float], terms: dict[str, Auxiliary]) -> tuple[float, float]:
    """Return the weighted sum of the gated auxiliary rewards, and that of the ungated ones."""
    gates = {"hard": float(accuracy == 1), "smooth": accuracy / (1 + math.exp(-accuracy)), "none": 0.0}
    gated = sum(gates[term.gate] * term.weight * values[name] for name, term in terms.items())
    ungated = sum(term.weight * values[name] for name, term in terms.items() if term.gate == "none")
    return gated, ungated
