"""An export's model card: a README.md that says what it was trained from, with which recipe, and how it scored.

Cards get published, so the recipe is redacted, and whatever a user wrote appears only as code.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import metadata_load, metadata_save

from moerl.analysis.evaluation import Evaluation
from moerl.config import yaml_text
from moerl.config.loading import load_recipe
from moerl.config.redaction import redact_values
from moerl.config.schema import Recipe
from moerl.models.hf_folder import MODEL_CARD
from moerl.runs import files
from moerl.runs.directory import MANIFEST, RunDirectory, read_progress
from moerl.runs.manifest import evaluation_settings, read_versioned

_RECIPE_FILE = "recipe.yaml"


@dataclass(frozen=True)
class Origin:
    """Where a set of trained weights came from."""

    step: int
    manifest: dict[str, Any]
    settings: dict[str, Any]
    """The recipe's keys that differ from their defaults, without secrets. Empty if the recipe is unknown."""
    run: RunDirectory | None
    """The run that has their evaluations, if it is at hand."""

    @classmethod
    def of_run(cls, run: RunDirectory, recipe: Recipe, step: int) -> Self:
        return cls(step, run.read_manifest(), _settings(recipe), run)

    @classmethod
    def of_checkpoint(cls, checkpoint: Path) -> Self:
        """The origin of a run's checkpoint, which may have been taken out of its run."""
        step, manifest = read_progress(checkpoint).step, read_versioned(checkpoint / MANIFEST)
        run, stored, settings = RunDirectory(checkpoint.parent.parent), checkpoint / _RECIPE_FILE, {}
        is_in_run = run.checkpoint(step) == checkpoint and run.manifest.is_file()
        is_in_run = is_in_run and run.read_manifest()["created"] == manifest["created"]
        if stored.is_file():
            settings = yaml_text.parse(stored.read_bytes(), str(stored), by_hand=False)
        elif is_in_run and run.config.is_file():
            settings = _settings(load_recipe(run.config))
        return cls(step, manifest, settings, run if is_in_run else None)

    @property
    def hub_name(self) -> str | None:
        """The base model's name on the hub, if it came from there."""
        is_from_hub = self.manifest.get("model_revision") and not self.starts_random
        return self.settings.get("model", {}).get("path") if is_from_hub else None

    @property
    def starts_random(self) -> bool:
        """Whether training began with random weights, and took only its architecture and tokenizer from a model."""
        return self.settings.get("model", {}).get("init") == "random"


def store_recipe(checkpoint: Path, recipe: Recipe) -> None:
    """Keep a card's recipe in a checkpoint. Only the job's own environment shows which of its values are secrets."""
    files.write_text(checkpoint / _RECIPE_FILE, yaml_text.dump(_settings(recipe)))


def write_card(folder: Path, origin: Origin, usage: str | None = None) -> None:
    """Write an export's card, keeping any licence that it names. `usage` says how to load an adapter."""
    path, settings, manifest = folder / MODEL_CARD, origin.settings, origin.manifest
    metadata = (metadata_load(path) if path.is_file() else None) or {}
    metadata |= {"library_name": "peft" if usage else "transformers", "tags": ["moerl"]}
    if origin.hub_name:
        metadata["base_model"] = origin.hub_name
    base = _code(settings["model"]["path"]) if settings else "its base model"
    if origin.starts_random:
        base = f"random weights with the architecture of {base}"
    summary = (
        f"This {'LoRA adapter' if usage else 'model'} was trained from {base} up to step {origin.step:,} of "
        f"`moerl {manifest['task']}`, with moerl {manifest['packages']['moerl']}."
    )
    if changed := [name for change in manifest.get("changes", ()) for name in (*change["keys"], *change["contents"])]:
        summary += f" On the way, the run was resumed with changes to {', '.join(map(_code, dict.fromkeys(changed)))}."
    if parent := manifest.get("parent"):
        summary += f" It is a branch, so its first {parent['step']:,} steps followed its parent's recipe."
    name = settings.get("name") or Path(settings.get("run_dir", "")).name
    parts = [f"# {_code(name) if name else 'A model trained with moerl'}", summary]
    if usage:
        parts += ["## Use", usage]
    parts += ["## Evaluation", _evaluation(origin), "## Recipe"]
    if settings:
        parts += ["Other keys have their defaults, and secrets are masked.", fenced(yaml_text.dump(settings), "yaml")]
    else:
        parts.append("The checkpoint was converted apart from its run, which has the recipe.")
    files.write_text(path, "\n" + "\n\n".join(parts) + "\n")
    metadata_save(path, metadata)


def fenced(text: str, language: str) -> str:
    """A Markdown code block that nothing in `text` can end."""
    fence = _backticks(text).ljust(3, "`")
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _code(text: str) -> str:
    ticks, text = _backticks(text), " ".join(text.split())
    return f"`{text}`" if ticks == "`" else f"{ticks} {text} {ticks}"


def _backticks(text: str) -> str:
    """One more backtick than `text` has in a row."""
    return "`" + max(re.findall("`+", text), default="")


def _settings(recipe: Recipe) -> dict[str, Any]:
    settings, objective = recipe.model_dump(exclude_defaults=True), recipe.objective
    # These keys' defaults depend on the objective's name.
    tuned = {key: value for key, value in objective if value != objective.preset_value(objective.name, key)}
    if settings.pop("objective", None) or tuned:
        settings["objective"] = {"name": objective.name} | tuned
    redacted = redact_values(settings)
    redacted["model"]["path"] = recipe.model.path  # a script's variable often holds it too, which would mask it
    return redacted


def _evaluation(origin: Origin) -> str:
    if origin.run is None:
        return "The checkpoint was converted apart from its run, which has any evaluations."
    if origin.manifest["task"] == "sft":
        rows, figures = list(_losses(origin.run, origin.step)), ["Loss"]
    else:
        rows = list(_accuracies(origin.run, origin))
        figures = ["Problems", "Sampling", "Accuracy (95% interval)", "Extracted", "Truncated"]
    if not any(step == str(origin.step) for _, step, *_ in rows):
        return f"The run did not evaluate step {origin.step:,}."
    lines = [["Held-out set", "Step", *figures], ["---"] * (2 + len(figures)), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _losses(run: RunDirectory, last: int) -> Iterator[list[str]]:
    """A row of the table for each held-out set of an SFT run, before training and at the `last` step."""
    rows = [row for row in run.read_metrics() if row["step"] in (0, last)]
    for metric in sorted({metric for row in rows for metric in row if re.fullmatch("eval/.+/loss", metric)}):
        name = _code(metric.split("/")[1])
        yield from ([name, str(row["step"]), f"{row[metric]:.4f}"] for row in rows if row.get(metric) is not None)


def _accuracies(run: RunDirectory, origin: Origin) -> Iterator[list[str]]:
    """The same for an RL run."""
    manifest = origin.manifest
    changed_after = [change["after_step"] for change in manifest.get("changes", ())]
    if manifest.get("parent", {}).get("changes"):
        changed_after.append(manifest["parent"]["step"])
    for name in run.evaluated_sets():
        for step in sorted({0, origin.step}.intersection(run.evaluated_steps(name))):
            summary = Evaluation.read(run.evaluation(name, step)).summarise()
            sampling = f"avg@{summary.samples}"
            if step > max(changed_after, default=-1):  # a manifest has only the latest settings
                sampling += f", {_sampling(evaluation_settings(manifest, name))}"
            extracted = "" if summary.extracted is None else f"{summary.extracted:.1%}"
            figures = [str(summary.accuracy), extracted, f"{summary.truncated:.1%}"]
            yield [_code(name), str(step), f"{summary.problems:,}", sampling, *figures]


def _sampling(settings: dict[str, Any]) -> str:
    temperature, top_p, top_k = (settings[f"eval.{key}"] for key in ("temperature", "top_p", "top_k"))
    parts = [f"temperature {temperature:g}" if temperature else "greedy"]
    if top_p < 1:
        parts.append(f"top-p {top_p:g}")
    if top_k:
        parts.append(f"top-k {top_k}")
    return ", ".join([*parts, f"{settings['eval.max_new_tokens']:,} tokens"])
