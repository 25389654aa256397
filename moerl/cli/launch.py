from typing import Annotated, Literal

import typer

from moerl.cli.common import Overrides, RecipeName
from moerl.config.loading import load_recipe


def launch(
    recipe: RecipeName,
    overrides: Overrides = None,
    executor: Annotated[Literal["local"], typer.Option(help="Where nemo-run starts the job.")] = "local",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the job, and print the task's script.")] = False,
) -> None:
    """Run the RL job through nemo-run."""
    resolved = load_recipe(recipe, overrides or [])
    from moerl.launch import nemo, preflight

    nemo.require_nemo_run()
    preflight.rehearse(resolved)
    script = nemo.train_script(recipe, overrides or [])
    if dry_run:
        typer.echo(script, nl=False)
    else:
        {"local": nemo.run_locally}[executor](script)
