"""The sections of a recipe on a run's results: how they are evaluated, watched and stored."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from moerl.config.section import FileName, Section, Text, Trait

_Proportion = Annotated[float, Field(ge=0, le=1)]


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
