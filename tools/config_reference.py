"""Rewrites the key tables of docs/configuration.md from the schema: python tools/config_reference.py"""

import json
from pathlib import Path

from moerl.config.loading import KEYS
from moerl.config.objective import PRESET_KEYS
from moerl.config.section import Section
from moerl.config.task import Auxiliary, Source

PAGE = Path(__file__).resolve().parents[1] / "docs/configuration.md"
MARKER = "<!-- Everything below is written by tools/config_reference.py. -->\n"


def render() -> str:
    tables: dict[str, list[str]] = {}
    nested: dict[str, type[Section]] = {"A source": Source, "An auxiliary reward": Auxiliary}
    inner = {f"{title}.{name}": field for title, own in nested.items() for name, field in own.model_fields.items()}
    for key, field in (KEYS | inner).items():
        section, _, name = key.rpartition(".")
        default = "required" if field.is_required() else f"`{json.dumps(field.default).strip('"')}`"
        if section == "objective" and name in PRESET_KEYS:
            default = "by `name`"
        tables.setdefault(section or "Top level", []).append(f"| `{name}` | {default} | {field.description} |\n")
    heading = "| Key | Default | Meaning |\n|---|---|---|\n"
    introduction = PAGE.read_text().partition(MARKER)[0]
    return introduction + MARKER + "".join(f"\n### {name}\n\n{heading}{''.join(rows)}" for name, rows in tables.items())


if __name__ == "__main__":
    PAGE.write_text(render())
