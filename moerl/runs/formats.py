"""The version of what moerl stores. Each release reads every earlier one."""

from pathlib import Path
from typing import Any

from moerl.errors import InputError
from moerl.runs import files

FORMAT_VERSION = 1


def require_known(path: Path, version: object) -> None:
    if type(version) is not int or version < 1:
        raise InputError(f"{path} has no valid format_version, so it is damaged or is not moerl's.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version}, and this moerl reads up to {FORMAT_VERSION}. Upgrade moerl."
        )


def read_versioned(path: Path) -> dict[str, Any]:
    content = files.read_json(path)
    require_known(path, content.get("format_version"))
    return content
