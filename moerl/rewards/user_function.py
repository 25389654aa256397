"""A reward function from the user's file, called as the framework that it was written for would call it."""

import asyncio
import inspect
import math
from collections.abc import Mapping
from typing import Any

from moerl.config.user_code import describe_crash, describe_result, file_of, import_function, wanted_arguments
from moerl.data.problem import plain_name
from moerl.errors import InputError, RunError
from moerl.isolation.pool import Fault
from moerl.rewards import slime
from moerl.rewards.sample import Needs, Sample, Score

_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_SCORE_KEYS = ("score", "reward")
_LARGEST = 1e30
"""Of a logged number, which may come from a response. Sums of them must stay finite in float32."""


class UserFunction:
    def __init__(self, key: str, label: str) -> None:
        slime.offer_types()
        self._function = import_function(key, label)
        self._parameters = inspect.signature(self._function).parameters
        self._loop = asyncio.Runner()  # one for all calls: the function's clients may be bound to it
        names = list(self._parameters)
        is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        if "completions" in names or "completion_ids" in names:
            self._call_group, self.description = self._as_trl, Needs(False, True, "completion_ids" in names)
        elif names[1:2] in (["sample"], ["samples"]) or (names[:1] == ["args"] and len(names) > 1):
            self._slime_class, takes_group = slime.sample_class(self._function), names[1] == "samples"
            self._call_group = self._as_slime_group if takes_group else self._one_by_one
            self._call_one = self._as_slime
            self.description = Needs(b"label" in file_of(label).read_bytes(), takes_group or is_async)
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
            raise RunError(
                f"it returned {describe_result(results)}, instead of a list with a number for each completion"
            )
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
        return self._function(slime.arguments(), slime.as_sample(sample, self._slime_class))

    def _as_slime_group(self, samples: list[Sample]) -> Any:
        group = [slime.as_sample(sample, self._slime_class, index) for index, sample in enumerate(samples)]
        return self._awaited(self._function(slime.arguments(), group))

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


def _as_score(result: Any) -> Score | Fault:
    if isinstance(result, BaseException):
        return Fault(f"it raised an exception:\n{describe_crash(result)}")
    parts = result if isinstance(result, Mapping) else {"score": result}
    numbers = {str(key): number for key, value in parts.items() if (number := _as_number(value)) is not None}
    score_key = next((key for key in _SCORE_KEYS if key in parts), None)
    if score_key is None or score_key not in numbers:
        wanted = "a finite number or a dict with one under 'score'"
        return Fault(f"it returned {describe_result(result)}, instead of {wanted}")
    score = numbers.pop(score_key)
    return Score(score, extras={key: number for key, number in numbers.items() if abs(number) < _LARGEST} or None)


def _as_number(value: Any) -> float | None:
    """NumPy's and torch's scalars count, and text does not."""
    if not hasattr(value, "__float__") or isinstance(value, str):
        return None
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError, RuntimeError):  # an array of several, or an integer past any float
        return None
