"""`moerl doctor` and `moerl report`: explain a run from its files, without torch.

doctor/history.py reads the run, doctor/diagnosis.py runs the detectors, and report/page.py writes the page.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from moerl.cli.common import Run


def doctor(
    run: Run, as_json: Annotated[bool, typer.Option("--json", help="Print a list of the findings.")] = False
) -> None:
    """Diagnose a run: what broke, when, and what to try. Exits 1 if a finding is fatal."""
    from moerl.doctor.diagnosis import diagnose
    from moerl.doctor.findings import describe_finding
    from moerl.doctor.history import History

    history = History.read(run)
    findings = diagnose(history)
    if as_json:
        typer.echo(json.dumps(list(map(asdict, findings)), indent=2))
    else:
        for finding in findings:
            typer.echo(describe_finding(finding, history) + "\n")
        alarms = sum(finding.is_alarm for finding in findings)
        noun = "alarm" if alarms == 1 else "alarms"
        early = " Most symptoms take ten steps to show." if history.step < 10 else ""
        if not history.step:
            early = f" No step has finished. If the run failed, {run / 'logs'} has the cause."
        typer.echo(f"{alarms or 'No'} {noun} in {history.step:,} steps.{early}")
    raise typer.Exit(1 if any(finding.severity == "fatal" for finding in findings) else 0)


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Run directories. Several are overlaid.")],
    output: Annotated[Path | None, typer.Option(help="The file. By default, report.html in the first run.")] = None,
    response_mb: Annotated[
        float, typer.Option(min=0, max=100, help="About how many megabytes of the page may be whole responses.")
    ] = 6,
) -> None:
    """Write one offline HTML page: findings, curves, evaluations, expert load, time and searchable rollouts."""
    from moerl.report.page import write_report

    typer.echo(f"Wrote {write_report(runs, output, response_mb * 1e6)}.")
