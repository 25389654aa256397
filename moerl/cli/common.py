"""What the commands share: their usual arguments, and the printing of tables."""

from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory. The run may still be going.")]
RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a shipped recipe.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Changes to the recipe, such as train.steps=10.")
]


def print_table(headings: list[str], rows: list[list[str]], grouped: bool = True) -> None:
    """Print a table, with failed rows in red. If `grouped`, the first column shows only where it changes."""
    table = Table(*headings, box=box.SIMPLE_HEAD)
    for column in table.columns:
        column.overflow = "fold"
    for index, (first, *others) in enumerate(rows):
        is_repeat = grouped and index > 0 and first == rows[index - 1][0]
        table.add_row("" if is_repeat else first, *others, style="red" if "FAIL" in others else None)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
