"""Loading a `Recipe` from a YAML file and `key=value` overrides, with errors that name the line at fault.

The warnings at start-up are here too. They are about settings that can run, but are unlikely to do what was meant.
"""

import difflib
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from moerl.config import yaml_text
from moerl.config.equivalents import foreign_hint, verl_hint
from moerl.config.objective import PRESET_KEYS, ObjectiveConfig
from moerl.config.schema import Recipe
from moerl.config.section import EXTENDS, NESTING, RECIPE_CHARACTERS, Section, Trait
from moerl.config.task import Auxiliary, EnvironmentConfig, Source
from moerl.errors import InputError

log = logging.getLogger(__name__)

_QUOTED_CHARACTERS = 200
_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "yaml"
"""The folder of the recipes that come with moerl. A wheel carries the checkout's yaml/ folder as moerl/recipes."""

SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Recipe.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
"""The class of each section, by its name in a recipe."""
KEYS: dict[str, FieldInfo] = {name: field for name, field in Recipe.model_fields.items() if name not in SECTIONS} | {
    f"{name}.{key}": field for name, section in SECTIONS.items() for key, field in section.model_fields.items()
}
"""The field of every key, by its dotted name."""
_RATIO_KEYS = ObjectiveConfig.keys_with(Trait.BOUNDS_RATIO)
_LENGTH_KEYS = ("train.steps", "train.epochs")
_VERBATIM_KEYS = (*Recipe.keys_with(Trait.VERBATIM), "reward.auxiliary.format.pattern")
_SOURCE_PREFIX = re.compile(r"^data\.(train\.(\d+\.)?|eval\.[^.]+\.)")
_ABSENT_KEYS = {
    "extends": "It works only inside a recipe file.",
}
"""What to tell a user who sets one of these keys, which moerl does not have."""


def load_recipe(recipe: str | os.PathLike[str], overrides: Iterable[str] | Mapping[str, Any] = ()) -> Recipe:
    """Load a YAML file, or a shipped recipe by name. `overrides` are `KEY=VALUE` texts, or values by dotted key."""
    if not isinstance(recipe, str | os.PathLike):
        raise TypeError(f"recipe must be a YAML file or a shipped recipe's name, not a {type(recipe).__name__}.")
    if isinstance(overrides, str):
        raise TypeError(f"overrides must be a list or a mapping, such as [{overrides!r}].")
    draft, name = _Draft(), os.fspath(recipe)
    _read_into(draft, _locate(name, Path()), chain=())
    with draft.layer():
        if isinstance(overrides, Mapping):
            for key, value in overrides.items():
                draft.set(key, _as_yaml_would_give(value), f"override '{key}'")
        else:
            given: list[tuple[str, str]] = []
            for override in overrides:
                key, separator, text = override.partition("=")
                if not separator:
                    raise InputError(f"'{override}' is not an override. Write key=value, such as train.steps=10.")
                origin = f"override '{_shortened(override)}'"
                draft.set(key, _override_value(key, text, origin), origin)
                replaced = [said for inner, said in given if key in KEYS and inner.startswith(f"{key}.")]
                draft.dropped += [f"{said} came before {key}, which is set whole" for said in replaced]
                given.append((key, origin))
    try:
        resolved = Recipe.model_validate(draft.nested())
    except ValidationError as error:
        raise InputError(_explain(error.errors(), draft, name)) from None
    for setting in draft.dropped:
        log.info(f"{setting}, so it is dropped.")
    return resolved


def dump_recipe(recipe: Recipe) -> str:
    """Return the recipe as YAML with every key written out, as a run stores it."""
    return yaml_text.dump(recipe.model_dump())


def flatten(recipe: Recipe) -> dict[str, Any]:
    """Return the value of every key, by its dotted name."""
    tree = recipe.model_dump()
    return {key: tree[key.partition(".")[0]][key.partition(".")[2]] if "." in key else tree[key] for key in KEYS}


def meaning_of(field: FieldInfo) -> str:
    """Return a key's docstring on one line."""
    return " ".join((field.description or "").split())


def cautions(recipe: Recipe) -> Iterator[str]:
    """Yield a warning for each setting of an RL recipe that is unlikely to do what was meant."""
    objective, train, freeze_after = recipe.objective, recipe.train, recipe.router.freeze_after
    if objective.kl_in == "reward" and objective.advantage == "zscore":
        yield (
            "With objective.kl_in=reward, z-scoring scales the KL penalty of a tied group up to a full-size "
            "advantage, whatever objective.kl_coef is. objective.advantage=mean or rloo keeps its scale."
        )
    tuned = [key for key in _RATIO_KEYS if getattr(objective, key) != objective.preset_value(objective.name, key)]
    if tuned and train.all_updates == 1:
        keys = " and ".join(f"objective.{key}" for key in tuned)
        yield f"With train.updates_per_step=1 every ratio is 1, so {keys} can have no effect."
    if recipe.lora.rank and recipe.model.starts_random:
        yield "LoRA leaves the random embeddings and output head as they are, so this model will learn very little."
    if freeze_after is not None and freeze_after >= train.steps:
        yield f"router.freeze_after={freeze_after} comes too late to freeze any of train.steps={train.steps}."
    if train.epochs and objective.dynamic_sampling_rounds > 1:
        yield "train.epochs counts only the problems that are trained on. Dynamic sampling draws more than those."
    changed = _non_default_keys(recipe)
    if "sft.batch_size" in changed:
        yield "Only `moerl sft` reads sft.batch_size, so it does nothing here."
    if not recipe.data.eval and (keys := ", ".join(key for key in changed if key.startswith("eval."))):
        yield f"data.eval is empty, so these do nothing: {keys}."


def unused_sandbox(recipe: Recipe, rewards: Collection[str]) -> Iterator[str]:
    """Yield a warning if sandbox keys are set but no code runs in the sandbox.

    `rewards` are those that grade the data sources, which are known only once the data have been read.
    """
    if "code" in rewards or any(environment.name == "python" for environment in recipe.environments):
        return
    if keys := ", ".join(key for key in _non_default_keys(recipe) if key.startswith("sandbox.")):
        yield (
            f"Only the code reward and the Python tool use the sandbox, so these do nothing: {keys}. "
            "Your own functions run outside it."
        )


def unused_by_sft(recipe: Recipe) -> Iterator[str]:
    """Yield a warning of the changed keys that SFT ignores. It is no error, as one recipe may serve RL too."""
    keys = [key for key in _non_default_keys(recipe) if key not in Recipe.keys_with(Trait.READ_BY_SFT)]
    keys += ["data.retire_after"] * bool(recipe.data.retire_after)
    keys += [f"data.eval.{name}.samples" for name, source in recipe.data.eval_sources.items() if source.samples]
    if keys:
        yield f"Only RL reads these keys, so they do nothing here: {', '.join(keys)}."


class _Draft:
    """A recipe before validation: values by dotted key, and where each was set. A later value replaces one whole."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        self.dropped: list[str] = []

    def set(self, key: str, value: Any, origin: str, lines: dict[str, int] | None = None) -> None:
        """Set a section, a key or an entry inside a key. `lines` gives the keys' lines in the file `origin`."""
        place = f"{origin}:{lines[key]}" if lines and key in lines else origin
        if key.count(".") >= NESTING:
            raise InputError(f"{place}: the key is nested more than {NESTING} deep.")
        if key in SECTIONS:
            if not isinstance(value, dict):
                example = next(iter(SECTIONS[key].model_fields))
                raise InputError(f"{place}: '{key}' is a section. Set keys in it, such as {key}.{example}.")
            for inner, inner_value in value.items():
                self.set(f"{key}.{inner}", inner_value, origin, lines)
        elif key in KEYS:
            self.values[key], self.origins[key] = value, place
        elif (outer := _outer_key(key)) in KEYS and (outer == "data.train" or isinstance(KEYS[outer].default, dict)):
            self.set(outer, _with_inner(self.values.get(outer), key.split(".")[2:], value, place), place)
        else:
            raise InputError(f"{place}: unknown key '{key}'.{_suggest_key(key)}")

    @contextmanager
    def layer(self) -> Iterator[None]:
        """Enclose the settings of one file, or all overrides.

        If they give the run's length in steps or in epochs, an earlier length is dropped. If they change the objective,
        the earlier objective's preset values and its ratio's bounds are.
        """
        earlier_origins, earlier_name = dict(self.origins), str(self.values.get("objective.name", "gspo"))
        lengths = {key: self.values.pop(key) for key in _LENGTH_KEYS if key in self.values}
        yield
        if all(self.values.get(key) is None for key in _LENGTH_KEYS):
            self.values = lengths | self.values
        if self.values.get("objective.name", "gspo") == earlier_name:
            return
        for name in sorted({*PRESET_KEYS, *_RATIO_KEYS}):
            key = f"objective.{name}"
            if key not in earlier_origins or self.origins[key] != earlier_origins[key]:
                continue
            is_tuned = self.values[key] != ObjectiveConfig.preset_value(earlier_name, name)
            if is_tuned and name in _RATIO_KEYS:
                self.dropped.append(f"{self.origins[key]}: {key}={self.values[key]} was set for {earlier_name}")
            if not is_tuned or name in _RATIO_KEYS:
                del self.values[key], self.origins[key]

    def nested(self) -> dict[str, Any]:
        """Return the values as a mapping of sections, for `Recipe` to validate."""
        tree: dict[str, Any] = {section: {} for section in SECTIONS}
        for key, value in self.values.items():
            section, _, name = key.rpartition(".")
            (tree[section] if section else tree)[name] = value
        return tree


def _outer_key(key: str) -> str:
    return ".".join(key.split(".")[:2])


def _with_inner(outer: Any, path: list[str], value: Any, place: str) -> Any:
    """Return a copy of `outer`, a list or a mapping, with `value` at `path` inside it."""
    if not path:
        return value
    if isinstance(outer, list):
        if path[0] not in map(str, range(len(outer))):
            raise InputError(f"{place}: a list has no key '{path[0]}'. Give a position from 0, or replace the list.")
        at = int(path[0])
        return [*outer[:at], _with_inner(outer[at], path[1:], value, place), *outer[at + 1 :]]
    if isinstance(outer, str):  # a source, given by its path alone
        outer = {"path": outer}
    mapping = outer if isinstance(outer, dict) else {}
    return mapping | {path[0]: _with_inner(mapping.get(path[0]), path[1:], value, place)}


def _read_into(draft: _Draft, path: Path, chain: tuple[Path, ...]) -> None:
    """Set the keys of a recipe file, after those of the file it extends. `chain` holds the files that extend it."""
    if path.resolve() in chain:
        raise InputError(f"{path}: 'extends' leads back to this file. Break the cycle.")
    if len(chain) > EXTENDS:
        raise InputError(f"{chain[0]}: 'extends' goes through more than {EXTENDS} files.")
    try:
        with path.open("rb") as stream:
            text = stream.read(RECIPE_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(text) > RECIPE_CHARACTERS:
        raise InputError(f"{path}: a recipe may have at most {RECIPE_CHARACTERS:,} characters, counted as bytes.")
    is_stored = path.name == "config.yaml" and _is_file(path.with_name("manifest.json"))  # in a run
    document = yaml_text.parse(text, str(path), by_hand=not is_stored)
    if not isinstance(document, dict):
        raise InputError(f"{path}: a recipe is a mapping with at least run_dir, model.path and data.train.")
    if (parent := document.pop("extends", None)) is not None:
        _read_into(draft, _locate(str(parent), path.parent), (*chain, path.resolve()))
    lines = yaml_text.key_lines(text)
    for section, _, key in (str(name).partition(".") for name in document):
        if isinstance(document.get(section), dict) and key in document[section]:
            raise InputError(f"{path}: {section}.{key} is set both by that name and inside '{section}'. Keep one.")
    with draft.layer():
        for key, value in document.items():
            draft.set(str(key), value, str(path), lines)


def _locate(name: str, beside: Path) -> Path:
    """Find a recipe as a path relative to the folder `beside`, or else among the shipped recipes."""
    for path in (beside / name, SHIPPED / f"{name}.yaml"):
        if _is_file(path):
            return path
    if _is_file(beside / name / "config.yaml"):
        raise InputError(f"{name} is a run. Its recipe is {name}/config.yaml, and its result model.path={name}/model.")
    if _is_file(beside / name / "config.json"):
        raise InputError(f"{name} is a model, not a recipe. Name a recipe, and add model.path={name}.")
    shipped = ", ".join(sorted(str(path.relative_to(SHIPPED).with_suffix("")) for path in SHIPPED.rglob("*.yaml")))
    raise InputError(f"There is no recipe file {beside / name}. Give a YAML path or a shipped recipe: {shipped}.")


def _override_value(key: str, text: str, origin: str) -> Any:
    """Read an override's text. A key of a source is read as the key of `data` that it replaces."""
    if text != "null" and _SOURCE_PREFIX.sub("data.", key) in Recipe.keys_with(Trait.QUOTABLE):
        quoted = re.fullmatch("\"[^\"]*\"|'[^']*'", text)
        return quoted[0][1:-1] if quoted else text
    return text if text != "null" and key in _VERBATIM_KEYS else yaml_text.parse(text, origin)


def _as_yaml_would_give(value: Any) -> Any:
    """Convert a Python value to the plain lists, mappings, numbers and text that the strict schema accepts."""
    if isinstance(value, Mapping):
        return {key: _as_yaml_would_give(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_yaml_would_give, value))
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays, as sweeps make them
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _suggest_key(key: str) -> str:
    """Return the advice that follows the message about an unknown key."""
    if key in _ABSENT_KEYS:
        return f" {_ABSENT_KEYS[key]}"
    if hint := verl_hint(key):
        return f" {hint}"
    same_name = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
    same_name += [known for known in KEYS if known.startswith(f"{key}_")]
    if not same_name and (hint := foreign_hint(key)):
        return f" {hint}"
    matches = same_name or difflib.get_close_matches(key, [*KEYS, *SECTIONS, "extends"], n=1)
    if matches == [section := key.partition(".")[0]] and section in SECTIONS:
        return f" The keys there are {', '.join(known for known in KEYS if known.startswith(f'{section}.'))}."
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else " See docs/configuration.md."


def _explain(errors: list[ErrorDetails], draft: _Draft, recipe_name: str) -> str:
    """Turn pydantic's first error into a message that names the key and the place that set it."""

    def key_of(error: ErrorDetails) -> str:
        location = error["loc"]
        return ".".join(map(str, location[: 2 if location and location[0] in SECTIONS else 1]))

    first, key = errors[0], key_of(errors[0])
    inner = ".".join(str(part) for part in first["loc"] if not str(part).startswith(("<", "[", "list[")))
    if first["type"] == "value_error":
        message = str(first["ctx"]["error"])  # it starts with the key at fault
        if inner.endswith(".environment"):  # a source's own
            return f"{draft.origins[key]}: in {inner.removesuffix('.environment')}, {message}."
        return f"{draft.origins.get(_outer_key(message.split()[0].partition('=')[0]), recipe_name)}: {message}."
    meaning = meaning_of(KEYS[key])
    if first["type"] == "extra_forbidden":
        in_source = EnvironmentConfig if first["loc"][-2] == "environment" else Source
        known = ", ".join((in_source if key.startswith("data.") else Auxiliary).model_fields)
        return f"{draft.origins[key]}: unknown key '{inner}'. The keys there are {known}."
    if inner.endswith("prompt_template") and isinstance(first["input"], dict):
        return f"{draft.origins[key]}: YAML reads the braces of {inner} as a mapping. Put the text in single quotes."
    if inner != key and isinstance(draft.values.get(key), dict | list):
        return f"{draft.origins[key]}: {inner}: {first['msg']}. ({key}: {meaning})"
    if first["type"] == "missing" and key not in draft.values:
        return f"{recipe_name}: '{key}' is required. {meaning}"
    # A union reports once for each of its members.
    expected = dict.fromkeys(error["msg"].removeprefix("Input ") for error in errors if key_of(error) == key)
    example = f", such as [{draft.values[key]}]" if list(expected)[-1].endswith("valid list") else ""
    given = _shortened(repr(draft.values[key]))
    return f"{draft.origins[key]}: {key} is {given}, but {' or '.join(expected)}{example}. ({key}: {meaning})"


def _non_default_keys(recipe: Recipe) -> list[str]:
    """Return the keys that differ from their defaults, outside `run_dir`, `model` and `data`."""
    plain = flatten(Recipe(run_dir=recipe.run_dir, model=recipe.model, data=recipe.data))
    return [key for key, value in flatten(recipe).items() if value != plain[key]]


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113, as pathlib raises for a name that is too long


def _shortened(text: str) -> str:
    return text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}..."
