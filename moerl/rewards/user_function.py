"""A reward function from the user's file, called as the framework that it was written for would call it."""

import asyncio
import inspect
import math
from types import SimpleNamespace
from typing import Any

from moerl.config.user_code import describe_crash, import_function, wanted_arguments
from moerl.data.problem import plain_name
from moerl.errors import InputError, RunError
from moerl.isolation.pool import Fault
from moerl.rewards.sample import Needs, Sample, Score

_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")


class UserFunction:
    def __init__(self, key: str, label: str) -> None:
        self._function = import_function(key, label)
        self._parameters = inspect.signature(self._function).parameters
        self._loop = asyncio.Runner()  # one for all calls: the function's clients may be bound to it
        names = list(self._parameters)
        is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        if "completions" in names or "completion_ids" in names:
            self._call_group, self.description = self._as_trl, Needs(False, True, "completion_ids" in names)
        elif names[:2] == ["args", "samples"]:
            self._call_group, self.description = self._as_slime_group, Needs(True, True)
        elif names[:2] == ["args", "sample"]:
            self._call_group, self.description = self._one_by_one, Needs(True, is_async)
            self._call_one = self._as_slime
        else:
            try:
                self._wanted = wanted_arguments(key, label, self._function, _VERL)
            except InputError as error:
                raise InputError(f"{error} Or take TRL's `completions`, or slime's `(args, sample)`.") from None
            self._call_group, self.description = self._one_by_one, Needs("ground_truth" in self._wanted, is_async)
            self._call_one = self._as_verl

    def __call__(self, samples: list[Sample]) -> list[Score | Fault]:
        results = self._call_group(samples)
        if not hasattr(results, "__len__") or isinstance(results, dict | str) or len(results) != len(samples):
            raise RunError(f"it returned {results!r:.80}, instead of a list with a number for each completion")
        return [_as_score(result) for result in results]

    def _one_by_one(self, samples: list[Sample]) -> Any:
        results = [self._call_one(sample) for sample in samples]
        if not any(map(inspect.isawaitable, results)):
            return results

        async def caught(result: Any) -> Any:
            try:
                return await result
            except (Exception, SystemExit) as error:  # gather would let SystemExit abandon the others
                return error

        async def together() -> Any:
            return await asyncio.gather(*map(caught, results))

        return self._loop.run(together())

    def _awaited(self, result: Any) -> Any:
        return self._loop.run(result) if inspect.iscoroutine(result) else result

    def _as_verl(self, sample: Sample) -> Any:
        problem = sample.problem
        values = problem.source, sample.response, problem.answer, problem.row.get("extra_info", problem.row)
        return self._function(**{name: own for name, own in zip(_VERL, values, strict=True) if name in self._wanted})

    def _as_slime(self, sample: Sample) -> Any:
        return self._function(SimpleNamespace(), _slime_sample(sample))

    def _as_slime_group(self, samples: list[Sample]) -> Any:
        return self._awaited(self._function(SimpleNamespace(), [_slime_sample(sample) for sample in samples]))

    def _as_trl(self, samples: list[Sample]) -> Any:
        problem = samples[0].problem
        by_plain_name = {plain_name(name): name for name in self._parameters}
        offered: dict[str, Any] = {
            by_plain_name.get(plain_name(name), name): [value] * len(samples) for name, value in problem.row.items()
        }
        offered |= {
            "prompts": [problem.prompt] * len(samples),
            "completions": [own.response if isinstance(problem.prompt, str) else own.turns for own in samples],
            "completion_ids": [own.ids for own in samples],
        }
        takes_all = any(own.kind is own.VAR_KEYWORD for own in self._parameters.values())
        return self._awaited(self._function(**{k: v for k, v in offered.items() if takes_all or k in self._parameters}))


def _slime_sample(sample: Sample) -> SimpleNamespace:
    problem = sample.problem
    return SimpleNamespace(
        prompt=problem.prompt,
        response=sample.response,
        response_length=len(sample.ids),
        label=problem.row.get("label", problem.answer),
        metadata=problem.row.get("metadata") or {},
    )


def _as_score(result: Any) -> Score | Fault:
    if isinstance(result, BaseException):
        return Fault(f"it raised an exception:\n{describe_crash(result)}")
    value: Any = result.get("score") if isinstance(result, dict) else result
    if not hasattr(value, "__float__") or not math.isfinite(value):
        return Fault(f"it returned {result!r:.80}, instead of a finite number or a dict with one under 'score'")
    return Score(float(value))
