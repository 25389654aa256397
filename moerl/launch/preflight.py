"""Everything that can be checked before a slow process starts."""

import importlib.util
import json
import logging
import os
import platform
import tempfile
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil
import torch

from moerl.config.cautions import cautions
from moerl.config.job import Placement
from moerl.config.schema import BUILTIN, Recipe
from moerl.data.readers import Dataset, load_dataset
from moerl.data.rendering import Renderer
from moerl.errors import InputError, RunError
from moerl.launch.placement import describe, place
from moerl.models import sources
from moerl.models.spec import ModelSpec
from moerl.objectives.user_loss import UserLoss
from moerl.rewards.grader import Grader, load_grader
from moerl.rollout.vllm_server import require_servable
from moerl.runs import manifest
from moerl.runs.directory import RunDirectory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checked:
    spec: ModelSpec
    placement: Placement
    max_length: int
    """The longest prompt with the longest response."""
    created: datetime
    manifest: dict[str, Any]


def preflight(recipe: Recipe, scratch: Path, launched_ranks: int | None = None, download: bool = True) -> Checked:
    """Writes only to `scratch` and the hub's cache. Without `download`, a hub model's weights go unchecked."""
    run = RunDirectory(recipe.run_dir)
    earlier = _earlier_manifest(run, recipe)
    if recipe.rollout.engine == "vllm" and importlib.util.find_spec("vllm") is None:
        raise InputError("vLLM is not installed. Install moerl's `vllm` extra, or set rollout.engine=transformers.")
    dataset, grader = load_dataset(recipe), load_grader(recipe.reward)
    _check_grader(grader, dataset)
    loss_code = _check_user_loss(recipe)
    for caution in cautions(recipe):
        log.warning(caution)

    model = _locate_description(recipe, scratch, earlier.get("model_revision"))
    spec = ModelSpec.read(model.folder)
    spec.frozen(recipe)
    placement = place(recipe, spec.arch.experts, torch.cuda.device_count(), launched_ranks)
    created = datetime.fromisoformat(earlier["created"]) if earlier else datetime.now().astimezone()
    renderer = Renderer(model.folder, recipe.data, created)
    max_length = _check_sequences(recipe, spec, dataset, renderer)
    if recipe.rollout.engine == "vllm":
        require_servable(spec.arch, recipe.rollout, placement, max_length)

    hashes = _hashes(spec, dataset, renderer, grader, loss_code)
    if earlier:
        manifest.require_same_inputs(run, hashes)
    if not recipe.model.starts_random and (download or model.revision is None):
        sources.locate(recipe.model.path, with_weights=True, revision=model.revision)
        sources.open_model(model.folder, recipe)
    described = earlier or manifest.build_manifest(created, _hardware(), model.revision, hashes)
    return Checked(spec, placement, max_length, created, described)


def rehearse(recipe: Recipe) -> None:
    """The checks alone, and a line on how the job would be placed."""
    with tempfile.TemporaryDirectory(prefix="moerl-") as scratch:
        checked = preflight(recipe, Path(scratch), download=False)
    log.info(describe(checked.placement, recipe.rollout.engine))
    if saved := RunDirectory(recipe.run_dir).saved_progress():
        log.info(f"{recipe.run_dir} would resume after step {saved.step} of {recipe.train.steps}.")


def _earlier_manifest(run: RunDirectory, recipe: Recipe) -> dict[str, Any]:
    """Empty unless there is a run to continue."""
    run.require_usable()
    saved = run.saved_progress()
    if saved is None and not run.read_metrics() and not run.model.exists():
        return {}  # an attempt that failed before it had a result holds nothing to protect
    manifest.require_same_recipe(run, recipe)
    if saved and saved.step > recipe.train.steps:
        raise InputError(f"{run.path} is already at step {saved.step}, past train.steps={recipe.train.steps}.")
    if saved is None and run.model.exists():
        raise InputError(f"{run.path} has a trained model but no checkpoint to continue from. Choose a new run_dir.")
    for record in (run.probe, run.reference) if recipe.needs_reference else (run.probe,):
        if saved and saved.step < recipe.train.steps and not record.exists():
            raise InputError(f"{record} is missing. It records the initial policy: restore it or choose a new run_dir.")
    return run.read_manifest()


def _locate_description(recipe: Recipe, scratch: Path, revision: str | None) -> sources.Located:
    path = recipe.model.path
    if not path.startswith(BUILTIN):
        return sources.locate(path, with_weights=False, revision=revision)
    return sources.create_builtin(path, scratch / "model")


def _check_grader(grader: Grader, dataset: Dataset) -> None:
    if grader.check_problem:
        for problem in dataset.all_problems():
            grader.check_problem(problem)
    try:
        grader.correctness(dataset.train[0], dataset.train[0].answer)
    except RunError as error:
        raise InputError(f"reward.correctness, tried on a gold answer: {error}") from None


def _check_user_loss(recipe: Recipe) -> Path | None:
    """Returns its file, if there is one."""
    if not recipe.objective.is_users:
        return None
    loss = UserLoss(recipe.objective.name)
    loss.rehearse()
    return loss.code


def _check_sequences(recipe: Recipe, spec: ModelSpec, dataset: Dataset, renderer: Renderer) -> int:
    """Returns the longest sequence that the sampler will meet."""
    new_tokens, budget = recipe.rollout.max_new_tokens, recipe.train.max_tokens_per_microbatch
    longest = 0
    for index, problem in enumerate(dataset.all_problems()):
        is_trained = index < len(dataset.train)
        prompt = renderer.encode_prompt(problem)
        answer = renderer.encode_answer(problem) if is_trained and recipe.warm_start.max_updates else []
        if not prompt or max(prompt + answer) >= spec.arch.vocab:
            raise InputError(
                f"{problem.id}: its tokens do not fit the model's vocabulary. Is this the right tokenizer?"
            )
        length = len(prompt) + max(new_tokens, len(answer))
        too_long = f"{problem.id}: {len(prompt)} prompt tokens and up to {length - len(prompt)} response tokens exceed"
        if length > spec.arch.max_positions:
            raise InputError(
                f"{too_long} the model's {spec.arch.max_positions} positions. Lower rollout.max_new_tokens."
            )
        if is_trained and length > budget:
            raise InputError(
                f"{too_long} train.max_tokens_per_microbatch={budget}. Raise it, or lower rollout.max_new_tokens."
            )
        longest = max(longest, length)
    return longest


def _hashes(
    spec: ModelSpec, dataset: Dataset, renderer: Renderer, grader: Grader, loss_code: Path | None
) -> dict[str, str]:
    contents: dict[str, str | bytes] = {
        "model_architecture": json.dumps(asdict(spec.arch)),
        "tokenizer": json.dumps(sorted(renderer.tokenizer.get_vocab().items())),
        "chat_template": renderer.template or "",
        "data": json.dumps([vars(problem) for problem in dataset.all_problems()]),
        "reward_code": grader.code.read_bytes(),
    }
    if loss_code:
        contents["loss_code"] = loss_code.read_bytes()
    return {name: manifest.sha256(content) for name, content in contents.items()}


def _hardware() -> dict[str, Any]:
    return {
        "machine": platform.machine(),
        "cpu_cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
    }
