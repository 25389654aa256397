"""A reward function from the user's file, called as verl, TRL or slime would call it.

slime's rewards take `(args, sample)` and check `isinstance(sample, Sample)`, so they get a sample of slime's own class.
Where slime is not installed, `from slime.utils.types import Sample` gives the `SlimeSample` defined here.
"""

import asyncio
import copy
import importlib
import inspect
import math
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from enum import Enum
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from moerl.config.user_code import describe_result, file_of, import_function, wanted_arguments
from moerl.data.columns import as_structure
from moerl.data.problem import Messages, plain_name
from moerl.data.replies import is_own
from moerl.errors import InputError, RunError
from moerl.isolation.coroutines import is_async
from moerl.isolation.process import Fault
from moerl.rewards.sample import Needs, Sample, Score

_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
"""The parameters that verl offers a reward function."""
_SLIME_TYPES = "slime.utils.types"
_SCORE_KEYS = ("score", "reward")
_LARGEST_EXTRA = 1e30
"""The limit on a logged number, which may come from a response. Sums of them must stay finite in float32."""


@dataclass
class SlimeSample:
    """A stand-in for slime's `Sample`, with the fields that rewards read."""

    class Status(Enum):
        """How a response ended, by slime's names."""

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


class UserFunction:
    """A user's reward function, loaded in a worker. The names of its parameters tell which framework it is for.

    `key` is the recipe key that names the function, and `label` is that key's value, such as `FILE.py:FUNCTION`.
    """

    def __init__(self, key: str, label: str) -> None:
        if not any(isinstance(finder, _SlimeImporter) for finder in sys.meta_path):
            sys.meta_path.append(_SlimeImporter())
        self._function = import_function(key, label)
        self._parameters = inspect.signature(self._function).parameters
        self._loop = asyncio.Runner()  # one for all calls: the function's clients may be bound to it
        names = list(self._parameters)
        if "completions" in names or "completion_ids" in names:
            self._call = self._call_trl
            needs = Needs(answer=False, whole_group=True, token_ids="completion_ids" in names)
        elif names[1:2] in (["sample"], ["samples"]) or (names[:1] == ["args"] and len(names) > 1):
            self._call, self._slime_class = self._call_slime, _slime_sample_class(self._function)
            reads_label = b"label" in file_of(label).read_bytes()  # slime keeps the gold answer in `sample.label`
            needs = Needs(answer=reads_label, whole_group=names[1] == "samples")
        else:
            try:
                self._wanted = wanted_arguments(key, label, self._function, _VERL)
            except InputError as error:
                raise InputError(f"{error} Or take TRL's `completions`, or slime's `(args, sample)`.") from None
            self._call = self._call_verl
            needs = Needs(answer="ground_truth" in self._wanted)
        self.description = needs._replace(is_async=is_async(self._function))

    def __call__(self, samples: list[Sample]) -> list[Score | Fault]:
        """Score a group if the function takes one, or else a single sample."""
        result = self._call(samples)
        if inspect.isawaitable(result):  # from a plain function, such as a decorator's
            result = self._loop.get_loop().run_until_complete(result)
        return self._scores(result, len(samples))

    async def call_async(self, samples: list[Sample]) -> list[Score | Fault]:
        return self._scores(await self._call(samples), len(samples))

    def _scores(self, results: Any, count: int) -> list[Score | Fault]:
        if not self.description.whole_group:
            results = [results]
        if not hasattr(results, "__len__") or isinstance(results, dict | str) or len(results) != count:
            wanted = "a list with a number for each completion"
            raise RunError(f"it returned {describe_result(results)}, instead of {wanted}")
        return list(map(_score_or_fault, results))

    def _call_verl(self, samples: list[Sample]) -> Any:
        (sample,) = samples
        problem = sample.problem
        values = problem.source, sample.response, problem.answer, problem.row.get("extra_info", problem.row)
        offered = dict(zip(_VERL, values, strict=True))
        return self._function(**{name: value for name, value in offered.items() if name in self._wanted})

    def _call_slime(self, samples: list[Sample]) -> Any:
        group = [_to_slime_sample(sample, self._slime_class, index) for index, sample in enumerate(samples)]
        return self._function(_slime_arguments(), group if self.description.whole_group else group[0])

    def _call_trl(self, samples: list[Sample]) -> Any:
        """Call the function once for the group, with a list for each column of the problem's row."""
        problem = samples[0].problem
        by_plain_name = {plain_name(name): name for name in self._parameters}
        offered: dict[str, Any] = {
            by_plain_name.get(plain_name(name), name): [value] * len(samples) for name, value in problem.row.items()
        }
        is_text = isinstance(problem.prompt, str) and not samples[0].has_native_calls  # TRL's tools need messages
        offered |= {
            "prompts": [problem.prompt if is_text else problem.messages] * len(samples),
            "completions": [sample.response if is_text else _to_trl_messages(sample) for sample in samples],
            "completion_ids": [sample.ids for sample in samples],
        }
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        arguments = {name: value for name, value in offered.items() if takes_all or name in self._parameters}
        return self._function(**arguments)


def load_async(key: str, label: str) -> Callable[[list[Sample]], Awaitable[list[Score | Fault]]]:
    """Load a user's async function in a worker of the coroutine pool."""
    return UserFunction(key, label).call_async


def as_score(result: Any) -> Score:
    """Convert what a user's function gave for one response: a number, a bool, or a dict with one under `score`."""
    parts = result if isinstance(result, Mapping) else {"score": result}
    numbers = {str(key): number for key, value in parts.items() if (number := _as_number(value)) is not None}
    score_key = next((key for key in _SCORE_KEYS if key in parts), None)
    if score_key is None or score_key not in numbers:
        wanted = "a finite number or a dict with one under 'score'"
        raise RunError(f"it returned {describe_result(result)}, instead of {wanted}")
    score = numbers.pop(score_key)
    extras = {key: number for key, number in numbers.items() if abs(number) < _LARGEST_EXTRA}
    said = parts.get("extracted")  # only a flag counts: many functions return the answer itself under this key
    is_flag = type(said).__name__ == "bool"  # NumPy's too, which a worker need not import
    return Score(score, bool(said) if is_flag else None, extras or None)


def _score_or_fault(result: Any) -> Score | Fault:
    try:
        return as_score(result)
    except RunError as error:
        return Fault(str(error))


def _as_number(value: Any) -> float | None:
    """Return the value as a finite float, or None. NumPy's and torch's scalars count, and text does not."""
    if not hasattr(value, "__float__") or isinstance(value, str):
        return None
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError, RuntimeError):  # an array of several, or an integer past any float
        return None


def _to_trl_messages(sample: Sample) -> Messages:
    """Return a response's turns as TRL has them: calls have no ids, and a tool's message has the tool's name."""
    messages, reasonings = [], iter(sample.reasonings)
    names: dict[str | None, str] = {}
    for turn in sample.turns:
        reasoning = next(reasonings) if is_own(turn) else ""
        if "from_agent" in turn:
            for call in turn.get("tool_calls", ()):
                function = call["function"] if isinstance(call.get("function"), dict) else call
                names[str(call.get("id"))] = function.get("name", "unknown")
            messages.append({key: value for key, value in turn.items() if key != "from_agent"})
        elif calls := turn.get("tool_calls"):
            names |= {call["id"]: call["function"]["name"] for call in calls if "id" in call}
            message = {"role": "assistant", "content": turn.get("text", turn["content"])}
            message["tool_calls"] = [{"type": "function", "function": call["function"]} for call in calls]
            messages.append(message | ({"reasoning_content": reasoning} if reasoning else {}))
        elif "tool_call_id" in turn or (turn["role"] == "tool" and sample.has_native_calls):
            name = turn.get("name") or names.get(turn.get("tool_call_id"), "unknown")
            messages.append({"role": "tool", "name": name, "content": turn["content"]})
        else:
            messages.append(turn)
    return messages


class _SlimeImporter(MetaPathFinder, Loader):
    """An import hook that supplies `slime.utils.types`. It is asked last, so an installed slime comes first."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ("slime", "slime.utils", _SLIME_TYPES):
            return None
        return ModuleSpec(name, self, is_package=name != _SLIME_TYPES)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == _SLIME_TYPES:
            vars(module)["Sample"] = SlimeSample


def _slime_sample_class(function: Callable[..., Any]) -> Any:
    """Return the `Sample` class that the function's module imported, which may be a fork's, or else slime's."""
    imported = getattr(inspect.unwrap(function), "__globals__", {}).get("Sample")
    if is_dataclass(imported) and hasattr(imported, "Status"):
        return imported
    try:
        return importlib.import_module(_SLIME_TYPES).Sample
    except ImportError:  # slime's source is at hand without its dependencies, so the function cannot use it either
        return SlimeSample


def _slime_arguments() -> Namespace:
    """Return slime's `args`, with the options that its dispatcher reads unset, so it goes by `metadata["rm_type"]`."""
    return Namespace(custom_rm_path=None, rm_type=None, rm_url=None, reward_key=None, eval_reward_key=None)


def _to_slime_sample(sample: Sample, sample_class: Any, index: int) -> Any:
    """Convert a sample to slime's. Its prompt is always text, since rewards read `sample.prompt + sample.response`."""
    problem = sample.problem
    prompt = problem.prompt
    if not isinstance(prompt, str):
        prompt = sample.prompt_text or "".join(f"{message['content']}\n" for message in prompt)
    converted = sample_class(
        index=index,
        prompt=prompt,
        tokens=sample.prompt_ids + sample.ids,
        response=sample.response,
        response_length=len(sample.ids),
        label=copy.deepcopy(problem.row.get("label", problem.answer)),
        status=sample_class.Status.TRUNCATED if sample.is_truncated else sample_class.Status.COMPLETED,
        metadata=copy.deepcopy(as_structure(problem.column("metadata")) or {}),
    )
    converted.tool_call_count = sample.call_count  # as slime's tool examples record it
    return converted
