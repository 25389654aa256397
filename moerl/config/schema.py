"""`Recipe`, the settings of a whole job, with the checks across its sections.

The sections on the model, training, evaluation and checkpoints are here. The others are in `task.py`, `objective.py`
and `resources.py`.
"""

import math
import os
import re
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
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
from moerl.config.section import BUILTIN, ENDLESS, FileName, Fraction, Section, Text, Trait
from moerl.config.task import DataConfig, EnvironmentConfig, RewardConfig, SandboxConfig, Source
from moerl.errors import InputError

_Proportion = Annotated[float, Field(ge=0, le=1)]
_Folder = Annotated[Text, AfterValidator(os.path.expanduser)]  # pathlib would raise for an unknown user
_Label = Annotated[str, Field(pattern=r"^\P{Cc}+$", max_length=200)]  # one line, with no control characters


class ModelConfig(Section):
    """The model to train, and how it is loaded."""

    path: Annotated[Text, Trait.NAMES_MODEL, Trait.VERBATIM]
    """The model's hub name or folder, `builtin:tiny-moe` or `builtin:tiny-moe-chat`. On resuming, its architecture and
    tokenizer must stay the same."""
    init: Annotated[Literal["auto", "random"], Trait.DEFINES_WEIGHTS] = "auto"
    """`auto` loads the stored weights. `random` draws them from `seed`, as a built-in model always does."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], Trait.DEFINES_WEIGHTS] = "auto"
    """The precision of weights and activations. `auto` is bfloat16 on a GPU and float32 on a CPU."""
    freeze: Annotated[list[Text], Trait.DEFINES_WEIGHTS] = []
    """Parameters whose names in transformers match one of these shell-style patterns, such as `*.experts.*`, are not
    trained."""
    backend: Annotated[Literal["torch", "te"], Trait.FREE_ON_RESUME] = "torch"
    """The kernels for attention, norms and grouped matmuls: PyTorch's (`torch`), or on a GPU Transformer Engine's
    (`te`)."""
    trust_tokenizer_code: bool = False
    """Run the Python file that comes with the model's tokenizer, as Moonlight needs. Read that file first."""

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
        """Whether the initial weights are drawn from the seed instead of loaded."""
        return self.init == "random" or self.path.startswith(BUILTIN)


class OptimizerConfig(Section):
    """AdamW and its learning-rate schedule."""

    lr: NonNegativeFloat = 1e-6
    """The peak learning rate of AdamW."""
    schedule: Literal["constant", "cosine"] = "constant"
    """The schedule after the warm-up. `cosine` falls from `lr` towards `min_lr` over the remaining updates."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps over which the learning rate rises linearly, update by update."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate at which the cosine schedule ends."""
    weight_decay: NonNegativeFloat = 0.0
    """The decoupled weight decay. It applies only to matrices."""
    beta1: Fraction = 0.9
    """The decay rate of Adam's first moment."""
    beta2: Fraction = 0.999
    """The decay rate of Adam's second moment."""
    eps: PositiveFloat = 1e-8
    """The epsilon in Adam's denominator."""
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
    """The length of a run, and how the trainer divides and computes each batch."""

    steps: Annotated[PositiveInt, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = 200
    """The number of steps. Each trains on one batch of rollouts, or under `moerl sft` of conversations."""
    epochs: Annotated[PositiveFloat | None, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = None
    """The number of passes over the training data, rounded up to whole steps. It takes the place of `steps`. If one
    file or one command sets both, the run ends at whichever comes first."""
    updates_per_step: PositiveInt = 4
    """The number of optimizer updates on each batch. Each takes an equal number of whole groups."""
    passes: PositiveInt = 1
    """The number of passes over each batch (PPO epochs). Each repeats the same `updates_per_step` updates, against the
    same old policy."""
    max_tokens_per_microbatch: Annotated[PositiveInt, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = 8192
    """The most tokens in one rank's forward pass. It bounds activation memory and does not change the gradient."""
    recompute: Annotated[bool | Literal["auto"], Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = "auto"
    """Recompute each block's activations in the backward pass instead of keeping them (activation checkpointing).
    `auto` recomputes only the blocks that the memory plan cannot hold."""
    logit_chunk: Annotated[PositiveInt, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = 4096
    """Logits are computed for this many entries of the vocabulary at a time, which bounds their memory."""
    share_prompts: Annotated[bool | Literal["auto"], Trait.FREE_ON_RESUME] = "auto"
    """Compute a group's prompt once, not once for each response. `auto` is on, unless `model.backend` is `te`."""
    skip_tied: Annotated[bool, Trait.FREE_ON_RESUME] = True
    """Skip responses with no advantage, as in a tied group, unless another loss term needs them. Turn it off for
    metrics that cover every response."""
    profile_steps: Annotated[list[PositiveInt], Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = []
    """In each of these steps, every rank writes a profiler trace to `profiles/`."""

    @property
    def all_updates(self) -> int:
        """The number of optimizer updates in a step, over all of its passes."""
        return self.updates_per_step * self.passes

    @model_validator(mode="before")
    @classmethod
    def _leave_length_to_epochs(cls, given: Any) -> Any:
        return {"steps": ENDLESS} | given if isinstance(given, dict) and given.get("epochs") is not None else given


class WarmStartConfig(Section):
    """Supervised updates on the gold answers before RL, until the model is right often enough to give a signal."""

    max_updates: NonNegativeInt = 0
    """The most supervised updates on the training problems' answers, before the first step. 0 skips the warm start."""
    until_success: Annotated[float, Field(gt=0, le=1)] = 0.3
    """The warm start ends once the model gives the exact answer this probability, on average over a batch."""
    batch_size: PositiveInt = 128
    """The number of problems in one supervised update."""
    lr: PositiveFloat = 1e-5
    """The learning rate of the supervised updates."""


class SftConfig(Section):
    """Supervised fine-tuning (SFT) with `moerl sft`."""

    batch_size: PositiveInt = 64
    """The number of conversations in one step of `moerl sft`, over all ranks."""


class DistillConfig(Section):
    """On-policy distillation: a KL term between the policy and a teacher, on the policy's own responses."""

    teacher: Text | None = None
    """The hub name or folder of a teacher with the same tokenizer and chat template, which vLLM serves. `null` turns
    distillation off."""
    top_k: PositiveInt = 16
    """The KL tells apart this many of the teacher's likeliest tokens. All other tokens count as one."""
    coef: PositiveFloat = 1.0
    """The weight of the distillation KL, which is added to the objective."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_unused("distill", "teacher", "top_k", "coef")
        return self


class EvalConfig(Section):
    """When and how the held-out sets are evaluated."""

    every: Annotated[PositiveInt, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = 20
    """The number of steps between evaluations. There is always one after the last step."""
    at_start: Annotated[bool, Trait.FREE_ON_RESUME, Trait.READ_BY_SFT] = True
    """Evaluate before the first step too. Without that baseline, the run cannot tell its own gain."""
    max_problems: Annotated[PositiveInt | None, Trait.FIXED_FOR_PROMOTION, Trait.READ_BY_SFT] = None
    """Use only this many problems from the start of each held-out set. Rows that repeat a prompt are one problem."""
    samples: Annotated[PositiveInt, Trait.FIXED_FOR_PROMOTION, Trait.SHAPES_EVALUATION] = 1
    """The number of responses to each problem: the n of avg@n, and the largest k of pass@k."""
    temperature: Annotated[NonNegativeFloat | Literal["auto"], Trait.FIXED_FOR_PROMOTION] = "auto"
    """The sampling temperature, where 0 is greedy. `auto` is 0 for one sample with neither `top_p` nor `top_k`, and
    otherwise `rollout.temperature`."""
    top_p: Annotated[float, Field(gt=0, le=1), Trait.FIXED_FOR_PROMOTION, Trait.SHAPES_EVALUATION] = 1.0
    """Sample only from the likeliest tokens that together have this probability. Training's setting does not apply."""
    top_k: Annotated[PositiveInt | None, Trait.FIXED_FOR_PROMOTION, Trait.SHAPES_EVALUATION] = None
    """Sample only from this many of the likeliest tokens. `null` keeps them all, whatever training does."""
    max_new_tokens: Annotated[PositiveInt | None, Trait.FIXED_FOR_PROMOTION, Trait.SHAPES_EVALUATION] = None
    """The most tokens in a held-out response, which need not fit a micro-batch. `null` is `rollout.max_new_tokens`."""

    @property
    def truncates(self) -> bool:
        """Whether top-p or top-k leaves out any tokens."""
        return self.top_p < 1 or self.top_k is not None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.temperature == 0 and self.truncates:
            key = "top_p" if self.top_p < 1 else "top_k"
            raise ValueError(f"eval.{key} does nothing at eval.temperature=0, which is greedy. Raise that")
        if self.temperature != "auto" and 0 < self.temperature < 0.01:
            raise ValueError("eval.temperature must be 0, or at least 0.01")
        return self


class EvalProtocol(NamedTuple):
    """How one held-out set is sampled: the keys of `eval`, with every default resolved."""

    samples: int
    temperature: float
    top_p: float
    top_k: int | None
    max_new_tokens: int


class PromotionConfig(Section):
    """How the best checkpoint is chosen, and the gates that it must pass for the run to count as a gain."""

    validation: FileName | None = None
    """The set in `data.eval` that chooses the best checkpoint, which is then never rotated away. `null` turns promotion
    off."""
    test: FileName | None = None
    """Another set in `data.eval`, on which the best checkpoint is compared with step 0."""
    min_gain: NonNegativeFloat = 0.0
    """The whole 95% interval of the gain on the test set must lie above this."""
    min_problems: Annotated[int, Field(ge=2)] = 500
    """The test set must have at least this many problems."""
    max_tied_groups: _Proportion = 0.9
    """The mean of `reward/tied_groups` over the best checkpoint's last ten steps must not exceed this."""
    max_drift_kl: PositiveFloat = 0.5
    """The best checkpoint's `policy/drift_kl` must not exceed this."""
    max_format_errors: _Proportion = 0.05
    """At most this share of validation responses may be truncated, and at most this share may lack a single answer."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_unused("promotion", "validation", *list(type(self).model_fields)[1:])
        if self.validation and self.test in (None, self.validation):
            raise ValueError(
                "promotion.test must name another set than promotion.validation: the best of many checkpoints "
                "flatters itself on the set that chose it"
            )
        return self


class DoctorConfig(Section):
    """What the doctor does while it watches a run."""

    stop_on_fatal: bool = True
    """On a NaN, a broken weight sync or no reward at all, save the state and the batch, and stop. If false, only
    warn."""
    zero_reward_steps: PositiveInt = 20
    """This many steps in a row with no reward are fatal, unless there is a teacher."""


class WandbConfig(Section):
    """Logging to Weights & Biases."""

    project: Text | None = None
    """Mirror the recipe and the metrics to this Weights & Biases project. It needs the `wandb` extra."""


class CheckpointConfig(Section):
    """When checkpoints are written, how many are kept, and what may change when a run resumes from one."""

    every: Annotated[PositiveInt, Trait.READ_BY_SFT] = 20
    """The number of steps between checkpoints. The last step always has one."""
    every_minutes: Annotated[PositiveFloat | None, Trait.READ_BY_SFT] = 30.0
    """A step is also saved if it ends this many minutes after the last checkpoint. `null` saves by `every` alone."""
    keep: Annotated[PositiveInt, Trait.READ_BY_SFT] = 2
    """This many of the newest checkpoints are kept."""
    keep_rollouts: PositiveInt | None = None
    """Each checkpoint removes the rollouts and router statistics of all but this many of the latest steps. `null` keeps
    them all."""
    allow_changes: Annotated[list[Text], Trait.READ_BY_SFT] = []
    """The keys, such as `optimizer.lr`, that may differ when a run resumes. `data.train` also allows other rows in the
    data's files."""
    background: Annotated[bool, Trait.READ_BY_SFT] = True
    """Go on sampling, evaluating and computing gradients while a checkpoint is written. Only the optimizer's next step
    waits for it."""


class ExportConfig(Section):
    """What a finished run writes."""

    merged: bool = True
    """Write the whole weights to `model/`. If false, a LoRA run writes only `adapter/`."""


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
        steps = min(self.train.steps, math.ceil(Decimal(str(self.train.epochs)) * rows / rows_per_step))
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
