"""`moerl launch`: run `moerl train` through nemo-run, on this machine, in Docker or under Slurm.

supervisor/dry_run.py checks the job here first, where it can. launchers/nemo.py builds and submits the task, which
starts in cli/nemo_task.py.
"""

import logging
from typing import Annotated, Any, Literal

import typer

from moerl.cli.common import Overrides, RecipeName
from moerl.config import yaml_text
from moerl.config.loading import load_recipe
from moerl.errors import InputError
from moerl.runtime.vendors import require_extra

log = logging.getLogger(__name__)


def launch(
    recipe: RecipeName,
    overrides: Overrides = None,
    executor: Annotated[Literal["local", "docker", "slurm"], typer.Option(help="Where the job starts.")] = "local",
    option: Annotated[
        list[str] | None,
        typer.Option("--option", "-o", metavar="KEY=VALUE", help="For nemo-run's executor, such as time=4:00:00."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the job, and print what would be run.")] = False,
) -> None:
    """Run the RL job through nemo-run."""
    load_recipe(recipe, overrides or [])  # its errors come before the slow imports
    options = dict(map(_parse_option, option or []))
    require_extra("nemo", "use `moerl train`")
    from moerl.launchers import nemo
    from moerl.supervisor.dry_run import check_launch

    task = nemo.train_task(recipe, overrides or [], executor, **options)
    if executor == "local":
        check_launch(task.recipe)
    elif not task.executor.container_image:  # an image has packages and files that this machine may lack
        if not task.executor.gpus_per_node:
            log.warning("This asks Slurm for no GPUs. To have some, add -o gpus_per_node=N.")
        check_launch(task.recipe, gpus_elsewhere=task.executor.gpus_per_node or 0)
    if dry_run:
        typer.echo(nemo.describe(task), nl=False)
    else:
        nemo.submit([task])


def _parse_option(text: str) -> tuple[str, Any]:
    """Split `-o KEY=VALUE`. Only a list, a mapping, a whole number, a boolean or null is read as YAML."""
    key, equals, value = text.partition("=")
    if not equals or key in ("recipe", "overrides", "executor"):
        raise InputError(f"-o {text}: write a field of nemo-run's executor as KEY=VALUE, such as partition=gpu.")
    is_text = not value.startswith(("[", "{")) and not value.isdigit() and value not in ("true", "false", "null")
    return key, value if is_text else yaml_text.parse(value, f"-o {key}")  # YAML reads 4:00:00 as a number
