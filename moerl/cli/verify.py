"""`moerl verify`: check that transformers, the trainer and the sampler compute the same model.

supervisor/main.py starts the ranks, and tasks/verify.py is what they run. training/sampler_check.py gathers the
evidence, and training/verification.py judges it.
"""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from moerl.cli.common import Overrides, RecipeName, print_table
from moerl.config.loading import load_recipe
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
    from moerl.supervisor.main import supervising_temporary_run
    from moerl.training.verification import Check, first_fault

    try:
        with supervising_temporary_run(resolved, VERIFY) as supervisor:
            supervisor.run_trainer()
            checks = [Check(**row) for row in files.read_jsonl(supervisor.run.verification)]
    except RunError as error:
        if as_json:
            _print_json([], str(error))
        raise
    cause = first_fault(checks)
    if as_json:
        _print_json(checks, cause)
    else:
        _print_table(checks, cause)
    raise typer.Exit(1 if cause else 0)


def _print_json(checks: list[Check], cause: str | None) -> None:
    rows = []
    for check in checks:
        figures = {name: value if math.isfinite(value) else None for name, value in check.figures.items()}
        rows.append(asdict(check) | {"figures": figures})
    typer.echo(json.dumps({"passed": cause is None, "cause": cause, "checks": rows}, indent=2))


def _print_table(checks: list[Check], cause: str | None) -> None:
    rows = []
    for check in checks:
        passed = "ok" if check.figures else "-"
        rows.append([check.stage, check.name, "FAIL" if check.fault else passed, check.summary])
    print_table(["Comparison", "Check", "Result", "Finding"], rows)
    typer.echo(f"FAILED: {cause}." if cause else "PASSED: transformers, the trainer and the sampler are one model.")
