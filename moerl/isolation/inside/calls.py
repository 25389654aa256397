"""Call-based tests: a function is applied to each list of arguments, and its result leaves as a line of JSON."""

import collections
import inspect
import json
import os
import pickle
from typing import Any

from . import nodes
from .start import run_program


def main(request: dict[str, Any]) -> None:
    """Run the program, and print the result of each call. What the program itself prints is discarded."""
    calls, results = pickle.loads(request["arguments"]), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)
    defined = run_program(request, "solution")
    for arguments in calls:
        result = _call(find_function(defined, request["entry_point"]), arguments, request["has_results"])
        print(json.dumps(result, default=_as_json), file=results)
    results.flush()
    os._exit(0)  # whatever threads it left running


def find_function(defined: dict[str, Any], entry_point: str) -> Any:
    """The function under test: a method of a new `Solution`, as LeetCode's problems ask, or else a plain one."""
    name = entry_point.removeprefix("Solution().")
    if hasattr(defined.get("Solution"), name):
        return getattr(defined["Solution"](), name)
    if name not in defined:
        raise NameError(name)
    return defined[name]


def _call(function: Any, arguments: list[Any], has_results: bool) -> Any:
    """Call as LeetCode's judge does, by the annotations: lists stand for nodes, and `-> None` edits in place."""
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
    """The argument as a linked list or a tree, or a list of those, if its annotation asks for that."""
    if not isinstance(value, list) or not ("ListNode" in annotation or "TreeNode" in annotation):
        return value
    build = nodes.list_node if "ListNode" in annotation else nodes.tree_node
    return list(map(build, value)) if "list[" in annotation.lower() else build(value)


def _as_json(value: Any) -> Any:
    if type(value).__name__ in ("ListNode", "TreeNode"):
        return nodes.values_of(value)
    return list(value) if isinstance(value, collections.deque) else value.tolist()  # NumPy's
