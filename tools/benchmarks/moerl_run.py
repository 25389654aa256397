"""moerl's side of the benchmark: the loop of `moerl train`, with the in-process engine and default telemetry."""

from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor

from benchmarks import reward
from benchmarks.turns import StepTimer
from benchmarks.workload import GROUP_SIZE, STOP, Workload
from moerl.backend import parallel
from moerl.config.schema import Recipe
from moerl.inference import transformers_engine
from moerl.inference.engine import Prompt, Sampling
from moerl.runs import files
from moerl.runs.directory import RunDirectory
from moerl.supervisor.main import supervising
from moerl.tasks import rl
from moerl.training import step, update
from moerl.training.metrics import MetricsLogger
from moerl.training.probe import Probe

_ENDLESS = 10**6
# The functions whose time counts as telemetry, each with the module or class in which its caller looks it up.
_TELEMETRY = (
    (update, "observe_old_policy"),
    (update, "observe_movement"),
    (step, "summarise_step"),
    (Probe, "measure"),
    (MetricsLogger, "record_layers"),
    (MetricsLogger, "record"),
)


def run(workload: Workload, folder: Path, timer: StepTimer) -> None:
    """Train on the workload without end, and report each step to `timer`."""
    recipe = _recipe(workload, folder)
    _script_the_sampler(workload)
    for owner, name in _TELEMETRY:
        setattr(owner, name, timer.timing("telemetry", getattr(owner, name)))
    record = MetricsLogger.record

    def record_and_wait(metrics_log: MetricsLogger, number: int, metrics: dict[str, float]) -> None:
        record(metrics_log, number, metrics)
        row = RunDirectory(recipe.run_dir).read_metrics()[-1]
        timer.end_step(
            train_seconds=row["time/update"],
            sample_seconds=row["time/collect"],
            sync_seconds=row["time/sync"],
            telemetry_share=timer.seconds["telemetry"] / timer.step_seconds(),
            utilisation=row["speed/utilization"],
            ceiling_tflops=row["speed/ceiling_tflops"],
            computed_tokens=row["speed/tokens"],
            response_length=row["response/length"],
            grad_norm=row["optim/grad_norm"],
        )

    with supervising(recipe) as supervisor, mock.patch.object(MetricsLogger, "record", record_and_wait):
        assert supervisor is not None
        parallel.connect()
        rl.train(supervisor.job)


def _recipe(workload: Workload, folder: Path) -> Recipe:
    files.write_jsonl(folder / "prompts.jsonl", [{"prompt": prompt, "answer": "2"} for prompt in workload.prompts])
    problems = len(workload.groups)
    return Recipe.model_validate(
        {
            "run_dir": str(folder / "run"),
            "model": {"path": str(workload.model)},
            "data": {"train": str(folder / "prompts.jsonl")},
            "reward": {"correctness": f"{reward.__file__}:{reward.first_token.__name__}"},
            "rollout": {
                "engine": "transformers",
                "prompts_per_step": problems,
                "group_size": GROUP_SIZE,
                "max_new_tokens": workload.max_new_tokens,
                "max_concurrent": problems * GROUP_SIZE,  # as TRL does
            },
            "train": {
                "steps": _ENDLESS,
                "updates_per_step": workload.case.updates,
                "max_tokens_per_microbatch": workload.size.max_tokens,
            },
            "mismatch": {"check_at_start": False},  # it would see that the tokens were not drawn
            "checkpoint": {"every": _ENDLESS},
            "cluster": {"trainer_ranks": 1, "max_gpus": 1, "require_fit": False},
            **workload.case.sections,
        }
    )


def _script_the_sampler(workload: Workload) -> None:
    """Make the engine do all the work of sampling, and then return the workload's tokens."""
    generate, sample = transformers_engine.TransformersEngine._generate_rows, transformers_engine._sample

    def scripted(self: Any, rows: tuple[Prompt, ...], sampling: Sampling) -> Any:
        responses = workload.responses_to([tuple(row.ids) for row in rows])
        # A uniform draw tells which row and step it is for.
        by_draw: dict[float, int] = {}
        for row, response in zip(rows, responses, strict=True):
            draws = transformers_engine.uniform_draws(row, len(response)).tolist()
            by_draw.update(zip(draws, response, strict=True))

        def replaced(logprobs: Tensor, uniform: Tensor) -> Tensor:
            drawn = sample(logprobs, uniform)
            return drawn.new_tensor([[by_draw.get(draw, STOP)] for draw in uniform.flatten().tolist()])

        with mock.patch.object(transformers_engine, "_sample", replaced):
            return generate(self, rows, sampling)

    mock.patch.object(transformers_engine.TransformersEngine, "_generate_rows", scripted).start()
