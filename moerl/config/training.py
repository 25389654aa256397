"""The sections of a recipe on the model and how it is trained."""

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

from moerl.config.section import BUILTIN, ENDLESS, Fraction, Section, Text, Trait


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
