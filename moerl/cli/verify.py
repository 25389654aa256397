from __future__ import annotations

import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from moerl.cli.common import Overrides, RecipeName, print_table
from moerl.config.loading import load_recipe
from moerl.config.schema import Recipe
from moerl.errors import RunError
from moerl.runs import files
from moerl.tasks import VERIFY

if TYPE_CHECKING:
    from moerl.training.verification import Check


def verify(
    recipe: RecipeName,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict and the checks as JSON.")] = False,
) -> None:
    """Show on this machine that transformers, the trainer and the sampler are one model. Exits 1 if not."""
    resolved = load_recipe(recipe, overrides or [])

    try:
        checks = run_checks(resolved)
    except RunError as error:
        if as_json:
            _print_json([], str(error))
        raise
    from moerl.training.verification import first_fault

    cause = first_fault(checks)
    (_print_json if as_json else _print_table)(checks, cause)
    raise typer.Exit(1 if cause else 0)


def _print_json(checks: list[Check], cause: str | None) -> None:
    rows = [
        asdict(check) | {"figures": {key: n if math.isfinite(n) else None for key, n in check.figures.items()}}
        for check in checks
    ]
    typer.echo(json.dumps({"passed": cause is None, "cause": cause, "checks": rows}, indent=2))


def _print_table(checks: list[Check], cause: str | None) -> None:
    rows = [[own.stage, own.name, "FAIL" if own.fault else "ok" if own.figures else "-", own.summary] for own in checks]
    print_table(["Comparison", "Check", "Result", "Finding"], rows)
    typer.echo(f"FAILED: {cause}." if cause else "PASSED: transformers, the trainer and the sampler are one model.")


def run_checks(recipe: Recipe) -> list[Check]:
    from moerl.supervisor.main import supervising_aside
    from moerl.training.verification import Check

    with supervising_aside(recipe, VERIFY) as supervisor:
        supervisor.run_trainer()
        return [Check(**row) for row in files.read_jsonl(supervisor.run.verification)]
