"""Rewrites the tables of docs/migrating.md from moerl/config/equivalents.py: python tools/migration_page.py"""

from collections.abc import Iterable
from pathlib import Path

from moerl.config.equivalents import EQUIVALENTS, SYNONYMS, UNNECESSARY, UNSUPPORTED, VERL_RELEASE

PAGE = Path(__file__).resolve().parents[1] / "docs/migrating.md"
MARKER = "<!-- Everything below is written by tools/migration_page.py. -->\n"
_SETTINGS = f"""
## Settings

verl's names are those of release {VERL_RELEASE}, where `actor`, `model`, `ref` and `rollout` are under
`actor_rollout_ref`. TRL's are arguments of `GRPOConfig` or `GRPOTrainer`.
[Configuration](configuration.md#keys) says what each of moerl's keys means.
"""
_SYNONYMS = """
### verl's other names

verl's earlier releases and its Megatron back end name some of these settings and sections differently.
Those names translate too.
"""
_UNSUPPORTED = """
### Unsupported settings of verl's

These are reported only if your script turns them on.
A setting that is in none of this page's tables is reported as unsupported too.
"""


def render() -> str:
    """Return the page: its written introduction, and then the tables."""
    settings = (
        (f"`{row.key}`", _names(row.verl), _names(row.trl.split()), _names(row.slime.split()), row.note)
        for row in EQUIVALENTS
    )
    parts = [
        PAGE.read_text().partition(MARKER)[0] + MARKER + _SETTINGS,
        _table(("moerl", "verl", "TRL", "slime", "Note"), settings) + _SYNONYMS,
        _table(("Name", "Stands for"), ((f"`{other}`", f"`{name}`") for other, name in SYNONYMS.items()))
        + _UNSUPPORTED,
        _table(("Settings", "Why"), ((_names(row.patterns.split()), row.reason) for row in UNSUPPORTED)),
        "### Unnecessary settings of verl's\n",
        _table(("Settings", "Why"), ((_names(row.patterns.split()), row.reason) for row in UNNECESSARY)),
    ]
    return "\n".join(parts)


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |\n" for cells in (headings, *rows))
    return "".join([head, "|---" * len(headings) + "|\n", *body])


if __name__ == "__main__":
    PAGE.write_text(render())
