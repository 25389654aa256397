from typing import Annotated

import typer

from moerl.cli.common import Overrides, RecipeName
from moerl.config.loading import dump_recipe, load_recipe


def train(
    recipe: RecipeName,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the recipe, model and data, and print the resolved recipe.")
    ] = False,
) -> None:
    """Run the RL job on this machine. The same command resumes it."""
    resolved = load_recipe(recipe, overrides or [])
    from moerl.launch import preflight, supervisor

    if dry_run:
        preflight.rehearse(resolved)
        typer.echo(dump_recipe(resolved), nl=False)
    else:
        supervisor.train(resolved)
