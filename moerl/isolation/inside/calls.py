"""Call-based tests: a function is applied to each list of arguments, and its result leaves as a line of JSON."""

import collections
import inspect
import json
import os
import pickle
from typing import Any

from . import nodes
from .start import run_program


def main(order: dict[str, Any]) -> None:
    calls, results = pickle.loads(order["arguments"]), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)
    defined = run_program(order, "solution")
    for arguments in calls:
        result = _call(find_function(defined, order["entry_point"]), arguments, order["has_results"])
        print(json.dumps(result, default=_plain), file=results)
    results.flush()
    os._exit(0)  # whatever threads it left running


def find_function(defined: dict[str, Any], entry_point: str) -> Any:
    """A method of a new `Solution`, as LeetCode's problems ask, or else a plain function."""
    name = entry_point.removeprefix("Solution().")
    if hasattr(defined.get("Solution"), name):
        return getattr(defined["Solution"](), name)
    if name not in defined:
        raise NameError(name)
    return defined[name]


def _call(function: Any, arguments: list[Any], has_results: bool) -> Any:
    """LeetCode's judge goes by the stub's annotations: lists stand for nodes, and `-> None` edits in place."""
    if not inspect.isfunction(function) and not inspect.ismethod(function):
        return function(*arguments)
    signature = inspect.signature(function)
    for index, parameter in enumerate(list(signature.parameters.values())[: len(arguments)]):
        arguments[index] = _as_annotated(arguments[index], str(parameter.annotation))
    result, returns = function(*arguments), str(signature.return_annotation)
    if result is not None or not has_results:
        return result
    if returns == "None" and arguments:
        return arguments[0]
    return [] if "ListNode" in returns or "TreeNode" in returns else None


def _as_annotated(value: Any, annotation: str) -> Any:
    build = nodes.list_node if "ListNode" in annotation else nodes.tree_node if "TreeNode" in annotation else None
    if build is None or not isinstance(value, list):
        return value
    return list(map(build, value)) if "list[" in annotation.lower() else build(value)


def _plain(value: Any) -> Any:
    if type(value).__name__ in ("ListNode", "TreeNode"):
        return nodes.values_of(value)
    return list(value) if isinstance(value, collections.deque) else value.tolist()  # NumPy's
