"""`moerl train` and `moerl sft`: run or resume a training job.

supervisor/preflight.py checks the job, and supervisor/main.py starts and watches its processes. supervisor/dry_run.py
only checks it. The ranks run tasks/rl.py or tasks/sft.py.
"""

from typing import Annotated

import typer

from moerl.cli.common import Overrides, RecipeName
from moerl.config.loading import dump_recipe, load_recipe
from moerl.errors import InputError
from moerl.tasks import SFT, TRAIN, TaskSpec

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Check the recipe, model and data, and print the resolved recipe.")
]
Gpus = Annotated[
    int | None,
    typer.Option(min=0, max=8, help="With --dry-run: check for nodes of this many H100s, or with 0 for this machine."),
]


def train(recipe: RecipeName, overrides: Overrides = None, dry_run: DryRun = False, gpus: Gpus = None) -> None:
    """Run the RL job on this machine. The same command resumes it."""
    _run(TRAIN, recipe, overrides, dry_run, gpus)


def sft(recipe: RecipeName, overrides: Overrides = None, dry_run: DryRun = False, gpus: Gpus = None) -> None:
    """Train on the assistant's part of conversations. The same command resumes it."""
    _run(SFT, recipe, overrides, dry_run, gpus)


def _run(task: TaskSpec, recipe: str, overrides: list[str] | None, dry_run: bool, gpus: int | None) -> None:
    resolved = load_recipe(recipe, overrides or [])
    if gpus is not None and not dry_run:
        raise InputError("--gpus is for --dry-run. To limit a job's GPUs, set cluster.max_gpus.")
    from moerl.supervisor.dry_run import check_recipe
    from moerl.supervisor.main import run_job

    if dry_run:
        typer.echo(dump_recipe(check_recipe(resolved, task, gpus)), nl=False)
    else:
        run_job(resolved, task)
