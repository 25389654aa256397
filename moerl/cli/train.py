"""`moerl train` and `moerl sft`: run or resume a training job.

supervisor/preflight.py checks the job, which is all of `--dry-run`, and supervisor/main.py starts and watches its
processes. The ranks run tasks/rl.py or tasks/sft.py.
"""

from typing import Annotated

import typer

from moerl.cli.common import Overrides, RecipeName
from moerl.config.loading import dump_recipe, load_recipe
from moerl.tasks import SFT, TRAIN, TaskSpec

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Check the recipe, model and data, and print the resolved recipe.")
]


def train(recipe: RecipeName, overrides: Overrides = None, dry_run: DryRun = False) -> None:
    """Run the RL job on this machine. The same command resumes it."""
    _run(TRAIN, recipe, overrides, dry_run)


def sft(recipe: RecipeName, overrides: Overrides = None, dry_run: DryRun = False) -> None:
    """Train on the assistant's part of conversations. The same command resumes it."""
    _run(SFT, recipe, overrides, dry_run)


def _run(task: TaskSpec, recipe: str, overrides: list[str] | None, dry_run: bool) -> None:
    resolved = load_recipe(recipe, overrides or [])
    from moerl.supervisor import preflight
    from moerl.supervisor.main import run_job

    if dry_run:
        preflight.dry_run(resolved, task)
        typer.echo(dump_recipe(resolved), nl=False)
    else:
        run_job(resolved, task)
