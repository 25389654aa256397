"""`Recipe`, the settings of a whole job, with the checks across its sections."""

import logging
import math
import os
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    model_validator,
)

from moerl.config.objective import EntropyConfig, MismatchConfig, ObjectiveConfig, RouterConfig
from moerl.config.resources import ClusterConfig, LoraConfig, OffloadConfig, ParallelConfig, RolloutConfig
from moerl.config.results import (
    CheckpointConfig,
    DoctorConfig,
    EvalConfig,
    EvalProtocol,
    ExportConfig,
    PromotionConfig,
    WandbConfig,
)
from moerl.config.section import Section, Text, Trait
from moerl.config.task import DataConfig, EnvironmentConfig, RewardConfig, SandboxConfig, Source
from moerl.config.training import DistillConfig, ModelConfig, OptimizerConfig, SftConfig, TrainConfig, WarmStartConfig
from moerl.errors import InputError

log = logging.getLogger(__name__)

_Folder = Annotated[Text, AfterValidator(os.path.expanduser)]  # pathlib would raise for an unknown user
_Label = Annotated[str, Field(pattern=r"^\P{Cc}+$", max_length=200)]  # one line, with no control characters


class Recipe(Section):
    """All the settings of a job, validated and frozen. `load_recipe` makes one from a YAML file and overrides."""

    run_dir: Annotated[_Folder, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT, Trait.VERBATIM]
    """The folder in which everything is written. A run that is already there is resumed."""
    name: Annotated[_Label | None, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT, Trait.VERBATIM] = None
    """The run's name in Weights & Biases, the report and the model card. By default it is that of `run_dir`."""
    seed: Annotated[NonNegativeInt, Trait.READ_BY_SFT] = 0
    """The seed of problem order, sampling and random weights. It can never change under LoRA on a random model."""
    model: Annotated[ModelConfig, Trait.READ_BY_SFT]
    data: Annotated[DataConfig, Trait.READ_BY_SFT]
    reward: RewardConfig = RewardConfig()
    environment: Annotated[EnvironmentConfig, Trait.SHAPES_EVALUATION] = EnvironmentConfig()
    sandbox: Annotated[SandboxConfig, Trait.SHAPES_EVALUATION] = SandboxConfig()
    rollout: RolloutConfig = RolloutConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    entropy: EntropyConfig = EntropyConfig()
    mismatch: MismatchConfig = MismatchConfig()
    router: RouterConfig = RouterConfig()
    optimizer: Annotated[OptimizerConfig, Trait.READ_BY_SFT] = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    warm_start: Annotated[WarmStartConfig, Trait.DEFINES_WEIGHTS] = WarmStartConfig()
    sft: Annotated[SftConfig, Trait.READ_BY_SFT] = SftConfig()
    distill: DistillConfig = DistillConfig()
    eval: EvalConfig = EvalConfig()
    promotion: Annotated[PromotionConfig, Trait.FIXED_FOR_PROMOTION] = PromotionConfig()
    doctor: Annotated[DoctorConfig, Trait.FREE_ON_RESUME] = DoctorConfig()
    wandb: Annotated[WandbConfig, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = WandbConfig()
    parallel: Annotated[ParallelConfig, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = ParallelConfig()
    cluster: Annotated[ClusterConfig, Trait.FREE_ON_RESUME] = ClusterConfig()
    lora: Annotated[LoraConfig, Trait.DEFINES_WEIGHTS, Trait.READ_BY_SFT] = LoraConfig()
    offload: Annotated[OffloadConfig, Trait.FREE_ON_RESUME] = OffloadConfig()
    checkpoint: Annotated[CheckpointConfig, Trait.FREE_ON_RESUME] = CheckpointConfig()
    export: Annotated[ExportConfig, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = ExportConfig()

    @property
    def shares_prompts(self) -> bool:
        """Whether the trainer computes a group's prompt only once: `train.share_prompts` with `auto` resolved."""
        return self.model.backend == "torch" and self.train.share_prompts is not False

    @property
    def min_concurrency(self) -> int:
        """The fewest responses that the sampler must decode at once, as a problem's responses are decoded together."""
        of_sources = (source.samples or 1 for source in self.data.eval_sources.values())
        return max(self.rollout.group_size, self.eval.samples, *of_sources)

    @property
    def adapter_obstacle(self) -> str | None:
        """Why no adapter could turn `model.path` into the trained model, if none could."""
        if not self.lora.rank:
            return "without lora.rank, the weights themselves are trained"
        if self.model.starts_random:
            return "its base model is random, and no file holds it"
        if self.router.bias_update:
            return "router.bias_update moves the routers' biases, which an adapter cannot hold"
        return None

    def eval_protocol(self, source: Source | None = None) -> EvalProtocol:
        """Return how a held-out source is sampled, or by default any that has no `samples` of its own."""
        config = self.eval
        samples, temperature = (source.samples if source else None) or config.samples, config.temperature
        if temperature == "auto":
            temperature = self.rollout.temperature if samples > 1 or config.truncates else 0.0
        tokens = config.max_new_tokens or self.rollout.max_new_tokens
        return EvalProtocol(samples, temperature, config.top_p, config.top_k, tokens)

    @property
    def environments(self) -> list[EnvironmentConfig]:
        """The environment of each training or held-out source that has one."""
        return list(filter(None, map(self.environment_of, self.data.sources_by_key.values())))

    def environment_of(self, source: Source) -> EnvironmentConfig | None:
        """Return the environment of a source's problems: its own or else the recipe's. None means a single turn."""
        chosen = source.environment or self.environment
        return chosen.model_copy(update={"max_concurrent": self.environment.max_concurrent}) if chosen.is_on else None

    def evaluates_in(self, step: int) -> bool:
        """Return whether the held-out sets are evaluated after this step. Step 0 is before training."""
        return self.may_evaluate(step) and (step == self.train.steps or step % self.eval.every == 0)

    def may_evaluate(self, step: int) -> bool:
        """Return whether an evaluation of this step is wanted, if one is due or is still owed."""
        return bool(self.data.eval) and (step > 0 or self.eval.at_start)

    def probes_in(self, step: int) -> bool:
        """Return whether drift is measured on the probe batch after this step."""
        return step == self.train.steps or self.evaluates_in(step) or step % self.router.probe_every == 0

    def with_changes(self, **sections: dict[str, Any]) -> Self:
        """Return a copy with these keys of each section replaced, for a command's own use. It is not validated."""
        changed = {name: getattr(self, name).model_copy(update=values) for name, values in sections.items()}
        return self.model_copy(update=changed)

    def with_epochs_as_steps(self, rows: int, rows_per_step: int) -> Self:
        """Return the recipe with `train.steps` cut to what `train.epochs` takes, if that is set, on this many rows."""
        if self.train.epochs is None:
            return self
        needed = math.ceil(Decimal(str(self.train.epochs)) * rows / rows_per_step)
        if (steps := min(self.train.steps, needed)) < needed:
            log.warning(f"train.steps={steps} ends the run first. train.epochs alone would take {needed:,} steps.")
        if (last := max(self.train.profile_steps, default=0)) > steps:
            raise InputError(f"train.profile_steps has step {last}, but train.epochs ends the run at step {steps}.")
        return self.with_changes(train={"steps": steps})

    def require_time_for_sandbox(self) -> None:
        """Refuse a reward timeout that would end a call before the sandbox ends its program."""
        if self.sandbox.timeout >= self.reward.timeout:
            raise InputError("reward.timeout must be above sandbox.timeout, or slow programs would count as faults.")

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        tool_use, sources = self.reward.auxiliary.get("tool_use"), self.data.sources_by_key.values()
        if tool_use and not (tool_use.function or any(map(self.environment_of, self.data.train_sources))):
            raise ValueError("reward.auxiliary.tool_use has no tool to reward. Set environment.name, tools or agent")
        if self.environment.is_on and all(source.environment for source in sources):
            key = next(key for key in ("tools", "agent", "name") if getattr(self.environment, key))
            raise ValueError(f"environment.{key} does nothing, as every source has its own environment. Remove it")
        with_tools = [environment for environment in self.environments if environment.tools]
        if "tools" in self.data.chat_template_kwargs and len(with_tools) == len(sources):
            raise ValueError("data.chat_template_kwargs has tools, which environment.tools replaces. Remove them")
        if self.rollout.stop and self.model.trust_tokenizer_code:
            raise ValueError("rollout.stop needs a standard tokenizer, as the sampler never runs a tokenizer's code")
        if self.data.retire_after and self.reward.control:
            raise ValueError("data.retire_after would let correctness guide a run under reward.control. Set it to null")
        if self.distill.teacher and self.rollout.temperature != 1:
            raise ValueError("distill.teacher is scored at temperature 1, so rollout.temperature must be 1 too")
        return self

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        for key in ("validation", "test"):
            if (name := getattr(self.promotion, key)) is not None and name not in self.data.eval:
                raise ValueError(f"promotion.{key} is '{name}', but data.eval has {list(self.data.eval) or 'no sets'}")
        if self.promotion.validation and not self.eval.at_start:
            raise ValueError(
                "eval.at_start=false skips the evaluation that promotion measures its gain from. Set it to true, or "
                "turn promotion off"
            )
        counts = {f"data.eval.{name}.samples": source.samples or 1 for name, source in self.data.eval_sources.items()}
        for key, samples in ({"eval.samples": self.eval.samples} | counts).items():
            if self.rollout.max_concurrent != "auto" and samples > self.rollout.max_concurrent:
                raise ValueError(f"{key} must not exceed rollout.max_concurrent")
            if self.eval.temperature == 0 and samples > 1:
                raise ValueError(f"{key} would all be the same at eval.temperature=0. Set that to auto")
        return self

    @model_validator(mode="after")
    def _check_resources(self) -> Self:
        if self.offload.trainer is True and (self.rollout.engine != "vllm" or self.cluster.colocate is False):
            raise ValueError(
                "offload.trainer makes room for vLLM on a shared GPU, so it needs rollout.engine=vllm, and "
                "cluster.colocate must not be false"
            )
        if self.offload.activations is True and self.train.recompute is False:
            raise ValueError("offload.activations keeps the inputs of recomputed blocks, so it needs train.recompute")
        if self.lora.rank and self.model.backend == "te":
            raise ValueError("lora.rank needs model.backend=torch: Transformer Engine's experts have no adapters")
        if self.train.share_prompts is True and self.model.backend == "te":
            raise ValueError("train.share_prompts needs model.backend=torch. Set it to auto")
        if self.lora.rank and self.router.freeze_after:
            raise ValueError("router.freeze_after has nothing to wait for: LoRA never trains the routers. Set it to 0")
        if not self.export.merged and self.adapter_obstacle:
            raise ValueError(
                f"export.merged=false would leave no result, as this run has no adapter: {self.adapter_obstacle}"
            )
        return self

    @model_validator(mode="after")
    def _check_servers(self) -> Self:
        cluster, rollout = self.cluster, self.rollout
        is_placed = cluster.rollout_ranks != "auto" or cluster.rollout_tensor > 1
        if rollout.engine != "vllm" and (is_placed or cluster.colocate is False):
            raise ValueError(
                "rollout.engine=transformers samples inside the first trainer rank. "
                "Set cluster.rollout_ranks and cluster.colocate to auto, and cluster.rollout_tensor to 1"
            )
        if rollout.servers and (cluster.rollout_ranks != "auto" or self.offload.trainer is True):
            raise ValueError(
                "rollout.servers have their own GPUs and never sleep. Set cluster.rollout_ranks and offload.trainer "
                "to auto"
            )
        if rollout.max_staleness and self.mismatch.correction == "none" and not self.mismatch.score_centering:
            raise ValueError(
                "rollout.max_staleness needs a mismatch.correction or mismatch.score_centering: they are what corrects "
                "for tokens of older policies"
            )
        return self

    @model_validator(mode="after")
    def _check_one_update(self) -> Self:
        for is_on, setting, purpose in (
            (self.entropy.kl_cov_fraction, "entropy.kl_cov_fraction", "penalises movement from the old policy"),
            (self.router.replay == "trainer", "router.replay=trainer", "holds the old policy's routes"),
            (self.router.shift_coef, "router.shift_coef", "weighs movement from the old policy's routing"),
            (self.router.anchored_to("old"), "router.kl_anchor=old", "penalises movement from the old routing"),
        ):
            if is_on and self.train.all_updates == 1:
                raise ValueError(
                    f"{setting} {purpose}, but with train.updates_per_step=1 the policy being trained is the old "
                    "one, so it would do nothing. Take more updates or passes per step, or turn it off"
                )
        return self

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in self.checkpoint.allow_changes:
            section, _, name = key.partition(".")
            values = getattr(self, section, None)
            if key != "seed" and not (isinstance(values, Section) and name in type(values).model_fields):
                raise ValueError(f"checkpoint.allow_changes has '{key}', which is not a key such as optimizer.lr")
        if self.rollout.prompts_per_step % self.train.updates_per_step:
            raise ValueError(
                f"train.updates_per_step ({self.train.updates_per_step}) must divide "
                f"rollout.prompts_per_step ({self.rollout.prompts_per_step}): every update holds whole groups"
            )
        if self.mismatch.score_centering and self.objective.is_user_loss:
            raise ValueError("mismatch.score_centering needs a built-in objective, whose expected gradient it knows")
        if (last := max(self.train.profile_steps, default=0)) > self.train.steps:
            raise ValueError(f"train.profile_steps has step {last}, past train.steps={self.train.steps}")
        return self
