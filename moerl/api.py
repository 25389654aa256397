"""The public Python API, which `moerl` exports. It imports torch only once a job starts.

`train`, `sft` and `evaluate` are the commands as functions. Each waits for its job, whose work happens in other
processes. `read_run` opens a run directory.

`Reward`, `Environment` and `Loss` are the types of the functions that a recipe can name as `FILE.py:FUNCTION`. moerl
passes by name whichever arguments one takes. A later release may offer more, so a function that is checked against one
of these types should end with `**_`.
"""

import os
from collections.abc import Awaitable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from moerl.analysis.evaluation import Estimate as Estimate
from moerl.analysis.evaluation import Evaluation
from moerl.analysis.evaluation import Summary as Summary
from moerl.config.loading import load_recipe as load_recipe
from moerl.config.schema import Recipe as Recipe
from moerl.doctor.diagnosis import diagnose
from moerl.doctor.findings import Finding as Finding
from moerl.doctor.history import History
from moerl.errors import InputError as InputError
from moerl.errors import MoerlError as MoerlError
from moerl.errors import RunError as RunError
from moerl.errors import StoppedError as StoppedError
from moerl.runs import files
from moerl.runs.directory import RunDirectory
from moerl.tasks import SFT, TRAIN, TaskSpec

if TYPE_CHECKING:
    from torch import Tensor


class Reward(Protocol):
    """A user's reward function, for `reward.correctness`, in verl's form.

    It returns a number, or a mapping with `score` and perhaps `acc`.
    """

    def __call__(
        self, *, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any
    ) -> float | Mapping[str, Any] | Awaitable[float | Mapping[str, Any]]: ...


class Environment(Protocol):
    """A user's step function, for `environment.name`.

    It returns what the model reads next. None ends the episode, and so does a mapping with its `score`.
    """

    def __call__(
        self, *, reply: str, messages: list[dict[str, Any]], answer: Any, row: dict[str, Any], state: dict[str, Any]
    ) -> str | Mapping[str, Any] | Awaitable[str | Mapping[str, Any] | None] | None: ...


class Loss(Protocol):
    """A user's policy loss, for `objective.name`.

    Each tensor has an entry for each response token, as have the losses and any clip mask that it returns.
    """

    def __call__(
        self,
        *,
        logprobs: "Tensor",
        old_logprobs: "Tensor",
        sampler_logprobs: "Tensor",
        advantages: "Tensor",
        entropy: "Tensor",
        sequence: "Tensor",
        response_lengths: "Tensor",
        sequence_log_ratio: "Tensor",
    ) -> "Tensor | tuple[Tensor, Tensor]": ...


class Run:
    """A run directory, opened by `read_run`. Every call reads the files afresh, so it follows a run in progress."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory

    @property
    def path(self) -> Path:
        return self._directory.path

    def recipe(self) -> Recipe:
        """The resolved recipe that the run was last started with."""
        return load_recipe(self._directory.config)

    def manifest(self) -> dict[str, Any]:
        """The contents of manifest.json."""
        return self._directory.read_manifest()

    def metrics(self) -> list[dict[str, Any]]:
        """The metrics, as one row for each step, in order."""
        return self._directory.read_metrics()

    def rollouts(self, step: int) -> list[dict[str, Any]]:
        """The saved rollouts of one step, as one row for each response."""
        if not (path := self._directory.rollouts(step)).is_file():
            raise InputError(f"{self.path} has no rollouts of step {step}.")
        return files.read_jsonl(path)

    def evaluations(self, name: str) -> dict[int, Summary]:
        """The figures of one held-out set, by step."""
        run = self._directory
        if name not in run.evaluated_sets():
            raise InputError(f"{self.path} has not evaluated '{name}'. It has: {run.evaluated_sets()}.")
        return {step: Evaluation.read(run.evaluation(name, step)).summarise() for step in run.evaluated_steps(name)}

    def findings(self) -> list[Finding]:
        """What `moerl doctor` finds in the run."""
        return diagnose(History.read(self.path))

    def checkpoints(self) -> dict[int, Path]:
        """The checkpoints' folders, by step."""
        return {step: self._directory.checkpoint(step) for step in self._directory.checkpoint_steps()}

    def model(self) -> Path | None:
        """The folder of the final weights, once the run has finished and if it has written them."""
        return self._directory.model if self._directory.exported_step() == self.recipe().train.steps else None

    def adapter(self) -> Path | None:
        """The folder of a LoRA run's final adapter, likewise."""
        run = self._directory
        return run.adapter if run.exported_step(run.adapter) == self.recipe().train.steps else None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def read_run(path: str | os.PathLike[str]) -> Run:
    """Open a run directory. Raises `InputError` if the folder is not one."""
    directory = RunDirectory(Path(path))
    directory.require_run()
    return Run(directory)


def train(recipe: Recipe) -> Run:
    """`moerl train`: run or resume the RL job."""
    return _run(recipe, TRAIN)


def sft(recipe: Recipe) -> Run:
    """`moerl sft`: run or resume supervised training."""
    return _run(recipe, SFT)


def evaluate(recipe: Recipe, output: str | os.PathLike[str] | None = None) -> dict[str, Summary]:
    """`moerl eval`: evaluate `model.path`, and return each held-out set's figures.

    The responses go to the new folder `output`, or under `run_dir`.
    """
    _require_recipe(recipe)
    from moerl.cli.evaluate import run_evaluation

    return run_evaluation(recipe, None if output is None else Path(output))[1]


def _run(recipe: Recipe, task: TaskSpec) -> Run:
    _require_recipe(recipe)
    from moerl.supervisor.main import run_job

    run_job(recipe, task)
    return read_run(recipe.run_dir)


def _require_recipe(recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"Expected a Recipe, not {type(recipe).__name__}. Make one with moerl.load_recipe.")
