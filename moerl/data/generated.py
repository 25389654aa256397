"""Generated tasks: the built-in ones and reasoning-gym's.

A hash of the problem decides its split, so no seed or size puts one in both the training and the held-out set.
"""

import inspect
import itertools
import operator
import os
import pickle
import random
import string
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, Field, PositiveInt, ValidationError, validate_call

from moerl.config.section import BUILTIN
from moerl.config.task import GYM, Source
from moerl.data.problem import Problem
from moerl.errors import InputError
from moerl.runtime.seeds import derive_seed

_HELD_OUT_ONE_IN, _SIZE, _HELD_OUT_SIZE = 10, 10_000, 500
_PATIENCE = 2000  # draws without a new problem, after which the task is taken to have no more
_SHOWS_CALL = 0.25
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_checked = validate_call(config=ConfigDict(strict=True))


class _Drawn(NamedTuple):
    """A generated problem, before it has an id."""

    prompt: str
    answer: Any
    row: dict[str, Any]
    identity: str
    """The text whose hash decides the split. It is the same for problems that differ only in spelling."""


def generate_task(source: Source, held_out: bool) -> Iterator[Problem]:
    """The training or held-out problems of the task that `source` names."""
    name = source.path
    for_files = ("columns", "subset", "split", "decimal_mark", "choices_from", "pass_rate")
    if unused := [key for key in for_files if getattr(source, key) not in (None, {})]:
        raise InputError(f"{name}: a generated task has no '{unused[0]}'. Remove the key.")
    if name.startswith(GYM):
        draws = _gym(name.removeprefix(GYM), held_out, source.options)
    elif name not in _TASKS:
        raise InputError(f"There is no task '{name}'. The built-in tasks are: {', '.join(_TASKS)}.")
    else:
        try:
            draws = _TASKS[name](held_out, **source.options)
        except ValidationError as error:
            fault, known = error.errors()[0], list(inspect.signature(_TASKS[name]).parameters)[1:]
            raise InputError(f"{name}: option {fault['loc'][0]}: {fault['msg']}. Its options are {known}.") from None
    split = f"{name}-{'eval' if held_out else 'train'}"
    return (Problem(f"{split}:{n}", name, draw.prompt, draw.answer, draw.row) for n, draw in enumerate(draws, start=1))


def task_reward(name: str) -> str | None:
    """The reward that a task brings, if it has many right answers that only its own checker knows."""
    if name.startswith(GYM):
        return "gym"
    return "countdown" if name == f"{BUILTIN}countdown" else None


def lookup(key: int) -> str:
    """Get a key's value.

    Args:
        key: The number to look up.
    """
    return f"v{derive_seed(0, 'lookup', key) % 1000:03}"


@_checked
def _addition(held_out: bool, size: PositiveInt = _SIZE) -> Iterator[_Drawn]:
    """Two-digit sums. a+b and b+a fall on the same side of the split."""
    pairs = sorted(itertools.combinations_with_replacement(range(10, 100), 2), key=lambda pair: derive_seed(0, *pair))
    chosen = pairs[:250] if held_out else pairs[250:]
    ordered = dict.fromkeys(order for a, b in chosen for order in ((a, b), (b, a)))
    return (_Drawn(f"{a}+{b}=", str(a + b), {}, "") for a, b in itertools.islice(ordered, size))


@_checked
def _arithmetic(held_out: bool, size: PositiveInt = _SIZE, numbers: PositiveInt = 3, largest: PositiveInt = 99) -> Any:
    def draw(rng: random.Random) -> _Drawn:
        terms = [rng.randint(1, largest) for _ in range(numbers)]
        expression, value = _combine(terms, rng)
        prompt = f"What is {expression}? Put the final answer in \\boxed{{}}."
        return _Drawn(prompt, str(value), {"solution": f"\\boxed{{{value}}}"}, str((sorted(terms), value)))

    return _split(draw, held_out, size)


@_checked
def _countdown(held_out: bool, size: PositiveInt = _SIZE, numbers: PositiveInt = 4, largest: PositiveInt = 50) -> Any:
    def draw(rng: random.Random) -> _Drawn:
        target = 0
        while not 1 <= target <= max(1000, largest):
            terms = [rng.randint(1, largest) for _ in range(numbers)]
            solution, target = _combine(terms, rng)
        terms.sort()  # their order would give the solution away
        prompt = (
            f"Use each of the numbers {', '.join(map(str, terms))} exactly once, with + - * / and brackets, to make "
            f"{target}. Put the expression in \\boxed{{}}."
        )
        return _Drawn(prompt, str(target), {"nums": terms, "solution": f"\\boxed{{{solution}}}"}, prompt)

    return _split(draw, held_out, size)


@_checked
def _decimals(held_out: bool, size: PositiveInt = _SIZE, numbers: Annotated[int, Field(ge=2, le=100)] = 5) -> Any:
    """The largest of some decimals. They share their whole part and differ in length, as 9.9 and 9.11 do."""

    def draw(rng: random.Random) -> _Drawn:
        whole, fractions = rng.randint(1, 20), set[str]()
        while len(fractions) < numbers:
            fractions.add("".join(rng.choices(string.digits, k=rng.randint(0, 2))) + rng.choice("123456789"))
        rising = [f"{whole}.{fraction}" for fraction in sorted(fractions)]
        return _Drawn(f"Which is largest: {', '.join(rng.sample(rising, numbers))}?", rising[-1], {}, str(rising))

    return _split(draw, held_out, size)


@_checked
def _lookup(held_out: bool, size: PositiveInt = _SIZE) -> Iterator[_Drawn]:
    """Four-digit keys, whose values are a hash that only the tool `lookup` knows.

    Few rows show the call, and all values begin alike. So the likeliest reply after a warm start is a guess, and it is
    RL that teaches the model to call.
    """

    def draw(rng: random.Random) -> _Drawn:
        key, call_id = rng.randint(1000, 9999), "call00001"
        call = {"id": call_id, "type": "function", "function": {"name": "lookup", "arguments": {"key": key}}}
        tool_use = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": lookup(key), "tool_call_id": call_id},
        ]
        return _Drawn(
            f"Value of {key}?", lookup(key), {"tool_use": tool_use} if rng.random() < _SHOWS_CALL else {}, str(key)
        )

    return _split(draw, held_out, size)


def _combine(terms: list[int], rng: random.Random) -> tuple[str, int]:
    """A random expression over `terms`, and its value."""
    expression, value = str(terms[0]), terms[0]
    for index, term in enumerate(terms[1:]):
        sign = rng.choice(list(_OPERATORS))
        left = f"({expression})" if index and sign == "*" else expression
        expression, value = f"{left} {sign} {term}", _OPERATORS[sign](value, term)
    return expression, value


def _gym(name: str, held_out: bool, options: dict[str, Any]) -> Iterator[_Drawn]:
    """Draw a reasoning-gym task's problems in a process with a fixed hash seed.

    Several tasks choose from sets of strings, so they would otherwise give a resumed run other problems.
    """
    if not find_spec("reasoning_gym"):
        raise InputError(f"{GYM}{name} needs reasoning-gym. Install moerl's `gym` extra.")
    child = subprocess.run(
        [sys.executable, "-P", "-c", f"import {__name__} as module; module._answer_for_gym()"],
        input=pickle.dumps((name, held_out, options)),
        capture_output=True,
        env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if child.returncode:
        reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(f"{GYM}{name}: {reason or f'its generator ended with status {child.returncode}'}")
    return iter(pickle.loads(child.stdout))


def _answer_for_gym() -> None:
    """The other process of `_gym`."""
    name, held_out, options = pickle.load(sys.stdin.buffer)
    size = options.pop("size", _SIZE)

    def draw(_: random.Random) -> _Drawn:
        entry = next(entries)
        prompt = f"{entry['question'].rstrip()}\nPut the final answer between <answer> and </answer>."
        return _Drawn(prompt, entry["answer"], {"entry": entry, "options": options}, prompt)

    with redirect_stdout(sys.stderr):  # some tasks print
        import reasoning_gym

        random.seed(0)  # some draw from the global generator
        entries = iter(reasoning_gym.create_dataset(name, **{"seed": 0} | options, size=20 * size + _PATIENCE))
        draws = list(_split(draw, held_out, size))
    pickle.dump(draws, sys.stdout.buffer)


def _split(draw: Callable[[random.Random], _Drawn], held_out: bool, size: int) -> Iterator[_Drawn]:
    """Draw distinct problems, and yield those that fall on the wanted side of the split."""
    rng, wasted = random.Random(0), 0
    seen: set[str] = set()
    while len(seen) < (min(size, _HELD_OUT_SIZE) if held_out else size) and wasted < _PATIENCE:
        drawn, wasted = draw(rng), wasted + 1
        if drawn.prompt not in seen and (derive_seed(0, drawn.identity) % _HELD_OUT_ONE_IN == 0) == held_out:
            seen.add(drawn.prompt)
            wasted = 0
            yield drawn


_TASKS: dict[str, Callable[..., Iterator[_Drawn]]] = {
    f"{BUILTIN}addition": _addition,
    f"{BUILTIN}arithmetic": _arithmetic,
    f"{BUILTIN}countdown": _countdown,
    f"{BUILTIN}decimals": _decimals,
    f"{BUILTIN}lookup": _lookup,
}
