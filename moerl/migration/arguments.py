"""Reading the arguments of verl's `main_ppo` as Hydra would: its options, a config file and the overrides.

Hydra writes its values in OmegaConf's grammar, so OmegaConf reads them. Hydra itself is no dependency, because its
stable releases would hold the math grader to an old ANTLR runtime.
"""

import argparse
import difflib
import re
import uuid
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ConfigDict, TypeAdapter, ValidationError

from moerl.config.equivalents import VERL_DEFAULTS, full_name, table_name
from moerl.errors import InputError

_VERL_CONFIGS = ("ppo_trainer", "ppo_megatron_trainer", "dapo_trainer", "dapo_megatron_trainer")
"""The configs that come with verl and its DAPO recipe. The table has their defaults, so they are never read."""
_LENIENT = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
_OVERRIDE = re.compile(r"(?P<prefix>~|\+{0,2})(?P<key>[\w$/@-]+(\.[\w$/@-]+)*)(=(?P<value>.*))?", re.DOTALL)
_INTERPOLATION = re.compile(r"\$\{[^}]+\}")


@dataclass(frozen=True)
class Setting:
    """One value that the user's command line or config file sets."""

    written: str
    """Its name as the user wrote it."""
    value: Any

    @property
    def name(self) -> str:
        """Its name in the table."""
        return table_name(self.written)


def read_settings(arguments: list[str]) -> list[Setting]:
    """Return the settings that the arguments give, with interpolations resolved and the table's types enforced."""
    options = _parse_options(arguments)
    # Hydra adds ${now:%Y} to OmegaConf's interpolations.
    OmegaConf.register_resolver("now", lambda pattern: f"{datetime.now():{pattern}}", replace=True, use_cache=True)
    try:
        given = OmegaConf.create()
        if options.config_name:
            given = _read_config(options.config_name, [options.config_path, options.config_dir], chain=())
        for override in options.overrides:
            _apply(override, given)
        whole = OmegaConf.merge(_defaults(), given)
    except OmegaConfBaseException as error:
        raise InputError(f"These settings do not make one config: {_first_line(error)}") from None
    return [_resolve(name, value, whole) for name, value in _leaves(OmegaConf.to_container(given))]


def default_of(name: str) -> Any:
    """Return verl's default for a setting of the table."""
    return None if isinstance(default := VERL_DEFAULTS[name], type) else default


def similar_name(written: str) -> str | None:
    """Return the setting of the table that an unknown one may be a misspelling of."""
    close = difflib.get_close_matches(written, map(full_name, VERL_DEFAULTS), n=1, cutoff=0.93)
    return close[0] if close else None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(
            f"{message}. Of Hydra's options, from-verl takes --config-name, --config-path and --config-dir."
        )


def _parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--config-path", "-cp", default=".")
    parser.add_argument("--config-dir", "-cd", default=".")
    return parser.parse_intermixed_args([argument for argument in arguments if argument.strip()])


def _read_config(name: str, folders: list[str], chain: tuple[Path, ...]) -> DictConfig:
    """Read a config file of the user's, with the others that its `defaults` list names."""
    name = name.removesuffix(".yaml")
    # Hydra takes a relative --config-path from the folder of main_ppo.py.
    places = [
        Path(base, Path(folder).expanduser(), f"{name}.yaml") for folder in folders for base in (".", "verl/trainer")
    ]
    if name in _VERL_CONFIGS:
        return OmegaConf.create()
    if (path := next((place for place in places if place.is_file()), None)) is None:
        raise InputError(f"There is no config {places[0]}. Give its folder with --config-path.")
    if path.resolve() in chain:
        raise InputError(f"{path}: its defaults lead back to this file.")
    try:
        own = OmegaConf.load(path)
    except (yaml.YAMLError, UnicodeError, OSError) as error:
        raise InputError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(own, DictConfig):
        raise InputError(f"{path}: a config must be a mapping.")
    entries = list(own.pop("defaults", None) or [])
    layers = []
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        if entry == "_self_":
            layers.append(own)
        elif isinstance(entry, str):
            layers.append(_read_config(entry, [str(path.parent), *folders], (*chain, path.resolve())))
        elif isinstance(entry, DictConfig):  # the choice of a config group, which is reported like an override of it
            layers.append(OmegaConf.create({str(group).split()[-1]: choice for group, choice in entry.items_ex(False)}))
        else:
            raise InputError(f"{path}: its defaults list has {entry!r}, which names no config.")
    merged = OmegaConf.merge(*layers)
    assert isinstance(merged, DictConfig)
    return merged


def _apply(text: str, given: DictConfig) -> None:
    """Apply one override. `+` and `++` need no care, as the keys that exist differ between verl's releases."""
    override = _OVERRIDE.fullmatch(text)
    if not override or (override["value"] is None and override["prefix"] != "~"):
        raise InputError(f"{text[:200]!r} is not KEY=VALUE. Give only what follows verl's own command.")
    value = None if override["prefix"] == "~" else _parse_value(override["key"], override["value"].strip())
    OmegaConf.update(given, override["key"], value, merge=isinstance(value, dict))


def _parse_value(key: str, text: str) -> Any:
    """Read an override's value. Its interpolations stay as they are, since a later override may decide them."""
    hidden = {interpolation: f"_{uuid.uuid4().hex}" for interpolation in _INTERPOLATION.findall(text)}

    def restore(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: restore(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(restore, value))
        for interpolation, stand_in in hidden.items():
            value = value.replace(stand_in, interpolation) if isinstance(value, str) else value
        return value

    if not (plain := _INTERPOLATION.sub(lambda match: hidden[match[0]], text)):
        return ""
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):  # of [a,], which Hydra refuses
            return restore(OmegaConf.create({"text": plain, "value": "${oc.decode:${text}}"}).value)
    except (OmegaConfBaseException, RecursionError):
        raise InputError(
            f"{key}={text[:200]!r} is not one value. Write a list as [a,b], and put other text in quotes that reach "
            "the command. A recipe is one run, so sweeps and Hydra's functions are not read."
        ) from None


def _defaults() -> DictConfig:
    """The table's defaults as a config, for interpolations to refer to."""
    defaults = OmegaConf.create()
    for name in VERL_DEFAULTS:
        OmegaConf.update(defaults, full_name(name), default_of(name))
    return defaults


def _leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict) and value and table_name(name) not in VERL_DEFAULTS:
            yield from _leaves(value, f"{name}.")
        elif key != "_target_":  # the class that verl reads the section into
            yield name, value


def _resolve(written: str, raw: Any, whole: Any) -> Setting:
    name, value = table_name(written), raw
    if "${" in repr(raw):
        try:
            value = OmegaConf.select(whole, written, throw_on_missing=True)
            value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            if name in VERL_DEFAULTS:  # any other is only reported, and can be as it stands
                raise InputError(f"{written}={raw}: {_first_line(error)}. Write its value out.") from None
    return Setting(written, _typed(written, value) if name in VERL_DEFAULTS and value is not None else value)


def _typed(written: str, value: Any) -> Any:
    """Convert a value to the type of its default. One item can stand for a list."""
    default = VERL_DEFAULTS[table_name(written)]
    kind: Any = default if isinstance(default, type) else type(default)
    if isinstance(default, list):
        kind, value = list[type(default[0])], value if isinstance(value, list) else [value]  # type: ignore[misc]
    try:
        return TypeAdapter(kind, config=_LENIENT).validate_python(value)
    except ValidationError as error:
        raise InputError(
            f"{written} is {value!r:.200}, but {error.errors()[0]['msg'].removeprefix('Input ')}."
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].removesuffix(".")
