import json
from statistics import fmean
from typing import Annotated

import typer

from moerl.cli.common import Overrides, RecipeName, print_table
from moerl.config.loading import load_recipe
from moerl.data.reasoning import CLOSE, is_unfinished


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

    samples, grades = zip(*job.score(resolved, file), strict=True)
    if as_json:
        typer.echo(json.dumps([grade.as_fields() for grade in grades], indent=2))
    else:
        rows = []
        for sample, grade in zip(samples, grades, strict=True):
            notes = [f"{name} {value:.3g}" for name, value in (grade.auxiliary | grade.extras).items()]
            if grade.extracted is False:
                is_cut_off = is_unfinished(sample.reply)
                notes.append(f"unfinished reasoning: no {CLOSE}" if is_cut_off else "no single final answer")
            scores = ["-" if value is None else f"{value:.3g}" for value in (grade.correctness, grade.reward)]
            rows.append([sample.problem.id, *scores, grade.fault.splitlines()[-1] if grade.fault else ", ".join(notes)])
        print_table(["Row", "Correctness", "Reward", "Notes"], rows, grouped=False)
        if graded := [grade for grade in grades if not grade.fault]:
            accuracy, correctness, reward = (
                fmean(getattr(grade, key) for grade in graded) for key in ("accuracy", "correctness", "reward")
            )
            typer.echo(
                f"Over {len(graded):,} rows, accuracy is {accuracy:.3f}, mean correctness is {correctness:.3f} "
                f"and mean reward {reward:.3f}."
            )
    require_few_faults(grades, resolved.reward, file)
