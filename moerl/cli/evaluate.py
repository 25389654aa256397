import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from moerl.cli.common import Overrides, RecipeName, print_table
from moerl.config.loading import load_recipe

_ARM = "An evaluation's file or folder, or a run. For several seeds, join them with commas, or quote a pattern."


def evaluate(
    recipe: RecipeName,
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option(help="A new folder for the responses. By default, RUN_DIR/evaluations/N.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the folder and each set's figures as JSON.")] = False,
) -> None:
    """Evaluate model.path on the recipe's held-out sets, as training does."""
    resolved = load_recipe(recipe, overrides or [])
    from moerl.launch import evaluate as job

    folder, summaries = job.evaluate(resolved, output)
    if as_json:
        sets = {name: asdict(summary) for name, summary in summaries.items()}
        typer.echo(json.dumps({"folder": str(folder), "sets": sets}, indent=2))
        return
    rows = []
    for name, own in summaries.items():
        passes = own.pass_at if own.samples > 1 else {}
        rates = {"extracted": own.extracted, "truncated": own.truncated, "not graded": own.faults or None}
        figures = {"problems": f"{own.problems:,}", f"avg@{own.samples}": str(own.accuracy)}
        figures |= {f"pass@{k}": str(estimate) for k, estimate in passes.items()}
        if own.score:
            figures["mean score"] = str(own.score)
        figures |= {label: f"{rate:.1%}" for label, rate in rates.items() if rate is not None}
        figures["smallest detectable difference"] = f"{own.detectable:.3f}"
        rows += [[name, *figure] for figure in figures.items()]
    print_table(["Set", "Figure", "Value (95% interval)"], rows)
    typer.echo(f"These are of {resolved.model.path}. Every response is in {folder}, which `moerl compare` takes.")


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=_ARM)],
    b: Annotated[str, typer.Argument(metavar="B", help="The same.")],
    name: Annotated[str | None, typer.Option("--set", help="The held-out set, if they share several.")] = None,
    step: Annotated[int | None, typer.Option(min=0, help="By default, the last that every run evaluated.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
) -> None:
    """Is B better than A? Pairs their scores by problem, or over several seeds compares the seeds."""
    from moerl.analysis import arms, comparison

    result = comparison.compare(*arms.choose(a, b, name, step))
    if as_json:
        typer.echo(json.dumps(asdict(result), indent=2))
        return
    for label, arm in (("A", result.a), ("B", result.b)):
        typer.echo(f"{label}  {arm.accuracy:.3f}  {', '.join(arm.files)}")
    (low, high), seeds = result.interval, f"{len(result.a.files)} and {len(result.b.files)} seeds on "
    typer.echo(
        f"B - A = {result.difference:+.3f} (95% interval {low:+.3f} to {high:+.3f}), p = {result.p_value:.2g}, "
        f"over {seeds if result.unit == 'seed' else ''}{result.problems:,} problems."
    )
    for caveat in result.caveats:
        typer.echo(f"Caution: {caveat}")
    typer.echo(result.verdict)
