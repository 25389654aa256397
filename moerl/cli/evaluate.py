"""`moerl eval` and `moerl compare`: evaluate a model on held-out sets, and compare two evaluations.

An evaluation is a training job's step 0, kept in a folder of its own. supervisor/main.py starts it, tasks/evaluate.py
is what its one rank runs, and analysis/evaluation.py computes the figures. analysis/comparison.py compares.
"""

from __future__ import annotations

import json
import logging
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moerl.cli.common import Overrides, RecipeName, print_table
from moerl.config.loading import dump_recipe, load_recipe
from moerl.config.resources import LoraConfig, OffloadConfig, ParallelConfig
from moerl.config.results import ExportConfig
from moerl.config.schema import Recipe
from moerl.config.training import DistillConfig
from moerl.errors import InputError
from moerl.runs import files
from moerl.runs.directory import RunDirectory
from moerl.tasks import EVAL

if TYPE_CHECKING:
    from moerl.analysis.evaluation import Summary

log = logging.getLogger(__name__)

_ARM_HELP = "An evaluation's file or folder, or a run. For several seeds, join them with commas, or quote a pattern."


def evaluate(
    recipe: RecipeName,
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option(help="A new folder for the responses. By default, RUN_DIR/evaluations/N.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the folder and each set's figures as JSON.")] = False,
) -> None:
    """Evaluate model.path, a model or a checkpoint, on the recipe's held-out sets, as training does."""
    resolved = load_recipe(recipe, overrides or [])
    folder, summaries = run_evaluation(resolved, output)
    if as_json:
        sets = {name: asdict(summary) for name, summary in summaries.items()}
        typer.echo(json.dumps({"folder": str(folder), "sets": sets}, indent=2))
        return
    rows = [[name, *figure] for name, summary in summaries.items() for figure in _figures(summary).items()]
    print_table(["Set", "Figure", "Value (95% interval)"], rows)
    typer.echo(f"These are of {resolved.model.path}. Every response is in {folder}, which `moerl compare` takes.")


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=_ARM_HELP)],
    b: Annotated[str, typer.Argument(metavar="B", help="The same.")],
    name: Annotated[str | None, typer.Option("--set", help="The held-out set, if they share several.")] = None,
    step: Annotated[int | None, typer.Option(min=0, help="By default, the last that every run evaluated.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
) -> None:
    """Test whether B is better than A, pairing their scores by problem, or comparing the seeds if there are several."""
    from moerl.analysis import comparison

    result = comparison.compare(*comparison.choose_arms(a, b, name, step))
    if as_json:
        typer.echo(json.dumps(asdict(result), indent=2))
        return
    for label, arm in (("A", result.a), ("B", result.b)):
        typer.echo(f"{label}  {arm.accuracy:.3f}  {', '.join(arm.files)}")
    low, high = result.interval
    seeds = f"{len(result.a.files)} and {len(result.b.files)} seeds on " if result.unit == "seed" else ""
    typer.echo(
        f"B - A = {result.difference:+.3f} (95% interval {low:+.3f} to {high:+.3f}), p = {result.p_value:.2g}, "
        f"over {seeds}{result.problems:,} problems."
    )
    if result.split:
        typer.echo(str(result.split))
    for caveat in result.caveats:
        typer.echo(f"Caution: {caveat}")
    is_format = result.split and result.split.is_mostly_format
    typer.echo(f"{result.verdict} Most of the gain is answer format." if is_format else result.verdict)


def run_evaluation(recipe: Recipe, output: Path | None) -> tuple[Path, dict[str, Summary]]:
    """Evaluate `model.path`. Returns the folder of the responses, and each held-out set's figures."""
    if not recipe.data.eval:
        raise InputError("data.eval is empty, so there is nothing to evaluate. Add data.eval.NAME=FILE.")
    if output is None:
        RunDirectory(recipe.run_dir).require_usable()
    elif output.exists():
        raise InputError(f"--output: {output} exists. Name a new folder.")
    files.require_writable(output or Path(recipe.run_dir), "--output" if output else "run_dir")
    if recipe.warm_start.max_updates:
        log.warning("This evaluates model.path as it is stored, without the recipe's warm start.")
    from moerl.analysis.evaluation import Evaluation
    from moerl.supervisor.main import supervising_temporary_run

    with supervising_temporary_run(_for_sampling_alone(recipe), EVAL) as supervisor:
        supervisor.run_trainer()
        temporary = supervisor.run
        summaries = {name: Evaluation.read(temporary.evaluation(name, 0)).summarise() for name in recipe.data.eval}
        output = output or _next_folder(RunDirectory(recipe.run_dir))
        with files.filling_folder(output) as folder:
            shutil.copytree(temporary.path / "eval", folder / "eval")
            for record in (temporary.manifest, temporary.metrics):
                shutil.copy(record, folder)
            files.write_text(RunDirectory(folder).config, dump_recipe(recipe))
            files.write_json(folder / "summary.json", {name: asdict(summary) for name, summary in summaries.items()})
    return output, summaries


def _figures(summary: Summary) -> dict[str, str]:
    """One held-out set's figures as text, by label."""
    figures = {"problems": f"{summary.problems:,}", f"avg@{summary.samples}": str(summary.accuracy)}
    if summary.samples > 1:
        figures |= {f"pass@{k}": str(estimate) for k, estimate in summary.pass_at.items()}
    if summary.score:
        figures["mean score"] = str(summary.score)
    rates = {"extracted": summary.extracted, "truncated": summary.truncated, "not graded": summary.faults or None}
    figures |= {label: f"{rate:.1%}" for label, rate in rates.items() if rate is not None}
    return figures | {"smallest detectable difference": f"{summary.detectable:.3f}"}


def _for_sampling_alone(recipe: Recipe) -> Recipe:
    """The recipe without training. Its one rank holds no model, so it shares its GPU, and vLLM may have them all."""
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
        export=ExportConfig().model_dump(),
    )


def _next_folder(run: RunDirectory) -> Path:
    return run.evaluations / str(1 + max((int(path.name) for path in run.separate_evaluations()), default=0))
