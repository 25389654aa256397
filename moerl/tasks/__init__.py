"""The tasks that trainer ranks run, and the table of what each needs from the supervisor.

A command in `moerl.cli` hands its task to the supervisor, whose ranks start in `main` and call the task's entry.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from moerl.config.loading import cautions, unused_by_sft
from moerl.config.schema import Recipe


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """One kind of job. The defaults are those of a short job that samples and keeps nothing."""

    name: str
    """Its command, which a run's manifest records."""
    entry: str
    """The function that every rank calls with the `Job`. It is named, so that the supervisor imports no Megatron."""
    samples: bool = True
    """Whether it starts a sampler and reads problems. Otherwise its data are demonstrations."""
    builds_trainer: bool = True
    keeps_run: bool = False
    """Whether it takes steps in `run_dir`, with checkpoints, an export, a progress bar and W&B."""
    is_rl: bool = False
    """Whether the teacher, the drift probe, the reference, the doctor and promotion apply."""
    cautions: Callable[[Recipe], Iterable[str]] = cautions
    """Gives the warnings about a recipe to show at start-up."""
    warns_of_data: bool = True
    """Whether start-up warns of skipped, repeated and leaked rows."""

    def engine(self, recipe: Recipe) -> str | None:
        """The rollout engine that it uses under this recipe, if any."""
        return recipe.rollout.engine if self.samples else None


TRAIN = TaskSpec(name="train", entry="moerl.tasks.rl:train", keeps_run=True, is_rl=True)
SFT = TaskSpec(name="sft", entry="moerl.tasks.sft:sft", samples=False, keeps_run=True, cautions=unused_by_sft)
VERIFY = TaskSpec(name="verify", entry="moerl.tasks.verify:verify")
EVAL = TaskSpec(name="eval", entry="moerl.tasks.evaluate:evaluate", builds_trainer=False, cautions=lambda _: ())
AUDIT = TaskSpec(name="audit", entry="moerl.tasks.rl:audit", cautions=lambda _: (), warns_of_data=False)

TASKS = {task.name: task for task in (TRAIN, SFT, VERIFY, EVAL, AUDIT)}
