"""`translate`, which makes a recipe of verl's settings, and accounts for every one of them."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import ValidationError

from moerl.config import yaml_text
from moerl.config.equivalents import (
    EQUIVALENTS,
    VERL_DEFAULTS,
    VERL_RELEASE,
    Equivalent,
    Unnecessary,
    full_name,
    without_equivalent,
)
from moerl.config.loading import KEYS, SECTIONS, flatten
from moerl.config.objective import ObjectiveConfig
from moerl.config.redaction import is_named_secret, redact, redact_values
from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.migration.arguments import Setting, default_of, read_settings, similar_name
from moerl.migration.rules import KEEP, RULES, Outcome, Verl

Fate = Literal["carried", "default", "unnecessary", "unsupported"]
_HEADINGS: dict[Fate, str] = {
    "carried": "Carried over",
    "default": f"Taken from the defaults of verl {VERL_RELEASE}, which differ from moerl's",
    "unnecessary": "Unnecessary",
    "unsupported": "UNSUPPORTED, so the recipe differs from your run",
}
_UNUSED = "With your other settings, verl does not use it either"


@dataclass(frozen=True)
class Account:
    """What became of one of verl's settings."""

    setting: Setting
    fate: Fate
    text: str
    """The keys that it became, or else the reason."""
    is_default: bool = False

    def __str__(self) -> str:
        value = redact(_shown(redact_values(self.setting.value)))
        if self.setting.name not in VERL_DEFAULTS and is_named_secret(self.setting.written, value):
            value = "***"
        origin = " (verl's default)" if self.is_default and self.fate == "unsupported" else ""
        return _printable(
            f"{self.setting.written}={value}{origin}{': ' if self.fate == 'unsupported' else ' -> '}{self.text}"
        )


@dataclass(frozen=True)
class Translation:
    """A recipe, by dotted key, and an account of each of the user's settings and of verl's defaults that matter."""

    values: dict[str, Any]
    accounts: list[Account]

    def recipe(self) -> str:
        """Return the recipe as YAML. What is unsupported comes first, as comments, to stay with the file."""
        lines = ["# Translated from verl's settings by `moerl from-verl`."]
        lines += [f"# Unsupported: {account}" for account in self._with("unsupported")]
        return "\n".join(
            [*lines, yaml_text.dump({name: part for name, part in _nested(self.values).items() if part != {}})]
        )

    def report(self) -> str:
        """Return the accounts as text, with the most important last."""
        lines = []
        for fate, heading in _HEADINGS.items():
            if accounts := self._with(fate):
                shown = _by_reason(accounts) if fate == "unnecessary" else map(str, accounts)
                lines += [f"{heading} ({len(accounts)}):", *(f"  {line}" for line in shown), ""]
        return "\n".join([*lines, "Check the recipe with `moerl train RECIPE --dry-run`, which needs no GPU."])

    def _with(self, fate: Fate) -> list[Account]:
        return [account for account in self.accounts if account.fate == fate]


@dataclass(frozen=True)
class _Result:
    """What a row of the table gives, and which of the row's settings went into that."""

    outcome: Outcome
    used: list[str]


def translate(arguments: list[str]) -> Translation:
    """Translate the arguments of verl's `main_ppo`. The recipe is valid, but its model and data are not looked at."""
    settings = read_settings(arguments)
    verl = Verl(settings)
    results = {row.key: _apply(row, verl) for row in EQUIVALENTS if row.verl}
    actual = flatten(_make_valid(results))
    # A key is written if it needs to be, or the user will look for it.
    values = {
        key: value
        for key, value in _values(results).items()
        if value != _moerl_default(key, actual["objective.name"])
        or (value not in (None, [], {}) and any(name in verl.given for name in results[key].used))
    }
    accounts = [_account_for(setting, verl, results, actual) for setting in settings]
    return Translation(values, [*accounts, *_default_accounts(verl, results, values, actual)])


def _apply(row: Equivalent, verl: Verl) -> _Result:
    verl.read.clear()
    if row.key in RULES:
        value = RULES[row.key](verl)
    else:
        (name,) = row.verl
        value = KEEP if verl[name] is None else verl[name]
    return _Result(
        value if isinstance(value, Outcome) else Outcome(value), [name for name in row.verl if name in verl.read]
    )


def _values(results: dict[str, _Result]) -> dict[str, Any]:
    return {key: result.outcome.value for key, result in results.items() if result.outcome.value is not KEEP}


def _nested(values: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {key: value for key, value in values.items() if "." not in key}
    for section in SECTIONS:
        tree[section] = {key.partition(".")[2]: value for key, value in values.items() if key.startswith(f"{section}.")}
    return tree


def _make_valid(results: dict[str, _Result]) -> Recipe:
    """Validate the recipe. A value that moerl refuses is given up in `results`, with the refusal as the reason."""
    while True:
        try:
            return Recipe.model_validate(_nested(_values(results)))
        except ValidationError as error:
            first = error.errors()[0]
        if first["type"] == "value_error":  # its message starts with the key at fault
            reason = str(first["ctx"]["error"])
            key = reason.split()[0].partition("=")[0].removesuffix(":")
        else:
            key = ".".join(map(str, first["loc"][: 2 if first["loc"][0] in SECTIONS else 1]))
            reason = f"{key} {first['msg'].removeprefix('Input ')}"
        if key not in _values(results) or KEYS[key].is_required():
            names = " and ".join(map(full_name, results[key].used)) if key in results else "These settings"
            raise InputError(f"{names} would give an invalid recipe: {reason}.")
        results[key] = replace(results[key], outcome=Outcome(KEEP, reason, tuple(results[key].used)))


def _moerl_default(key: str, objective: str) -> Any:
    if key == "objective.name":
        return KEEP  # it is always written
    if key.startswith("objective."):
        return ObjectiveConfig.preset_value(objective, key.removeprefix("objective."))
    return KEEP if key == "train.steps" else KEYS[key].default  # beside train.epochs, 200 steps are a limit


def _account_for(setting: Setting, verl: Verl, results: dict[str, _Result], actual: dict[str, Any]) -> Account:
    name = setting.name
    if name not in VERL_DEFAULTS:
        return Account(setting, *_without_key(setting, verl))
    if (winner := verl.given[name]) is not setting and winner.value != setting.value:
        return Account(setting, "unnecessary", f"{winner.written} sets the same thing, and takes its place")
    if lost := [key for key, result in results.items() if name in result.outcome.lost]:
        return Account(setting, "unsupported", _loss_of(lost[0], results, actual))
    keys = [key for key, result in results.items() if name in result.used]
    if not keys:
        return Account(setting, "unnecessary", _UNUSED)
    keys = [key for key in keys if results[key].outcome.value is not KEEP] or keys
    return Account(setting, "carried", ", ".join(_key_with_remark(key, results, actual) for key in keys))


def _without_key(setting: Setting, verl: Verl) -> tuple[Fate, str]:
    """The fate of a setting that none of moerl's keys stands for."""
    row = without_equivalent(setting.name)
    if isinstance(row, Unnecessary):
        return "unnecessary", row.reason
    if row is None and setting.value == {}:
        return "unnecessary", "It is empty"
    if row is None:
        similar = similar_name(setting.written)
        return "unsupported", "moerl does not know this setting." + (f" Did you mean {similar}?" if similar else "")
    if row.harmless is not None and setting.value in (None, {}, *row.harmless):
        return "unnecessary", "With this value, verl does what moerl always does"
    if row.switch and not (row.switch in verl.given and verl.given[row.switch].value):
        return "unnecessary", _UNUSED
    return "unsupported", f"{row.reason}."


def _default_accounts(
    verl: Verl, results: dict[str, _Result], values: dict[str, Any], actual: dict[str, Any]
) -> Iterator[Account]:
    """The accounts of verl's defaults that are not honoured, or that alone put a key in the recipe."""
    for key, result in results.items():
        silent = [Setting(full_name(name), default_of(name)) for name in result.used if name not in verl.given]
        for setting in silent:
            if setting.name in result.outcome.lost:
                yield Account(setting, "unsupported", _loss_of(key, results, actual), is_default=True)
        is_notable = key in values or result.outcome.remark
        if is_notable and silent and len(silent) == len(result.used) and not result.outcome.lost:
            yield Account(silent[0], "default", _key_with_remark(key, results, actual), is_default=True)


def _key_with_remark(key: str, results: dict[str, _Result], actual: dict[str, Any]) -> str:
    outcome = results[key].outcome
    return f"{key}={_shown(actual[key])}" + (f" ({outcome.remark})" if outcome.remark and not outcome.lost else "")


def _loss_of(key: str, results: dict[str, _Result], actual: dict[str, Any]) -> str:
    return f"{results[key].outcome.remark}. The recipe has {key}={_shown(actual[key])}."


def _by_reason(accounts: list[Account]) -> Iterator[str]:
    """The settings' names under each reason. Their values do not matter, and may be secret."""
    names = defaultdict(list)
    for account in accounts:
        names[account.text].append(account.setting.written)
    for reason, written in names.items():
        yield _printable(f"{reason}:")
        yield from (f"  {_printable(name)}" for name in written)


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _printable(text: str) -> str:
    """The text on one line, so that it can neither end a YAML comment nor steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
