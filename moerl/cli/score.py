import json
from statistics import fmean
from typing import Annotated

import typer

from moerl.cli.common import Overrides, RecipeName, print_table
from moerl.config.loading import load_recipe


def score(
    recipe: RecipeName,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Rows with the data's columns, and a `response`.")],
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list with each row's grade.")] = False,
) -> None:
    """Apply the recipe's reward to responses in a file. Exits 1 if too many could not be graded."""
    resolved = load_recipe(recipe, overrides or [])
    from moerl.launch import score as job
    from moerl.rewards.grader import require_few_faults

    problems, grades = zip(*job.score(resolved, file), strict=True)
    if as_json:
        typer.echo(json.dumps([grade.as_fields() for grade in grades], indent=2))
    else:
        rows = []
        for problem, grade in zip(problems, grades, strict=True):
            notes = [f"{name} {value:.3g}" for name, value in (grade.auxiliary | grade.extras).items()]
            notes += ["no single final answer"] * (grade.extracted is False)
            scores = ["-" if value is None else f"{value:.3g}" for value in (grade.correctness, grade.reward)]
            rows.append([problem.id, *scores, grade.fault.splitlines()[-1] if grade.fault else ", ".join(notes)])
        print_table(["Row", "Correctness", "Reward", "Notes"], rows, grouped=False)
        if graded := [grade for grade in grades if not grade.fault]:
            means = [fmean(getattr(grade, key) for grade in graded) for key in ("correctness", "reward")]
            typer.echo(f"Over {len(graded):,} rows, mean correctness is {means[0]:.3f} and mean reward {means[1]:.3f}.")
    require_few_faults(grades, resolved.reward, file)
