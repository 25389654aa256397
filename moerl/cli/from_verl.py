"""`moerl from-verl`: turn the arguments of verl's `main_ppo` into a recipe.

migration/translation.py does that, by the table in config/equivalents.py.
"""

from pathlib import Path
from typing import Annotated

import typer

from moerl.errors import InputError
from moerl.runs import files

CONTEXT = {"ignore_unknown_options": True}
"""Hydra's options arrive among the arguments."""


def from_verl(
    arguments: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE", help="What follows `python -m verl.trainer.main_ppo`.")
    ],
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the recipe to this new file.")] = None,
) -> None:
    """Print the recipe for a verl command, and on stderr what became of each setting."""
    from moerl.migration.translation import translate

    translation = translate(arguments)
    recipe = translation.recipe()
    if output is None:
        typer.echo(recipe, nl=False)
    elif output.exists() and (not output.is_file() or output.read_bytes() != recipe.encode()):
        raise InputError(f"--output: {output} exists. Remove it, or name another file.")
    else:
        files.require_writable(output.parent, "--output")
        files.write_text(output, recipe)
    typer.echo(translation.report(), err=True)
