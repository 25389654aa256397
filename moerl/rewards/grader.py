"""Grading groups of responses in worker processes."""

import functools
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from moerl.analysis.evaluation import accuracy_of
from moerl.config.schema import Recipe
from moerl.config.task import Auxiliary, RewardConfig, Source
from moerl.config.user_code import file_of, how_to_name, is_user_function
from moerl.data.generated import task_reward
from moerl.errors import GradingError, InputError
from moerl.isolation.pool import Fault, Service, WorkerPool
from moerl.rewards import built_in
from moerl.rewards.sample import Needs, Sample, Score
from moerl.rewards.user_function import UserFunction
from moerl.runtime.seeds import derive_seed

log = logging.getLogger(__name__)

_CORRECTNESS = "reward.correctness"


@dataclass(frozen=True)
class Grade:
    """After a fault the scores are None, never 0."""

    correctness: float | None = None
    reward: float | None = None
    extracted: bool | None = None
    auxiliary: dict[str, float] = field(default_factory=dict)
    """Before their weights and gates."""
    overlong_penalty: float | None = None
    fault: str | None = None
    extras: dict[str, float] = field(default_factory=dict)
    """The other numbers that users' functions returned. An auxiliary reward's are named `REWARD/KEY`."""

    @property
    def accuracy(self) -> float | None:
        """From 0 to 1, whatever the reward's range."""
        return None if self.correctness is None else accuracy_of(self.correctness, self.extras)

    def as_fields(self) -> dict[str, Any]:
        present = {name: value for name, value in vars(self).items() if value not in (None, {})}
        return {"correctness": self.correctness, "reward": self.reward} | present


def open_pool(config: RewardConfig) -> WorkerPool:
    default = min(16, max(2, len(os.sched_getaffinity(0)) // 2))
    return WorkerPool(default if config.workers == "auto" else config.workers, config.timeout)


def reward_of(source: Source, config: RewardConfig) -> str:
    return source.reward or task_reward(source) or config.correctness


def require_few_faults(grades: Sequence[Grade], config: RewardConfig, what: str) -> None:
    if not (faults := [grade.fault for grade in grades if grade.fault]):
        return
    count = f"{len(faults)} of {len(grades)} responses in {what} could not be graded"
    if len(faults) == len(grades) or len(faults) > math.ceil(config.max_fault_rate * len(grades)):
        raise GradingError(f"{count}, which is more than reward.max_fault_rate allows. The first: {faults[0]}")
    log.warning(f"{count}, and are left out. The first: {faults[0]}")


class Grader:
    def __init__(self, recipe: Recipe, pool: WorkerPool) -> None:
        self._recipe, self._pool, self._has_warned = recipe, pool, False
        self._full_marks: dict[str, set[float]] = defaultdict(set)
        self._needs = functools.cache(self._describe)
        config, self._auxiliaries = recipe.reward, dict[str, Service]()
        for name, own in config.auxiliary.items():
            self._auxiliaries[name] = (
                partial(UserFunction, f"reward.auxiliary.{name}", own.function)
                if own.function
                else partial(built_in.load_auxiliary, name, own.pattern, recipe.rollout.max_new_tokens)
            )
        if config.control == "format":
            self._auxiliaries.setdefault("format", partial(built_in.load_auxiliary, "format", None, 1))

    def needs(self, reward: str) -> Needs:
        """Of that reward and the auxiliary ones together. This loads them, and refuses any that is unusable."""
        every = [self._needs(reward, None), *(self._needs(None, name) for name in self._auxiliaries)]
        token_ids = any(own.token_ids for own in every) or self._recipe.objective.overlong_buffer > 0
        return Needs(answer=any(own.answer for own in every), token_ids=token_ids)

    def code_files(self, rewards: list[str]) -> list[Path]:
        """Those whose hash goes into the manifest."""
        names = [*rewards, *(own.function or "" for own in self._recipe.reward.auxiliary.values())]
        users = dict.fromkeys(file_of(name) for name in names if is_user_function(name))
        return [*sorted(Path(__file__).parent.rglob("*.py")), *users]

    def submit(self, group: list[Sample], only_correctness: bool = False) -> Callable[[], list[Grade]]:
        """Start on responses to one problem. Call the result to wait for their grades."""
        correctness = self._start(group[0].problem.reward, None, group)
        others = {name: self._start(None, name, group) for name in (() if only_correctness else self._auxiliaries)}

        def grades() -> list[Grade]:
            scores = {_CORRECTNESS: correctness()} | {name: wait() for name, wait in others.items()}
            by_sample = [{name: own[index] for name, own in scores.items()} for index in range(len(group))]
            return [self._grade(*pair, only_correctness) for pair in zip(group, by_sample, strict=True)]

        return grades

    def _service(self, reward: str | None, auxiliary: str | None) -> Service:
        if reward is None:
            return self._auxiliaries[auxiliary or ""]
        if reward in built_in.CORRECTNESS:
            return partial(built_in.load_correctness, reward, self._recipe.sandbox)
        if not is_user_function(reward):
            raise InputError(f"There is no reward '{reward}'. Use math, exact, f1, code or {how_to_name(reward)}.")
        return partial(UserFunction, _CORRECTNESS, reward)

    def _describe(self, reward: str | None, auxiliary: str | None) -> Needs:
        if reward == "code":
            self._recipe.require_time_for_sandbox()
        return self._pool.describe(self._service(reward, auxiliary))

    def _start(self, reward: str | None, auxiliary: str | None, group: list[Sample]) -> Callable[[], list[Any]]:
        service, singly = self._service(reward, auxiliary), [[sample] for sample in group]
        is_whole = len(group) > 1 and self._needs(reward, auxiliary).whole_group
        future = self._pool.submit(service, [group] if is_whole else singly)

        def scores() -> list[Score | Fault]:
            results = future.result()
            if is_whole and isinstance(results[0], Fault):  # find out which responses are the cause
                results = self._pool.submit(service, singly).result()
            return [score for result in results for score in ([result] if isinstance(result, Fault) else result)]

        return scores

    def _note_full_marks(self, reward: str, score: float) -> None:
        seen = self._full_marks[reward]
        if len(seen) < 2 and score not in seen:
            seen.add(score)
            if len(seen) == 2:
                log.warning(
                    f"{reward} gave scores of {min(seen):g} and {max(seen):g}, and accuracy counts both as right. "
                    "If it should not, return {'score': ..., 'acc': ...} with `acc` from 0 to 1."
                )

    def _grade(self, sample: Sample, scores: dict[str, Any], only_correctness: bool) -> Grade:
        for name, score in scores.items():
            if isinstance(score, Fault):
                label = sample.problem.reward if name == _CORRECTNESS else f"reward.auxiliary.{name}"
                return Grade(fault=f"{label} failed on {sample.problem.id}: {score.cause}")
        correctness, extracted, extras = scores.pop(_CORRECTNESS)
        extras = (extras or {}) | {
            f"{name}/{key}": value for name, score in scores.items() for key, value in (score.extras or {}).items()
        }
        if correctness >= 1 and accuracy_of(0, extras) != accuracy_of(1, extras):  # so it gives no `acc`
            self._note_full_marks(sample.problem.reward, correctness)
        if only_correctness:
            return Grade(correctness, correctness, extracted, extras=extras)

        recipe, values = self._recipe, {name: score.value for name, score in scores.items()}
        gated, ungated = gated_and_ungated(accuracy_of(correctness, extras), values, recipe.reward.auxiliary)
        if gated < GATED_FLOOR and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The gated auxiliary rewards came to {gated:.3g} on {sample.problem.id}. They count as no less than "
                f"{GATED_FLOOR}, or a wrong answer would outrank a right one. Lower their weights."
            )
        reward = correctness + max(gated, GATED_FLOOR) + ungated
        if recipe.reward.control == "format":
            reward = values["format"]
        elif recipe.reward.control == "random":
            reward = float(derive_seed(sample.seed, "control") % 2)
        if not recipe.objective.overlong_buffer:
            return Grade(correctness, reward, extracted, values, extras=extras)
        penalty = overlong_penalty(len(sample.ids), recipe.rollout.max_new_tokens, recipe.objective.overlong_buffer)
        return Grade(correctness, reward - penalty, extracted, values, penalty, extras=extras)


# FOLD: From correctness and the auxiliary rewards to one reward.
# Gated terms never take away more than this, so a right answer still outranks a wrong one.
GATED_FLOOR = -0.5


def gated_and_ungated(
    accuracy: float, values: Mapping[str, float], auxiliaries: Mapping[str, Auxiliary]
) -> tuple[float, float]:
    gates = {"hard": float(accuracy == 1), "smooth": accuracy / (1 + math.exp(-accuracy)), "none": 0.0}
    gated = sum(gates[own.gate] * own.weight * values[name] for name, own in auxiliaries.items())
    return gated, sum(own.weight * values[name] for name, own in auxiliaries.items() if own.gate == "none")


def overlong_penalty(length: int, max_length: int, buffer_share: float) -> float:
    """DAPO's soft penalty: from 0, where the last `buffer_share` of `max_length` begins, to 1 at its end."""
    buffer = buffer_share * max_length
    return min(1.0, max(0.0, 1 - (max_length - length) / buffer)) if buffer else 0.0
