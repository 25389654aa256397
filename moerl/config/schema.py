"""The recipe, and those of its sections that have no file of their own."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from moerl.config.objective import EntropyConfig, MismatchConfig, ObjectiveConfig, RouterConfig
from moerl.config.resources import ClusterConfig, LoraConfig, OffloadConfig, ParallelConfig, RolloutConfig
from moerl.config.section import BUILTIN, FileName, Fraction, Section, Text, Trait
from moerl.config.task import DataConfig, EnvironmentConfig, RewardConfig, SandboxConfig
from moerl.errors import InputError

# FOLD: The keys that say whether a run worked: evaluation, promotion, the doctor's watch and tracking.
_Share = Annotated[float, Field(ge=0, le=1)]


class EvalConfig(Section):
    every: Annotated[PositiveInt, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = 20
    """Steps between evaluations. There is always one before the first step and one after the last."""
    max_problems: Annotated[PositiveInt | None, Trait.FIXED_FOR_PROMOTION, Trait.READ_BY_SFT] = None
    """Use only the first problems of each held-out set. Rows that repeat a prompt are one problem."""
    samples: Annotated[PositiveInt, Trait.FIXED_FOR_PROMOTION, Trait.SHAPES_EVALUATION] = 1
    """Responses to each problem: the n of avg@n, and the largest k of pass@k."""
    temperature: Annotated[NonNegativeFloat | Literal["auto"], Trait.FIXED_FOR_PROMOTION] = "auto"
    """0 is greedy. `auto` is 0 for one sample, and otherwise `rollout.temperature`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.temperature == 0 and self.samples > 1:
            raise ValueError("eval.samples would all be the same at eval.temperature=0. Set that to auto")
        if self.temperature != "auto" and 0 < self.temperature < 0.01:
            raise ValueError("eval.temperature must be 0, or at least 0.01")
        return self


class PromotionConfig(Section):
    validation: FileName | None = None
    """The set in `data.eval` that chooses the best checkpoint, which is then never rotated away. `null` is off."""
    test: FileName | None = None
    """Another set in `data.eval`, on which that checkpoint is compared with step 0."""
    min_gain: NonNegativeFloat = 0.0
    """The whole 95% interval of that gain must lie above this."""
    min_problems: Annotated[int, Field(ge=2)] = 500
    """The fewest problems that the test set may have."""
    max_tied_groups: _Share = 0.9
    """The most `reward/tied_groups`, on average over the checkpoint's last ten steps."""
    max_drift_kl: PositiveFloat = 0.5
    """The most `policy/drift_kl`."""
    max_format_errors: _Share = 0.05
    """The largest share of validation responses that may be truncated, and the largest that may lack one answer."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_idle("promotion", "validation", *list(type(self).model_fields)[1:])
        if self.validation and self.test in (None, self.validation):
            raise ValueError(
                "promotion.test must name another set than promotion.validation: the best of many checkpoints "
                "flatters itself on the set that chose it"
            )
        return self


class DoctorConfig(Section):
    stop_on_fatal: bool = True
    """On NaN, a broken weight sync or no reward at all, save the state and the batch, and stop. Otherwise only warn."""
    zero_reward_steps: PositiveInt = 20
    """Steps in a row with no reward, and no teacher, that are fatal."""


class WandbConfig(Section):
    project: Text | None = None
    """Mirror the recipe and the metrics to this Weights & Biases project. It needs the `wandb` extra."""


class ModelConfig(Section):
    path: Annotated[Text, Trait.NAMES_MODEL, Trait.VERBATIM]
    """Hub name, folder, or `builtin:tiny-moe`."""
    init: Annotated[Literal["auto", "random"], Trait.DEFINES_WEIGHTS] = "auto"
    """`auto` loads the stored weights. `random` draws them from `seed`, as a built-in model always does."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], Trait.DEFINES_WEIGHTS] = "auto"
    """Precision of weights and activations. `auto` is bfloat16 on a GPU and float32 on a CPU."""
    freeze: Annotated[list[Text], Trait.DEFINES_WEIGHTS] = []
    """Shell-style patterns over transformers' parameter names, such as `*.experts.*`, that are not trained."""
    backend: Annotated[Literal["torch", "te"], Trait.FREE_ON_RESUME] = "torch"
    """Whose attention, norms and grouped matmuls run: PyTorch's, or on a GPU Transformer Engine's."""
    trust_tokenizer_code: bool = False
    """Run the Python file that comes with the model's tokenizer, as Moonlight's needs. Read it first."""

    @field_validator("dtype", mode="before")
    @classmethod
    def _refuse_fp8(cls, dtype: object) -> object:
        if re.match(r"(mx)?fp8|float8", str(dtype), re.IGNORECASE):
            raise ValueError(
                f"model.dtype={dtype}: FP8 training is not supported. For sampling, see rollout.quantization"
            )
        return dtype

    @property
    def starts_random(self) -> bool:
        return self.init == "random" or self.path.startswith(BUILTIN)


class OptimizerConfig(Section):
    lr: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "cosine"] = "constant"
    """What follows the warm-up. `cosine` falls from `lr` towards `min_lr` over the remaining updates."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises linearly, update by update."""
    min_lr: NonNegativeFloat = 0.0
    """Where the cosine schedule ends."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, on matrices only."""
    beta1: Fraction = 0.9
    """Decay of Adam's first moment."""
    beta2: Fraction = 0.999
    """Decay of Adam's second moment."""
    eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are clipped to this global norm."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_lr and self.schedule != "cosine":
            raise ValueError("optimizer.min_lr needs optimizer.schedule=cosine")
        if self.min_lr > self.lr:
            raise ValueError("optimizer.min_lr must not exceed optimizer.lr")
        return self


class TrainConfig(Section):
    steps: Annotated[PositiveInt, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = 200
    """Batches of rollouts to train on."""
    updates_per_step: PositiveInt = 4
    """Optimizer steps per batch. Each takes an equal share of whole groups."""
    max_tokens_per_microbatch: Annotated[PositiveInt, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = 8192
    """Tokens in one rank's forward pass. It bounds activation memory and does not change the gradient."""
    recompute: Annotated[bool, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = False
    """Recompute each layer's activations in the backward pass instead of keeping them."""
    logit_chunk: Annotated[PositiveInt, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = 4096
    """Entries of the vocabulary whose logits exist at one time."""
    share_prompts: Annotated[bool | Literal["auto"], Trait.FREE_ON_RESUME] = "auto"
    """Compute a group's prompt once, not once for each response. `auto` is on, unless `model.backend` is `te`."""
    skip_tied: Annotated[bool, Trait.FREE_ON_RESUME] = True
    """Leave out responses with no advantage whenever no other term needs them. Turn it off to have metrics of all."""
    profile_steps: Annotated[list[PositiveInt], Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = []
    """Steps of which each rank writes a profiler trace to `profiles/`."""


class WarmStartConfig(Section):
    max_updates: NonNegativeInt = 0
    """Most supervised updates on the training problems' answers, before the first step. 0 skips the warm start."""
    until_success: Annotated[float, Field(gt=0, le=1)] = 0.3
    """Stop once the model gives the exact answer this probability, on average over a batch."""
    batch_size: PositiveInt = 128
    """Problems in one supervised update."""
    lr: PositiveFloat = 1e-5
    """Learning rate of the supervised updates."""


class SftConfig(Section):
    batch_size: PositiveInt = 64
    """Conversations in one step of `moerl sft`, over all ranks."""


class DistillConfig(Section):
    teacher: Text | None = None
    """Hub name or folder of a model with the same tokenizer and template. vLLM serves it. `null` is off."""
    top_k: PositiveInt = 16
    """The teacher's likeliest tokens that the KL tells apart. All others count as one."""
    coef: PositiveFloat = 1.0
    """Weight of that KL, beside the objective."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_idle("distill", "teacher", "top_k", "coef")
        return self


class CheckpointConfig(Section):
    every: Annotated[PositiveInt, Trait.READ_BY_SFT] = 20
    """Steps between checkpoints. The last step always has one."""
    every_minutes: Annotated[PositiveFloat | None, Trait.READ_BY_SFT] = 30.0
    """A step is saved too if it ends this long after the last checkpoint. `null` saves by `every` alone."""
    keep: Annotated[PositiveInt, Trait.READ_BY_SFT] = 2
    """Newest checkpoints to keep."""
    keep_rollouts: PositiveInt | None = None
    """At each checkpoint, remove the rollouts and router statistics of all but this many steps. `null` keeps all."""
    allow_changes: Annotated[list[Text], Trait.READ_BY_SFT] = []
    """Keys, such as `optimizer.lr`, that may differ when a run resumes. `data.train` also covers the files' rows."""
    background: Annotated[bool, Trait.READ_BY_SFT] = True
    """Go on training while a checkpoint is written. Its copy stays in host memory meanwhile."""


class Recipe(Section):
    run_dir: Annotated[Text, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT, Trait.VERBATIM]
    """Where everything is written. A run already there is resumed."""
    seed: Annotated[NonNegativeInt, Trait.READ_BY_SFT] = 0
    """Decides problem order, sampling and random weights."""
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

    @field_validator("run_dir")
    @classmethod
    def _expand_home(cls, path: str) -> str:
        return os.path.expanduser(path)  # noqa: PTH111, as pathlib raises for an unknown user

    @property
    def shares_prompts(self) -> bool:
        return self.model.backend == "torch" and self.train.share_prompts is not False

    @property
    def least_concurrency(self) -> int:
        """A problem's responses are decoded together."""
        return max(self.rollout.group_size, self.eval.samples)

    @property
    def eval_temperature(self) -> float:
        if self.eval.temperature == "auto":
            return self.rollout.temperature if self.eval.samples > 1 else 0.0
        return self.eval.temperature

    def evaluates_in(self, step: int) -> bool:
        return bool(self.data.eval) and (step == self.train.steps or step % self.eval.every == 0)

    def probes_in(self, step: int) -> bool:
        return step == self.train.steps or self.evaluates_in(step) or step % self.router.probe_every == 0

    def with_changes(self, **sections: dict[str, Any]) -> Self:
        """Unchecked: for a command's own view of the user's recipe."""
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=own) for name, own in sections.items()}
        )

    def require_time_for_sandbox(self) -> None:
        if self.sandbox.timeout >= self.reward.timeout:
            raise InputError("reward.timeout must be above sandbox.timeout, or slow programs would count as faults.")

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        tool_use = self.reward.auxiliary.get("tool_use")
        if tool_use and not (tool_use.function or self.environment.name):
            raise ValueError("reward.auxiliary.tool_use has no tool to reward. Set environment.name")
        if self.distill.teacher and self.rollout.temperature != 1:
            raise ValueError("distill.teacher is scored at temperature 1, so rollout.temperature must be 1 too")
        return self

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        for key in ("validation", "test"):
            if (name := getattr(self.promotion, key)) is not None and name not in self.data.eval:
                raise ValueError(f"promotion.{key} is '{name}', but data.eval has {list(self.data.eval) or 'no sets'}")
        if self.rollout.max_concurrent != "auto" and self.eval.samples > self.rollout.max_concurrent:
            raise ValueError("eval.samples must not exceed rollout.max_concurrent")
        return self

    @model_validator(mode="after")
    def _check_fitting(self) -> Self:
        if self.offload.trainer is True and (self.rollout.engine != "vllm" or self.cluster.colocate is False):
            raise ValueError(
                "offload.trainer makes room for vLLM on a shared GPU, so it needs rollout.engine=vllm, and "
                "cluster.colocate must not be false"
            )
        if self.lora.rank and self.model.backend == "te":
            raise ValueError("lora.rank needs model.backend=torch: Transformer Engine's experts have no adapters")
        if self.train.share_prompts is True and self.model.backend == "te":
            raise ValueError("train.share_prompts needs model.backend=torch. Set it to auto")
        if self.lora.rank and self.router.freeze_after:
            raise ValueError("router.freeze_after has nothing to wait for: LoRA never trains the routers. Set it to 0")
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
        if rollout.max_staleness and self.offload.trainer is True:
            raise ValueError(
                "rollout.max_staleness samples while the trainer works, but under offload.trainer they take turns. "
                "Turn one of them off"
            )
        if rollout.max_staleness and self.mismatch.correction == "none":
            raise ValueError(
                "rollout.max_staleness needs a mismatch.correction: it is what reweights tokens of older policies"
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
            if is_on and self.train.updates_per_step == 1:
                raise ValueError(
                    f"{setting} {purpose}, but with train.updates_per_step=1 the policy being trained is the old "
                    "one, so it would do nothing. Take more updates per step, or turn it off"
                )
        return self

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in self.checkpoint.allow_changes:
            section, _, name = key.partition(".")
            if key != "seed" and name not in getattr(type(getattr(self, section, None)), "model_fields", ()):
                raise ValueError(f"checkpoint.allow_changes has '{key}', which is not a key such as optimizer.lr")
        if self.rollout.prompts_per_step % self.train.updates_per_step:
            raise ValueError(
                f"train.updates_per_step ({self.train.updates_per_step}) must divide "
                f"rollout.prompts_per_step ({self.rollout.prompts_per_step}): every update holds whole groups"
            )
        if (last := max(self.train.profile_steps, default=0)) > self.train.steps:
            raise ValueError(f"train.profile_steps has step {last}, past train.steps={self.train.steps}")
        return self
