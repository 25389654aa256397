import json
import math
from dataclasses import asdict
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from moerl.cli.common import Overrides, RecipeName
from moerl.config.loading import load_recipe
from moerl.verification.report import Check, first_fault


def verify(
    recipe: RecipeName,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict and the checks as JSON.")] = False,
) -> None:
    """Show on this machine that transformers, the trainer and the sampler are one model. Exits 1 if not."""
    resolved = load_recipe(recipe, overrides or [])
    from moerl.launch import verify as job

    checks = job.verify(resolved)
    (_print_json if as_json else _print_table)(checks)
    raise typer.Exit(1 if first_fault(checks) else 0)


def _print_json(checks: list[Check]) -> None:
    rows = [
        asdict(check) | {"figures": {key: n if math.isfinite(n) else None for key, n in check.figures.items()}}
        for check in checks
    ]
    cause = first_fault(checks)
    typer.echo(json.dumps({"passed": cause is None, "cause": cause, "checks": rows}, indent=2))


def _print_table(checks: list[Check]) -> None:
    table = Table("Comparison", "Check", "Result", "Finding", box=box.SIMPLE_HEAD)
    table.columns[-1].overflow = "fold"
    for index, check in enumerate(checks):
        is_new = index == 0 or check.stage != checks[index - 1].stage
        result, style = ("FAIL", "red") if check.fault else ("ok" if check.figures else "-", None)
        table.add_row(check.stage if is_new else "", check.name, result, check.summary, style=style)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
    cause = first_fault(checks)
    typer.echo(f"FAILED: {cause}." if cause else "PASSED: transformers, the trainer and the sampler are one model.")
