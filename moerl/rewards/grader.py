"""From `reward.correctness` to something that grades."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from moerl.config.schema import RewardConfig
from moerl.data.problem import Problem
from moerl.errors import InputError
from moerl.rewards import verifiers
from moerl.rewards.user_function import UserFunction


@dataclass(frozen=True)
class Grader:
    correctness: Callable[[Problem, str], float]
    code: Path
    """The file whose hash goes into the manifest."""
    check_problem: Callable[[Problem], None] | None = None
    """Refuses a problem that no response could be graded against."""


_BUILT_IN = {
    "math": Grader(verifiers.math, Path(verifiers.__file__), verifiers.require_math_answer),
    "exact": Grader(verifiers.exact, Path(verifiers.__file__)),
}


def load_grader(config: RewardConfig) -> Grader:
    if config.correctness in _BUILT_IN:
        return _BUILT_IN[config.correctness]
    file, _, function = config.correctness.rpartition(":")
    if not file:
        raise InputError(
            f"reward.correctness is '{config.correctness}'. Use {', '.join(_BUILT_IN)} or FILE.py:FUNCTION."
        )
    path = Path(file).expanduser()
    return Grader(UserFunction(path, function), path)
