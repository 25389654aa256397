"""Importing the functions that a recipe names as `FILE.py:FUNCTION` or `package.module:function`."""

import functools
import importlib.util
import inspect
import itertools
import os
import re
import sys
import traceback
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from moerl.config.redaction import redact
from moerl.errors import InputError

_ROOT_PACKAGE = "moerl_user"


def is_user_function(text: str) -> bool:
    """Return whether a key's value names a function of the user's, instead of something built in."""
    return re.fullmatch(r".+:\w+", text) is not None


def how_to_name(text: str) -> str:
    """Return what to write for a function that was named in another way, such as by slime's dotted path."""
    module, _, name = text.rpartition(".")
    if text.endswith(".py"):
        return f"{text}:FUNCTION"
    if name.isidentifier() and (module.endswith(".py") or _is_module_name(module)):
        return f"{module}:{name}"
    return "FILE.py:FUNCTION or package.module:function"


def file_of(function: str) -> Path:
    """Return the file that defines a named function, without running any of the user's code."""
    place = function.rpartition(":")[0]
    if not _is_module_name(place):
        return Path(place).expanduser()
    _add_to_sys_path(Path.cwd())
    top, *inner = place.split(".")
    spec = importlib.util.find_spec(top)
    for name in inner:
        spec = PathFinder.find_spec(name, list(spec.submodule_search_locations or ())) if spec else None
    if spec is None or spec.origin is None:
        raise InputError(
            f"{function}: there is no module {place}. Install its package, run from the folder that holds that, or "
            "name its file, as in FILE.py:FUNCTION."
        )
    return Path(spec.origin)


def import_function(key: str, label: str) -> Callable[..., Any]:
    """Import the function that `label` names. `key` is the recipe key that holds `label`, for error messages."""
    place, _, name = label.rpartition(":")
    try:
        path = file_of(label)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"{key}: there is no Python file {path}.")
    try:
        module = importlib.import_module(place) if _is_module_name(place) else _import_file(path.resolve())
        function = getattr(module, name, None)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {path} raised an exception:\n{describe_crash(error)}") from None
    if not callable(function):
        raise InputError(f"{key}: {path} has no function '{name}'.")
    return function


def wanted_arguments(key: str, label: str, function: Callable[..., Any], offered: Collection[str]) -> list[str]:
    """Return the names in `offered` that the function takes. It is refused if it needs any other argument."""
    signature = inspect.signature(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    wanted = [name for name in offered if takes_all or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(wanted))
    except TypeError as error:
        raise InputError(f"{key}: {label}: {error}. It may take any of: {', '.join(offered)}.") from None
    return wanted


def describe_crash(error: BaseException) -> str:
    """Return an exception's traceback, with secrets redacted and without moerl's calls before the user's code."""
    frames, package = traceback.extract_tb(error.__traceback__), str(Path(__file__).parents[1]) + os.sep
    frames[:] = [frame for frame in frames if not frame.filename.startswith("<frozen importlib")]
    users_frames = list(itertools.dropwhile(lambda frame: frame.filename.startswith(package), frames)) or frames[-1:]
    return redact("".join([*traceback.format_list(users_frames), *traceback.format_exception_only(error)]).rstrip())


def describe_result(result: Any) -> str:
    """Return the start of a function's unusable result. It is redacted first, as a cut secret is not recognised."""
    return redact(repr(result))[:80]


def _is_module_name(place: str) -> bool:
    return not place.endswith(".py") and all(part.isidentifier() for part in place.split("."))


def _add_to_sys_path(*folders: Path) -> None:
    sys.path += [folder for folder in dict.fromkeys(map(str, folders)) if folder not in sys.path]


def _import_file(path: Path) -> ModuleType:
    """Import a file. The folders above it become packages, so that relative imports reach any depth."""
    non_packages = (folder for folder in path.parents if not (folder / "__init__.py").exists())
    _add_to_sys_path(path.parent, Path.cwd(), next(non_packages, path.parent))
    name = _ROOT_PACKAGE
    for folder in reversed(path.parents):
        if folder.name:
            name += f".{folder.name.replace('.', '%2E')}"
        if name not in sys.modules:
            package = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
            vars(package).update(
                __path__=[str(folder)], __getattr__=functools.partial(_package_attribute, package, folder)
            )
            sys.modules[name] = package
    return _execute(name if path.stem == "__init__" else f"{name}.{path.stem.replace('.', '%2E')}", path)


def _package_attribute(package: ModuleType, folder: Path, attribute: str) -> Any:
    """Get a name from a package's `__init__.py`, which runs only now: verl's would import Ray and much else."""
    is_module = (folder / f"{attribute}.py").exists() or (folder / attribute).is_dir()
    is_probe = attribute.startswith("_") and attribute.endswith("_") and attribute not in ("__all__", "__version__")
    if is_module or is_probe or not (folder / "__init__.py").exists():
        raise AttributeError(attribute)
    if sys.modules[package.__name__] is package:
        _execute(package.__name__, folder / "__init__.py")
    return getattr(sys.modules[package.__name__], attribute)


def _execute(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
