"""Rewrites the key tables of docs/configuration.md from the schema: python tools/config_reference.py"""

import json
from pathlib import Path

from moerl.config.loading import KEYS, meaning_of
from moerl.config.objective import PRESET_KEYS
from moerl.config.schema import Recipe
from moerl.config.section import Trait
from moerl.config.task import Auxiliary, Source

PAGE = Path(__file__).resolve().parents[1] / "docs/configuration.md"
MARKER = "<!-- Everything below is written by tools/config_reference.py. -->\n"
_LEGEND = """
"On resuming" says whether a key may differ when a run resumes: *freely*, *never*, or *if allowed*, which means that
`checkpoint.allow_changes` must list it. *Without promotion* adds that promotion must be off.
"""
_HEADING = "| Key | Default | On resuming | Meaning |\n|---|---|---|---|\n"


def render() -> str:
    """Return the page: its written introduction, and then one table for each section."""
    fields = KEYS | {f"A source.{name}": field for name, field in Source.model_fields.items()}
    fields |= {f"An auxiliary reward.{name}": field for name, field in Auxiliary.model_fields.items()}
    tables: dict[str, str] = {}
    for key, field in fields.items():
        section, _, name = key.rpartition(".")
        default = "required" if field.is_required() else f"`{json.dumps(field.default).strip('"')}`"
        if section == "objective" and name in PRESET_KEYS:
            default = "by `name`"
        tables.setdefault(section, f"\n### {section or 'Top level'}\n\n{_HEADING}")
        tables[section] += f"| `{name}` | {default} | {_on_resuming(key)} | {meaning_of(field)} |\n"
    return PAGE.read_text().partition(MARKER)[0] + MARKER + _LEGEND + "".join(tables.values())


def _on_resuming(key: str) -> str:
    if key.startswith("A source."):
        return "as `data.train` or `data.eval`"
    if key in Recipe.keys_with(Trait.DEFINES_WEIGHTS):
        return "never"
    if key in Recipe.keys_with(Trait.FIXED_FOR_PROMOTION):
        return "if allowed, without promotion"
    return "freely" if key in Recipe.keys_with(Trait.FREE_ON_RESUME) else "if allowed"


if __name__ == "__main__":
    PAGE.write_text(render())
