"""The keys that shape the loss: the objective and its presets, entropy control and mismatch corrections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from moerl.config.section import Fraction, Section, Text, Trait
from moerl.config.user_code import how_to_name, is_user_function

PRESETS: dict[str, dict[str, Any]] = {
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4},
    "grpo": {"clip_low": 0.2, "clip_high": 0.2, "kl_coef": 1e-3},
    "dr_grpo": {"clip_low": 0.2, "clip_high": 0.2, "advantage": "mean", "aggregation": "constant"},
    "dapo": {
        "clip_low": 0.2,
        "clip_high": 0.28,
        "aggregation": "token",
        "dynamic_sampling_rounds": 10,
        "overlong_buffer": 0.2,
    },
    "cispo": {"clip_high": 4.0, "aggregation": "token"},
    "sapo": {"tau_positive": 1.0, "tau_negative": 1.05},
}
"""Each objective's published settings, where they differ from `ObjectiveConfig`'s defaults."""

PRESET_KEYS = {key for preset in PRESETS.values() for key in preset}
_TOKEN_SIZED_CLIP = 0.1


class ObjectiveConfig(Section):
    name: Annotated[Text, Trait.VERBATIM] = "gspo"
    """`gspo`, `grpo`, `dr_grpo`, `dapo`, `cispo`, `sapo`, or your own loss as `FILE.py:FUNCTION`."""
    advantage: Literal["zscore", "mean", "rloo"] = "zscore"
    """A reward against its group's: `zscore`, less the `mean`, or less the mean of the others (`rloo`)."""
    aggregation: Literal["sequence", "token", "constant"] = "sequence"
    """Average each `sequence` first, average over every `token`, or divide by a `constant` length."""
    clip_low: Annotated[Fraction | None, Trait.BOUNDS_RATIO] = None
    """The ratio's lower bound is 1 - `clip_low`. `null` is no bound."""
    clip_high: Annotated[NonNegativeFloat | None, Trait.BOUNDS_RATIO] = None
    """The ratio's upper bound is 1 + `clip_high`. `null` is no bound."""
    tau_positive: Annotated[PositiveFloat | None, Trait.BOUNDS_RATIO] = None
    """Sharpness of SAPO's gate for positive advantages."""
    tau_negative: Annotated[PositiveFloat | None, Trait.BOUNDS_RATIO] = None
    """The same for the others."""
    dynamic_sampling_rounds: PositiveInt = 1
    """Replace groups of equal correctness, sampling at most this many batches of problems in a step. 1 is off."""
    overlong_buffer: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Over this last share of `rollout.max_new_tokens`, a penalty on the reward grows from 0 to 1. 0 is off."""
    kl_coef: NonNegativeFloat = 0.0
    """Weight of the KL from the policy that RL began with. 0 is off."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Add that KL to the `loss` (k3), or subtract it from the `reward` (k1)."""

    @property
    def is_users(self) -> bool:
        return self.name not in PRESETS

    @classmethod
    def preset_value(cls, name: str, key: str) -> Any:
        return PRESETS.get(name, {}).get(key, cls.model_fields[key].default)

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        return PRESETS.get(str(given.get("name", "gspo")), {}) | given if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.is_users and not is_user_function(self.name):
            raise ValueError(f"objective.name is '{self.name}'. Use {', '.join(PRESETS)} or {how_to_name(self.name)}")
        for key in ("tau_positive", "tau_negative"):
            if (getattr(self, key) is None) == (self.name == "sapo"):
                raise ValueError(f"objective.{key} must be a number for sapo, and null for any other objective")
        for key in ("clip_low", "clip_high"):
            if (clip := getattr(self, key)) is None:
                continue
            if self.name == "sapo" or self.is_users:
                raise ValueError(f"objective.{key} does nothing under objective.name={self.name}. Set it to null")
            if self.name == "gspo" and clip >= _TOKEN_SIZED_CLIP:
                raise ValueError(
                    f"objective.{key}={clip} is a range for one token's ratio. GSPO's ratio is a geometric mean over "
                    "the response and stays far closer to 1, so this would hardly ever clip. Use a value below "
                    f"{_TOKEN_SIZED_CLIP} (published: {PRESETS['gspo'][key]}), null for no clipping, "
                    "or objective.name=grpo"
                )
        self.refuse_idle("objective", "kl_coef", "kl_in")
        return self


class EntropyConfig(Section):
    clip_cov_fraction: Fraction = 0.0
    """Clip-Cov: the share of an update's tokens whose loss is dropped. 0 is off; published: 2e-4."""
    clip_cov_min: float = 1.0
    """They are drawn from the tokens whose covariance of log-prob and advantage is above this..."""
    clip_cov_max: float = 5.0
    """...and below this. The defaults assume `zscore` advantages."""
    kl_cov_fraction: Fraction = 0.0
    """KL-Cov: the share of an update's tokens, by highest covariance, held near the old policy. Published: 2e-3."""
    kl_cov_coef: PositiveFloat = 1.0
    """Weight of those tokens' absolute log-ratio."""
    bonus_target: PositiveFloat | None = None
    """Reward entropy while `policy/entropy` is at most this. `null` is off; published: 0.2."""
    bonus_step: PositiveFloat = 0.005
    """Each step, the bonus's weight rises by this below the target and falls by it otherwise. It starts at 0."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_idle("entropy", "clip_cov_fraction", "clip_cov_min", "clip_cov_max")
        self.refuse_idle("entropy", "kl_cov_fraction", "kl_cov_coef")
        self.refuse_idle("entropy", "bonus_target", "bonus_step")
        if self.clip_cov_min >= self.clip_cov_max:
            raise ValueError("entropy.clip_cov_min must be below entropy.clip_cov_max")
        return self


class MismatchConfig(Section):
    correction: Literal["token", "sequence", "icepop", "none"] = "token"
    """Weight the loss by the trainer-to-sampler ratio, capped per `token` or per `sequence`, or masked (`icepop`)."""
    cap: Annotated[float, Field(ge=1)] | Literal["auto"] = "auto"
    """That ratio's upper bound. `auto` is 2, or 5 for `icepop`."""
    floor: Fraction = 0.5
    """Its lower bound, for `icepop`."""
    geometric_range: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Drop a response whose geometric mean ratio is further than this from 1. `null` is off; published: 0.001."""
    max_kl: Annotated[PositiveFloat | Literal["auto"], Trait.FREE_ON_RESUME] = "auto"
    """The most KL per token that `moerl verify` and start-up accept. `auto` is 0.01, or 0.05 for lossy rollouts."""
    check_at_start: Annotated[bool, Trait.FREE_ON_RESUME] = True
    """Whether a run compares the sampler with the trainer before training, and stops if they differ."""

    @property
    def upper_bound(self) -> float:
        return (5.0 if self.correction == "icepop" else 2.0) if self.cap == "auto" else self.cap

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.correction == "none" and self.cap != "auto":
            raise ValueError("mismatch.cap does nothing under mismatch.correction=none. Set it to auto")
        if self.correction != "icepop" and self.floor != type(self).model_fields["floor"].default:
            raise ValueError("mismatch.floor needs mismatch.correction=icepop")
        return self


# FOLD: The keys for routing replay, the router regularisers and the drift probe.
class RouterConfig(Section):
    replay: Literal["rollout", "trainer", "none"] = "rollout"
    """Use the experts that were chosen in the `rollout`, or in the `trainer`'s first pass, or choose afresh."""
    freeze_after: Annotated[NonNegativeInt | None, Trait.READ_BY_SFT] = None
    """Steps after which the routers stop changing. 0 freezes them from the start; `null` never does."""
    jitter: NonNegativeFloat = 0.0
    """Standard deviation of Gaussian noise on the routers' input, in training only. Published: 0.01."""
    balance_coef: NonNegativeFloat = 0.0
    """Weight of the load-balancing loss. A checkpoint's own auxiliary-loss setting is never used."""
    balance_scope: Literal["global", "sequence"] = "global"
    """Balance the load over the whole update (`global`), or within each `sequence`."""
    bias_update: NonNegativeFloat = 0.0
    """How far each step moves a sigmoid router's selection biases towards an even load. Published: 1e-3."""
    z_coef: NonNegativeFloat = 0.0
    """Weight of the z-loss, which keeps router logits small."""
    kl_coef: NonNegativeFloat = 0.0
    """Weight of the KL from an anchor's routing probabilities."""
    kl_anchor: Literal["initial", "old"] = "initial"
    """The policy that RL began with (`initial`), or that the step began with (`old`)."""
    shift_coef: NonNegativeFloat = 0.0
    """How strongly a token's loss shrinks as its routing moves within a step. Published: 1."""
    shift_floor: Fraction = 0.8
    """The smallest weight that this gives a token."""
    probe_every: Annotated[PositiveInt, Trait.FREE_ON_RESUME] = 1
    """Steps between measurements of drift on the probe batch. The last step, and each that is evaluated, has one."""

    def anchored_to(self, anchor: Literal["initial", "old"]) -> bool:
        return self.kl_coef > 0 and self.kl_anchor == anchor

    def is_frozen_in(self, step: int) -> bool:
        return self.freeze_after is not None and step > self.freeze_after

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_idle("router", "balance_coef", "balance_scope")
        self.refuse_idle("router", "kl_coef", "kl_anchor")
        self.refuse_idle("router", "shift_coef", "shift_floor")
        if self.bias_update and self.freeze_after == 0:
            raise ValueError("router.bias_update does nothing while router.freeze_after=0 holds the biases too")
        return self
