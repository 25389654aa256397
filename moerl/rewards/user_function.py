"""A reward function from the user's file, called the way verl calls `compute_score`."""

import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moerl.data.problem import Problem
from moerl.errors import InputError, RunError

_SIGNATURE = "(data_source, solution_str, ground_truth, extra_info=None)"


class UserFunction:
    def __init__(self, path: Path, name: str) -> None:
        self._label = f"{path}:{name}"
        self._function = _import_function(path, name)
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


def _import_function(path: Path, name: str) -> Callable[..., Any]:
    spec = importlib.util.spec_from_file_location(f"moerl_user_reward_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"reward.correctness: there is no Python file {path}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # for the modules beside it
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"reward.correctness: importing {path} raised {error!r}.") from None
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"reward.correctness: {path} has no function '{name}'.")
    return function
