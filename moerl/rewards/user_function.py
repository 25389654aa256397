"""A reward function from the user's file, called the way verl calls `compute_score`."""

import inspect
import math
import traceback
from pathlib import Path

from moerl.config.user_code import import_function
from moerl.data.problem import Problem
from moerl.errors import InputError, RunError

_SIGNATURE = "(data_source, solution_str, ground_truth, extra_info=None)"


class UserFunction:
    def __init__(self, path: Path, name: str) -> None:
        self._label = f"{path}:{name}"
        self._function = import_function("reward.correctness", path, name)
        try:
            inspect.signature(self._function).bind(data_source="", solution_str="", ground_truth="", extra_info={})
        except TypeError:
            raise InputError(f"reward.correctness: {self._label} must take {_SIGNATURE}, by those names.") from None
        if inspect.iscoroutinefunction(self._function):
            raise InputError(f"reward.correctness: {self._label} is async. Make it a plain function.")

    def __call__(self, problem: Problem, response: str) -> float:
        extra_info = problem.extra.get("extra_info", problem.extra)
        try:
            result = self._function(
                data_source=problem.source, solution_str=response, ground_truth=problem.answer, extra_info=extra_info
            )
        except (Exception, SystemExit):
            raise RunError(f"{self._label} failed on {problem.id}:\n{traceback.format_exc().rstrip()}") from None
        score = result.get("score") if isinstance(result, dict) else result
        if score is None or not hasattr(score, "__float__") or not math.isfinite(score):
            raise RunError(
                f"{self._label} returned {result!r} for {problem.id}. "
                "It must return a finite number, or a dict with one under 'score'."
            )
        return float(score)
