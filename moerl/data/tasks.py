"""Generated tasks, each with a fixed held-out split."""

import itertools
from collections.abc import Callable

from moerl.config.schema import BUILTIN
from moerl.data.problem import Problem
from moerl.errors import InputError
from moerl.seeds import derive_seed


def _addition(held_out: bool) -> list[tuple[str, str]]:
    """Two-digit sums. a+b and b+a fall on the same side of the split."""
    pairs = sorted(itertools.combinations_with_replacement(range(10, 100), 2), key=lambda pair: derive_seed(0, *pair))
    chosen = pairs[:250] if held_out else pairs[250:]
    ordered = dict.fromkeys(order for a, b in chosen for order in ((a, b), (b, a)))
    return [(f"{a}+{b}=", str(a + b)) for a, b in ordered]


_TASKS: dict[str, Callable[[bool], list[tuple[str, str]]]] = {f"{BUILTIN}addition": _addition}


def generate_task(name: str, held_out: bool) -> list[Problem]:
    if name not in _TASKS:
        raise InputError(f"There is no task '{name}'. The built-in tasks are: {', '.join(_TASKS)}.")
    split = f"{name}-{'eval' if held_out else 'train'}"
    return [
        Problem(f"{split}:{number}", name, prompt, answer)
        for number, (prompt, answer) in enumerate(_TASKS[name](held_out), start=1)
    ]
