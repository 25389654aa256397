"""A reward function from the user's file, called as the framework that it was written for would call it."""

import asyncio
import copy
import importlib
import inspect
import math
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from enum import Enum
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from moerl.config.user_code import describe_crash, describe_result, file_of, import_function, wanted_arguments
from moerl.data.columns import as_structure
from moerl.data.problem import plain_name
from moerl.errors import InputError, RunError
from moerl.isolation.pool import Fault
from moerl.rewards.sample import Needs, Sample, Score

_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_SCORE_KEYS = ("score", "reward")
_LARGEST = 1e30
"""Of a logged number, which may come from a response. Sums of them must stay finite in float32."""


class UserFunction:
    def __init__(self, key: str, label: str) -> None:
        offer_slime_types()
        self._function = import_function(key, label)
        self._parameters = inspect.signature(self._function).parameters
        self._loop = asyncio.Runner()  # one for all calls: the function's clients may be bound to it
        names = list(self._parameters)
        is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        if "completions" in names or "completion_ids" in names:
            self._call_group, self.description = self._as_trl, Needs(False, True, "completion_ids" in names)
        elif names[1:2] in (["sample"], ["samples"]) or (names[:1] == ["args"] and len(names) > 1):
            self._slime_class, takes_group = slime_sample_class(self._function), names[1] == "samples"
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
        return self._function(slime_arguments(), as_slime_sample(sample, self._slime_class))

    def _as_slime_group(self, samples: list[Sample]) -> Any:
        group = [as_slime_sample(sample, self._slime_class, index) for index, sample in enumerate(samples)]
        return self._awaited(self._function(slime_arguments(), group))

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


# FOLD: What slime hands to a reward, `(args, sample)`, made from one of moerl's responses.  Its rewards check
# `isinstance(sample, Sample)`, so the sample is of slime's own class. Where slime is not installed, `from
# slime.utils.types import Sample` gives the one defined here.
_TYPES = "slime.utils.types"


@dataclass
class SlimeSample:
    class Status(Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    group_index: int | None = None
    index: int | None = None
    prompt: str = ""
    tokens: list[int] = field(default_factory=list)
    response: str = ""
    response_length: int = 0
    label: Any = None
    reward: Any = None
    loss_mask: list[int] | None = None
    status: Status = Status.PENDING
    metadata: Any = field(default_factory=dict)

    @property
    def effective_response_length(self) -> int:
        return self.response_length

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"status": self.status.value}


class _StandIn(MetaPathFinder, Loader):
    """Asked last, so an installed slime comes first."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=name != _TYPES) if name in ("slime", "slime.utils", _TYPES) else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == _TYPES:
            vars(module)["Sample"] = SlimeSample


def offer_slime_types() -> None:
    if not any(isinstance(finder, _StandIn) for finder in sys.meta_path):
        sys.meta_path.append(_StandIn())


def slime_sample_class(function: Callable[..., Any]) -> Any:
    """The one that the function's module imported, which may be a fork's, or else slime's."""
    imported = getattr(inspect.unwrap(function), "__globals__", {}).get("Sample")
    if is_dataclass(imported) and hasattr(imported, "Status"):
        return imported
    try:
        return importlib.import_module(_TYPES).Sample
    except ImportError:  # slime's source is at hand without its dependencies, so the function cannot use it either
        return SlimeSample


def slime_arguments() -> Namespace:
    """The options that slime's own dispatcher reads, all unset. It then goes by `metadata["rm_type"]`."""
    return Namespace(custom_rm_path=None, rm_type=None, rm_url=None, reward_key=None, eval_reward_key=None)


def as_slime_sample(sample: Sample, kind: Any, index: int = 0) -> Any:
    """The prompt is always text, since rewards read `sample.prompt + sample.response`."""
    problem = sample.problem
    prompt = problem.prompt
    if not isinstance(prompt, str):
        prompt = sample.prompt_text or "".join(f"{message['content']}\n" for message in prompt)
    made = kind(
        index=index,
        prompt=prompt,
        tokens=sample.prompt_ids + sample.ids,
        response=sample.response,
        response_length=len(sample.ids),
        label=copy.deepcopy(problem.row.get("label", problem.answer)),
        status=kind.Status.TRUNCATED if sample.is_truncated else kind.Status.COMPLETED,
        metadata=copy.deepcopy(as_structure(problem.column("metadata")) or {}),
    )
    made.tool_call_count = len(sample.written) - 1  # as slime's tool examples record it
    return made
