"""Functions that a recipe names as `FILE.py:FUNCTION`."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moerl.errors import InputError


def import_function(key: str, path: Path, name: str) -> Callable[..., Any]:
    """`key` is the recipe key that names it."""
    spec = importlib.util.spec_from_file_location(f"moerl_user_{key.partition('.')[0]}_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{key}: there is no Python file {path}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # for the modules beside it
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{key}: importing {path} raised {error!r}.") from None
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{key}: {path} has no function '{name}'.")
    return function
