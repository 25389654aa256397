import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from moerl.cli.common import Overrides
from moerl.runs import branching
from moerl.runs.directory import RunDirectory

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory. The run may still be going.")]


def doctor(
    run: Run, as_json: Annotated[bool, typer.Option("--json", help="Print a list of the findings.")] = False
) -> None:
    """What broke, when, and what to try. Exits 1 if a finding is fatal."""
    from moerl.doctor.advice import describe
    from moerl.doctor.diagnosis import diagnose
    from moerl.doctor.history import History

    history = History.read(run)
    findings = diagnose(history)
    if as_json:
        typer.echo(json.dumps(list(map(asdict, findings)), indent=2))
    else:
        for finding in findings:
            typer.echo(describe(finding, history) + "\n")
        alarms = sum(finding.is_alarm for finding in findings)
        early = " Most symptoms take ten steps to show." * (history.step < 10)
        typer.echo(f"{alarms or 'No'} alarm{'s' * (alarms != 1)} in {history.step:,} steps.{early}")
    raise typer.Exit(any(finding.severity == "fatal" for finding in findings))


def branch(
    run: Run,
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The new run's folder.")],
    overrides: Overrides = None,
    step: Annotated[int | None, typer.Option(min=0, help="The checkpoint's step. By default the newest.")] = None,
) -> None:
    """Train a new run from a checkpoint of RUN, with changed settings. RUN is left as it is."""
    parent = RunDirectory(run)
    recipe, step = branching.branched_recipe(parent, new, step, overrides or [])
    from moerl.launch import supervisor
    from moerl.launch.branch import lay_out

    supervisor.train(recipe, lay_out(parent, recipe, step))
