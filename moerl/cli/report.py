from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Run directories. Several are overlaid.")],
    output: Annotated[Path | None, typer.Option(help="The file. By default, report.html in the first run.")] = None,
) -> None:
    """Write one offline HTML page: findings, curves, evaluations, expert load, time and rollouts."""
    from moerl.report.page import write_report

    typer.echo(f"Wrote {write_report(runs, output)}.")
