"""The keys that say whether a run worked: evaluation, promotion, the doctor's watch and tracking."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from moerl.config.section import FileName, Section, Text

_Share = Annotated[float, Field(ge=0, le=1)]


class EvalConfig(Section):
    every: PositiveInt = 20
    """Steps between evaluations. There is always one before the first step and one after the last."""
    max_problems: PositiveInt | None = None
    """Use only the first problems of each held-out set. Rows that repeat a prompt are one problem."""
    samples: PositiveInt = 1
    """Responses to each problem: the n of avg@n, and the largest k of pass@k."""
    temperature: NonNegativeFloat | Literal["auto"] = "auto"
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
