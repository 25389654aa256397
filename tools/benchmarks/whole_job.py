"""A whole RL job on random weights, whose pace can be measured. Nothing is downloaded."""

from pathlib import Path
from statistics import fmean

import yaml

from benchmarks import workload
from moerl.models.sources import byte_tokenizer
from moerl.runs.directory import RunDirectory

_WARM_UP_STEPS = 3


def write_recipe(folder: Path, size: workload.Size, problems: int, new_tokens: int, steps: int) -> Path:
    """Write a recipe and its model's config into `folder`, and return the recipe's path.

    The reward is a coin toss, so that nearly every group has a gradient.
    """
    model = folder / "model"
    size.config.save_pretrained(model)
    byte_tokenizer().save_pretrained(model)
    recipe = {
        "run_dir": str(folder / "run"),
        "model": {"path": str(model), "init": "random"},
        "data": {"train": "builtin:addition"},
        "reward": {"correctness": "exact", "control": "random"},
        "rollout": {"prompts_per_step": problems, "group_size": 8, "max_new_tokens": new_tokens},
        "train": {"steps": steps, "updates_per_step": 2, "max_tokens_per_microbatch": size.max_tokens},
        "checkpoint": {"every": steps},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def pace(run: RunDirectory, staleness: int) -> dict[str, float]:
    """Measure a finished run's speed by the wall clock.

    It leaves out the first steps, and the last `staleness` steps, during which nothing more is sampled.
    """
    rows = {row["step"]: row for row in run.read_metrics()}
    first, last = _WARM_UP_STEPS, max(rows) - staleness
    start, end = (run.rollouts(step).stat().st_mtime for step in (first, last))
    timed = [rows[step] for step in range(first + 1, last + 1)]
    responses = len(run.rollouts(last).read_text().splitlines())
    return {
        "steps_per_minute": 60 * len(timed) / (end - start),
        "response_tokens_per_second": responses * sum(row["response/length"] for row in timed) / (end - start),
        **{f"{part}_seconds": fmean(row[f"time/{part}"] for row in timed) for part in ("collect", "update", "sync")},
    }
