import json
from dataclasses import asdict
from typing import Annotated

import typer

from moerl.cli.common import Overrides, RecipeName, print_table
from moerl.config.loading import load_recipe


def audit(
    recipe: RecipeName,
    overrides: Overrides = None,
    problems: Annotated[int, typer.Option(min=0, help="Problems to sample the model on. 0 leaves it out.")] = 64,
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict and the findings as JSON.")] = False,
) -> None:
    """Is RL worth running on this data, reward and model? Exits 1 if not."""
    resolved = load_recipe(recipe, overrides or [])
    from moerl.launch import audit as job

    report = job.audit(resolved, problems)
    if as_json:
        typer.echo(json.dumps(asdict(report), indent=2))
    else:
        subjects = list(dict.fromkeys(own.subject for own in report.findings))
        findings = sorted(report.findings, key=lambda own: subjects.index(own.subject))
        rows = [[own.subject, own.name, own.result.replace("fail", "FAIL"), own.summary] for own in findings]
        print_table(["Subject", "Check", "Result", "Finding"], rows)
        typer.echo(f"{(report.verdict or 'no verdict').upper()}: {report.advice}.")
    raise typer.Exit(0 if report.verdict in ("go", None) else 1)
