"""`moerl eval`: a training job's step 0, kept in a folder of its own."""

import logging
import shutil
from dataclasses import asdict
from pathlib import Path

from moerl.analysis.evaluation import Evaluation, Summary
from moerl.config.fitting import LoraConfig, OffloadConfig, ParallelConfig
from moerl.config.loading import dump_recipe
from moerl.config.schema import DistillConfig, Recipe
from moerl.errors import InputError
from moerl.launch.supervisor import supervising_aside
from moerl.runs import files
from moerl.runs.directory import RunDirectory

log = logging.getLogger(__name__)


def evaluate(recipe: Recipe, output: Path | None) -> tuple[Path, dict[str, Summary]]:
    """Where the responses were saved, and each held-out set's figures."""
    if not recipe.data.eval:
        raise InputError("data.eval is empty, so there is nothing to evaluate. Add data.eval.NAME=FILE.")
    if output is None:
        RunDirectory(recipe.run_dir).require_usable()
    elif output.exists():
        raise InputError(f"--output: {output} exists. Name a new folder.")
    files.require_writable(output or Path(recipe.run_dir), "--output" if output else "run_dir")
    if recipe.warm_start.max_updates:
        log.warning("This evaluates model.path as it is stored, without the recipe's warm start.")

    with supervising_aside(for_sampling_alone(recipe), "eval") as supervisor:
        supervisor.run_trainer()
        aside = supervisor.run
        summaries = {name: Evaluation.read(aside.evaluation(name, 0)).summarise() for name in recipe.data.eval}
        output = output or _next_folder(RunDirectory(recipe.run_dir))
        with files.building_folder(output) as folder:
            shutil.copytree(aside.path / "eval", folder / "eval")
            for record in (aside.manifest, aside.metrics):
                shutil.copy(record, folder)
            files.write_text(RunDirectory(folder).config, dump_recipe(recipe))
            files.write_json(folder / "summary.json", {name: asdict(own) for name, own in summaries.items()})
    return output, summaries


def for_sampling_alone(recipe: Recipe) -> Recipe:
    """The one rank holds no model, so it shares its card, and vLLM may have them all."""
    shares = recipe.rollout.engine == "vllm" and not recipe.rollout.servers
    return recipe.with_changes(
        cluster={"trainer_ranks": 1, "colocate": True if shares else "auto"},
        rollout={"max_staleness": 0},
        warm_start={"max_updates": 0},
        distill=DistillConfig().model_dump(),
        router={"freeze_after": None},
        parallel=ParallelConfig().model_dump(),
        offload=OffloadConfig().model_dump(),
        lora=LoraConfig().model_dump(),
    )


def _next_folder(run: RunDirectory) -> Path:
    return run.evaluations / str(1 + max((int(path.name) for path in run.separate_evaluations()), default=0))
