"""Starting a job through another launcher: the user's own torchrun, or nemo-run.

The names here are public, and the scripts in the repository's `launchers/` are made of them. Each imports its module,
`torchrun` or `nemo`, only when it is called, so that importing this package needs neither torch nor nemo-run.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from moerl.config.schema import Recipe
from moerl.runtime import vendors
from moerl.runtime.reporting import user_facing
from moerl.runtime.vendors import require_extra

if TYPE_CHECKING:
    from moerl.launchers.nemo import Task

__all__ = ["submit", "train_task", "train_under_torchrun", "user_facing"]


def train_under_torchrun(recipe: Recipe) -> None:
    """Run the whole RL job on one node, in ranks that torchrun has started. Every rank calls it."""
    from moerl.launchers import torchrun

    if recipe.model.backend == "te":  # before the ranks meet, which imports Megatron
        require_extra("te", "set model.backend=torch")
        vendors.load()
    torchrun.train_under_torchrun(recipe)


def train_task(
    recipe: str, overrides: Sequence[str] = (), executor: Literal["local", "docker", "slurm"] = "local", **options: Any
) -> "Task":
    """A nemo-run task for `submit`, which runs `moerl train` in this folder. `options` are fields of the executor."""
    require_extra("nemo", "use `moerl train`")
    from moerl.launchers import nemo

    return nemo.train_task(recipe, overrides, executor, **options)


def submit(tasks: Iterable["Task"], title: str = "moerl") -> None:
    """Run the tasks as one nemo-run experiment, and wait. Slurm gets them all at once; elsewhere they run in order."""
    require_extra("nemo", "use `moerl train`")
    from moerl.launchers import nemo

    nemo.submit(tasks, title)
