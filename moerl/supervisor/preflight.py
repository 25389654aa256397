"""The preflight: every check of a recipe, model, data and machine that can be made before a slow process starts."""

import json
import logging
import math
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil
import torch

from moerl.collector.episodes import open_renderer
from moerl.config.loading import unused_sandbox
from moerl.config.schema import Recipe
from moerl.config.task import EnvironmentConfig
from moerl.config.user_code import file_of
from moerl.data.readers import NeedsTemplateError
from moerl.data.rendering import Renderer
from moerl.errors import InputError
from moerl.inference.vllm_command import require_servable
from moerl.models import checkpoint_folder, sources
from moerl.models.blocks import DeltaNet, Mamba
from moerl.models.hf_folder import TensorFiles, has_weights
from moerl.models.identity import describe_architecture
from moerl.models.peft_adapter import adapter_cautions
from moerl.models.spec import ModelSpec, TeacherSpec
from moerl.objectives.loss import needs_reference, stores_reference
from moerl.objectives.policy import UserLoss
from moerl.planning.placement import describe, place, without_servers
from moerl.planning.plan import H100_BYTES, Machine, Plan, Workload, make_plan
from moerl.planning.search import require_fit
from moerl.rewards.grader import Grader, open_pool
from moerl.rewards.sample import Sample
from moerl.runs import manifest
from moerl.runs.directory import RunDirectory
from moerl.runs.resuming import allow_changes_override, find_resumable, find_same_run, without_promotion
from moerl.runtime import machine, vendors
from moerl.runtime.job import Placement
from moerl.runtime.vendors import require_extra
from moerl.supervisor.prepare_data import PreparedData, prepare_demonstrations, prepare_problems
from moerl.supervisor.servers import require_suitable_server
from moerl.tasks import TRAIN, TaskSpec

log = logging.getLogger(__name__)

_CodeFiles = dict[str, list[Path]]
"""The files of the user's functions, by the name of their hash in the manifest."""


@dataclass(frozen=True)
class PreflightResult:
    """What the checks have read and decided, from which the supervisor starts the job."""

    recipe: Recipe
    """The recipe, with `train.steps` as `train.epochs` and the data decide it."""
    work: Workload
    plan: Plan
    renderer: Renderer
    prepared: PreparedData
    teacher: TeacherSpec | None
    created: datetime
    manifest: dict[str, Any]
    resumes_after: int | None
    """The step of the checkpoint to load, or None to start afresh."""

    @property
    def spec(self) -> ModelSpec:
        return self.work.spec

    @property
    def placement(self) -> Placement:
        return self.plan.placement

    def describe_data(self) -> Iterator[str]:
        """Say how many rows there are, and how many steps `train.epochs` comes to, if it is set."""
        yield self.prepared.describe()
        if (train := self.recipe.train).epochs:
            yield f"The run ends at step {train.steps:,}."

    def describe(self, task: TaskSpec) -> Iterator[str]:
        """Say what the job would train on, how it would be placed, and where it would resume."""
        recipe = self.recipe
        yield from self.describe_data()
        yield describe(self.placement, task.engine(recipe))
        if self.resumes_after is not None:
            yield f"{recipe.run_dir} would resume after step {self.resumes_after} of {recipe.train.steps}."


def preflight(
    recipe: Recipe,
    scratch: Path,
    task: TaskSpec = TRAIN,
    launched_ranks: int | None = None,
    download: bool = True,
    gpus_elsewhere: int | None = None,
    inherited: dict[str, Any] | None = None,
    shares_files: bool = True,
) -> PreflightResult:
    """Check the job, read its data, place it on the machine and build its manifest.

    It writes only to `scratch` and the hub's cache. Without `download`, a hub model's weights go unchecked.
    `gpus_elsewhere` counts the GPUs of a job that will run on other machines, whose memory is unknown. Unless this
    one `shares_files` with them, it need not have the job's packages or weights. `inherited` is the manifest of a
    branch's parent.
    """
    run, engine, runs_here = RunDirectory(recipe.run_dir), task.engine(recipe), gpus_elsewhere is None
    if recipe.lora.rank and recipe.warm_start.max_updates and needs_reference(recipe):
        raise InputError(
            "warm_start.max_updates would move the policy from its reference, which under LoRA is the base model. "
            "Warm up with `moerl sft`, and start from its model."
        )
    earlier = find_same_run(run, recipe, task.name)
    has_teacher = task.is_rl and bool(recipe.distill.teacher)
    if shares_files:
        _require_extras(recipe, task, has_teacher)
    if runs_here:
        require_software(recipe)

    origin = earlier.manifest if earlier else inherited or {}
    revision = None if earlier and "model.path" in earlier.changes else origin.get("model_revision")
    model = sources.locate_description(recipe.model.path, scratch, revision)
    spec = ModelSpec.read(model.folder)
    spec.require_usable_by(recipe)
    if runs_here and task.builds_trainer and spec.arch.of_kind(DeltaNet, Mamba):
        machine.require_sound_triton()
    recipe_to_place = recipe if engine else without_servers(recipe)
    target = Machine.here() if gpus_elsewhere is None else Machine(gpus_elsewhere, H100_BYTES, math.inf)
    placement = place(recipe_to_place, spec.arch, target.gpus, launched_ranks)
    if runs_here:
        require_room_for_processes(placement, 0, has_teacher)

    created = datetime.fromisoformat(origin["created"]) if origin else datetime.now().astimezone()
    renderer = open_renderer(model.folder, recipe, created)
    if task.samples and recipe.rollout.stop and not renderer.tokenizer.is_fast:
        raise InputError(f"rollout.stop needs a tokenizer.json, and {model.folder} has none. Remove the key.")
    prepared, code = _prepare(recipe, task, spec, renderer, scratch, is_resuming=earlier is not None)
    if task.keeps_run:
        rows_per_step = recipe.rollout.prompts_per_step if task.samples else recipe.sft.batch_size
        recipe = recipe.with_epochs_as_steps(sum(map(len, prepared.dataset.train)), rows_per_step)
    earlier = find_resumable(run, recipe, task.name, _initial_records(run, recipe) if task.is_rl else [])
    if engine == "vllm":
        served_length = max(prepared.max_length, prepared.eval_length)
        require_servable(spec.arch, recipe, placement, served_length)
        if runs_here:
            for url in recipe.rollout.servers:
                require_suitable_server(url, spec, recipe, placement, served_length)
    if task.is_rl and recipe.promotion.test:
        _require_enough_to_promote(recipe, prepared, has_begun=earlier is not None)
    teacher = _check_teacher(recipe, spec, prepared.max_length, download) if has_teacher else None

    teacher_size = teacher.size if teacher else None
    work = Workload(
        spec,
        prepared.max_length,
        teacher_size,
        is_supervised=not task.samples,
        only_samples=not task.builds_trainer,
        eval_length=prepared.eval_length,
    )
    plan = make_plan(recipe, work, target, launched_ranks)
    placement = plan.placement  # with what follows from the data's lengths
    if runs_here and not work.only_samples:
        require_fit(plan, recipe, work, target, refuses=download and recipe.cluster.require_fit)

    hashes = _hashes(spec, renderer, code) | {"data": prepared.digest}
    is_local = model.revision is None and (shares_files or has_weights(model.folder))
    if not task.builds_trainer and checkpoint_folder.is_checkpoint(model.folder):
        hashes["base_weights"] = checkpoint_folder.require_evaluable(model.folder, recipe)
    elif not recipe.model.starts_random and (download or is_local):
        sources.locate(recipe.model.path, with_weights=True, revision=model.revision)
        sources.open_model(model.folder, recipe)
        stored = TensorFiles(model.folder)
        stored.report_dequantisation()
        hashes["base_weights"] = stored.digest()
    described = manifest.build_manifest(task.name, created, _hardware(), model.revision, hashes)
    described["moe_layers"] = spec.arch.moe_layer_numbers
    described["dense_layers"] = min(spec.arch.moe_layer_numbers, default=spec.arch.layers)
    if task.samples:
        described |= manifest.describe_evaluation(recipe, placement.sampler_dtype, _held_out(prepared))
    if earlier:
        described = earlier.continued(recipe, described)

    for caution in task.cautions(recipe):
        log.warning(caution)
    for caution in adapter_cautions(spec, recipe) if task.keeps_run else ():
        log.warning(caution)
    if task.warns_of_data:
        for remark in prepared.remarks():
            log.warning(remark)
    resumes_after = earlier.step if earlier else None
    return PreflightResult(recipe, work, plan, renderer, prepared, teacher, created, described, resumes_after)


def require_software(recipe: Recipe) -> None:
    """Check this node's driver, compiler and kernel libraries.

    It comes before the job is placed, because a driver that torch cannot use would place it on the CPU.
    """
    machine.require_usable_machine()
    if recipe.model.backend == "te" and torch.cuda.is_available():  # without a GPU, placing the job refuses it
        require_extra("te", "set model.backend=torch")
        vendors.require_loadable()


def require_room_for_processes(placement: Placement, node: int, has_teacher: bool) -> None:
    """Check that the compute mode of each of the node's GPUs admits the processes that are placed on it."""
    gpus = [*range(placement.layout.ranks), *placement.server_gpus]
    if has_teacher:
        gpus.append(placement.teacher_gpu)
    machine.require_compute_mode(gpu % placement.gpus_per_node for gpu in gpus if placement.node_of(gpu) == node)


def _initial_records(run: RunDirectory, recipe: Recipe) -> list[Path]:
    """The files about the initial policy that an RL run needs in order to resume."""
    return [run.probe, run.reference] if stores_reference(recipe) else [run.probe]


def _require_extras(recipe: Recipe, task: TaskSpec, has_teacher: bool) -> None:
    if task.engine(recipe) == "vllm" or has_teacher:
        require_extra("vllm", "set distill.teacher=null" if has_teacher else "set rollout.engine=transformers")
    if recipe.wandb.project and task.keeps_run:
        require_extra("wandb", "set wandb.project=null")
    if recipe.model.backend == "te":
        require_extra("te", "set model.backend=torch")


def _prepare(
    recipe: Recipe, task: TaskSpec, spec: ModelSpec, renderer: Renderer, scratch: Path, is_resuming: bool
) -> tuple[PreparedData, _CodeFiles]:
    """Read the task's problems or demonstrations."""
    try:
        if task.samples:
            return _check_problems(recipe, spec, renderer, scratch)
        with open_pool(recipe.reward) as pool:
            prepared = prepare_demonstrations(recipe, spec.arch, renderer, pool, scratch)
        return prepared, _environment_code([environment for environment in recipe.environments if environment.tools])
    except NeedsTemplateError as error:
        if not is_resuming:
            raise
        path, allowing = (
            RunDirectory(recipe.run_dir).path,
            allow_changes_override(recipe, ".".join(error.key.split(".")[:2])),
        )
        raise InputError(f"{error}, which is how {path} began. To go on with it, add {allowing} too.") from None


def _check_problems(
    recipe: Recipe, spec: ModelSpec, renderer: Renderer, scratch: Path
) -> tuple[PreparedData, _CodeFiles]:
    """Read the problems, and try the loss, the rewards and the environments once each."""
    code: _CodeFiles = {}
    if recipe.objective.is_user_loss:
        loss = UserLoss(recipe.objective.name)
        loss.dry_run()
        code["loss_code"] = [loss.code]
    with open_pool(recipe.reward) as pool:
        grader = Grader(recipe, pool)
        prepared = prepare_problems(recipe, spec.arch, renderer, grader, pool, scratch)
        dataset = prepared.dataset
        first_problems = [problems[0] for problems in (*dataset.train, *dataset.held_out.values())]
        trained = {problems[0].reward for problems in dataset.train}
        for held_out, source in recipe.data.eval_sources.items():
            first = dataset.held_out[held_out][0]
            if source.reward is None and not first.has_agent and (reward := first.reward) not in trained:
                log.warning(
                    f"data.eval.{held_out} is graded by {reward}, which no training source uses. To choose, give it as "
                    "{path: ..., reward: ...}."
                )
        for index, problem in enumerate(first_problems):
            if problem.has_agent:  # the reward may never be asked, and there may be no gold answer
                continue
            gold = Sample.of(problem, problem.gold_response, renderer.encode_response(problem.gold_response))
            if fault := grader.submit([gold], only_correctness=index >= len(dataset.train))()[0].fault:
                raise InputError(f"The reward was tried on a gold answer. {fault}")
        rewards = [problem.reward for problem in first_problems]
        code["reward_code"] = grader.code_files(rewards)
        for caution in unused_sandbox(recipe, rewards):
            log.warning(caution)
    return prepared, code | _environment_code(recipe.environments)


def _environment_code(environments: list[EnvironmentConfig]) -> _CodeFiles:
    """The files of the user's tools, agents and step functions. Without an environment, there is no such hash."""
    files = dict.fromkeys(file_of(name) for environment in environments for name in environment.user_functions)
    return {"environment_code": list(files)} if environments else {}


def _require_enough_to_promote(recipe: Recipe, prepared: PreparedData, has_begun: bool) -> None:
    config = recipe.promotion
    validation, test = prepared.held_out[config.validation or ""], prepared.held_out[config.test or ""]
    if len(test.problems) < config.min_problems:
        advice = (
            f"Go on without promotion: {without_promotion(recipe)}" if has_begun else "Use a larger set, or lower that"
        )
        raise InputError(
            f"promotion.test: {config.test} has {len(test.problems):,} problems, so nothing could pass "
            f"promotion.min_problems={config.min_problems}. {advice}."
        )
    if shared := len(set(validation.fingerprints) & set(test.fingerprints)):
        raise InputError(f"promotion.test: {shared:,} of its prompts are in promotion.validation too. Separate them.")


def _check_teacher(recipe: Recipe, student: ModelSpec, max_length: int, download: bool) -> TeacherSpec:
    assert recipe.distill.teacher is not None
    located = sources.locate(recipe.distill.teacher, with_weights=False)
    teacher = TeacherSpec.read(located.folder, student, recipe.distill.top_k, max_length)
    if download or located.revision is None:
        sources.locate(recipe.distill.teacher, with_weights=True, revision=located.revision)
        if not any(teacher.folder.glob("*.safetensors")):
            raise InputError(f"distill.teacher: {teacher.folder} has no safetensors weights.")
    return teacher


def _hashes(spec: ModelSpec, renderer: Renderer, code: _CodeFiles) -> dict[str, str]:
    """The manifest's hashes of the architecture, the tokenizer, the chat template and the user's code."""
    contents: dict[str, str | bytes] = {
        "model_architecture": describe_architecture(spec),
        "tokenizer": json.dumps(sorted(renderer.tokenizer.get_vocab().items())),
        "chat_template": renderer.template or "",
    }
    contents |= {name: b"".join(path.read_bytes() for path in paths) for name, paths in code.items()}
    return {name: manifest.sha256(content) for name, content in contents.items()}


def _held_out(prepared: PreparedData) -> dict[str, dict[str, str]]:
    """The digest and the reward of each held-out set, for the manifest."""
    return {
        name: {"digest": stats.digest.hexdigest(), "reward": prepared.dataset.held_out[name][0].reward}
        for name, stats in prepared.held_out.items()
    }


def _hardware() -> dict[str, Any]:
    return {
        "machine": platform.machine(),
        "cpu_cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
    }
