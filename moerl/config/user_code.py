"""Functions that a recipe names as `FILE.py:FUNCTION`."""

import importlib.util
import inspect
import itertools
import os
import re
import sys
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType
from typing import Any

from moerl.errors import InputError


def is_user_function(text: str) -> bool:
    return re.fullmatch(r".+:\w+", text) is not None


def file_of(function: str) -> Path:
    return Path(function.rpartition(":")[0]).expanduser()


def wanted_arguments(key: str, label: str, function: Callable[..., Any], offered: Collection[str]) -> list[str]:
    """Those of `offered` that it takes by name. It must need no others."""
    signature = inspect.signature(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    wanted = [name for name in offered if takes_all or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(wanted))
    except TypeError as error:
        raise InputError(f"{key}: {label}: {error}. It may take any of: {', '.join(offered)}.") from None
    return wanted


def import_function(key: str, label: str) -> Callable[..., Any]:
    """`key` is the recipe key that names it."""
    path, name = file_of(label), label.rpartition(":")[2]
    if not callable(function := getattr(_import_file(key, path), name, None)):
        raise InputError(f"{key}: {path} has no function '{name}'.")
    return function


def describe_crash(error: BaseException) -> str:
    """The exception, and the calls that led to it without moerl's own way in."""
    frames, package = traceback.extract_tb(error.__traceback__), str(Path(__file__).parents[1]) + os.sep
    theirs = list(itertools.dropwhile(lambda frame: frame.filename.startswith(package), frames)) or frames[-1:]
    return "".join([*traceback.format_list(theirs), *traceback.format_exception_only(error)]).rstrip()


def _import_file(key: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"moerl_user_{key.partition('.')[0]}_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{key}: there is no Python file {path}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # For the modules beside it, and the user's own packages.
    sys.path += [folder for folder in (str(path.resolve().parent), str(Path.cwd())) if folder not in sys.path]
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {path} raised {error!r}.") from None
    return module
