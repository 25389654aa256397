"""The sections that shape the loss: the objective and its presets, entropy control, mismatch correction and routing."""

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
"""The keys of `objective` whose default depends on `objective.name`."""
_TOKEN_SIZED_CLIP = 0.1


class ObjectiveConfig(Section):
    """The policy-gradient objective. `name` chooses a preset, whose settings the other keys replace."""

    name: Annotated[Text, Trait.VERBATIM] = "gspo"
    """The objective: `gspo`, `grpo`, `dr_grpo`, `dapo`, `cispo`, `sapo`, or your own loss as `FILE.py:FUNCTION`."""
    advantage: Literal["zscore", "mean", "rloo"] = "zscore"
    """A response's advantage is its reward's `zscore` in its group, its reward minus the group's `mean`, or its reward
    minus the mean of the others (`rloo`)."""
    aggregation: Literal["sequence", "token", "constant"] = "sequence"
    """Token losses are averaged within each `sequence` first, averaged over every `token`, or summed and divided by a
    `constant` length."""
    clip_low: Annotated[Fraction | None, Trait.BOUNDS_RATIO] = None
    """The importance ratio's lower bound is 1 - `clip_low`. `null` sets no bound."""
    clip_high: Annotated[NonNegativeFloat | None, Trait.BOUNDS_RATIO] = None
    """The importance ratio's upper bound is 1 + `clip_high`. `null` sets no bound."""
    dual_clip: Annotated[Annotated[float, Field(gt=1)] | None, Trait.BOUNDS_RATIO] = None
    """Dual clip stops a token with a negative advantage from learning once its ratio is above this. `null` turns it
    off; the published value is 3."""
    tau_positive: Annotated[PositiveFloat | None, Trait.BOUNDS_RATIO] = None
    """The sharpness of SAPO's gate for positive advantages."""
    tau_negative: Annotated[PositiveFloat | None, Trait.BOUNDS_RATIO] = None
    """The sharpness of SAPO's gate for all other advantages."""
    dynamic_sampling_rounds: PositiveInt = 1
    """Dynamic sampling replaces groups whose responses are all equally correct, and samples at most this many batches
    of problems in a step. 1 turns it off."""
    overlong_buffer: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Over this last share of `rollout.max_new_tokens`, the overlong penalty on the reward grows from 0 to 1. 0 turns
    it off."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL from the reference policy, which is the one that RL began with. 0 turns it off."""
    kl_in: Literal["loss", "reward"] = "loss"
    """That KL is either added to the `loss` (the k3 estimator) or subtracted from the `reward` (k1)."""

    @property
    def is_user_loss(self) -> bool:
        """Whether the loss is the user's own function instead of a preset."""
        return self.name not in PRESETS

    @classmethod
    def preset_value(cls, name: str, key: str) -> Any:
        """Return the value that `key` has by default under the objective `name`."""
        return PRESETS.get(name, {}).get(key, cls.model_fields[key].default)

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        return PRESETS.get(str(given.get("name", "gspo")), {}) | given if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.is_user_loss and not is_user_function(self.name):
            raise ValueError(f"objective.name is '{self.name}'. Use {', '.join(PRESETS)} or {how_to_name(self.name)}")
        for key in ("tau_positive", "tau_negative"):
            if (getattr(self, key) is None) == (self.name == "sapo"):
                raise ValueError(f"objective.{key} must be a number for sapo, and null for any other objective")
        for key in ("clip_low", "clip_high"):
            if (clip := getattr(self, key)) is None:
                continue
            if self.name == "sapo" or self.is_user_loss:
                raise ValueError(f"objective.{key} does nothing under objective.name={self.name}. Set it to null")
            if self.name == "gspo" and clip >= _TOKEN_SIZED_CLIP:
                raise ValueError(
                    f"objective.{key}={clip} is a range for one token's ratio. GSPO's ratio is a geometric mean over "
                    "the response and stays far closer to 1, so this would hardly ever clip. Use a value below "
                    f"{_TOKEN_SIZED_CLIP} (published: {PRESETS['gspo'][key]}), null for no clipping, "
                    "or objective.name=grpo"
                )
        if self.dual_clip is not None:
            if self.name in ("cispo", "sapo") or self.is_user_loss:
                raise ValueError(f"objective.dual_clip does nothing under objective.name={self.name}. Set it to null")
            if self.name == "gspo" and self.dual_clip >= 1 + _TOKEN_SIZED_CLIP:
                raise ValueError(
                    f"objective.dual_clip={self.dual_clip:g} is a bound for one token's ratio, which GSPO's geometric "
                    f"mean would hardly ever reach. Use a value below {1 + _TOKEN_SIZED_CLIP}, null, or "
                    "objective.name=grpo"
                )
        self.refuse_unused("objective", "kl_coef", "kl_in")
        return self


class EntropyConfig(Section):
    """Entropy control: Clip-Cov, KL-Cov, and a fixed or an adaptive entropy bonus."""

    clip_cov_fraction: Fraction = 0.0
    """Clip-Cov drops the loss of this share of an update's tokens. 0 turns it off; the published value is 2e-4."""
    clip_cov_min: float = 1.0
    """Clip-Cov draws only from tokens whose covariance of log-prob and advantage is above this."""
    clip_cov_max: float = 5.0
    """Clip-Cov draws only from tokens whose covariance is below this. Both defaults assume `zscore` advantages."""
    kl_cov_fraction: Fraction = 0.0
    """KL-Cov holds this share of an update's tokens, those of highest covariance, near the old policy. 0 turns it off;
    the published value is 2e-3."""
    kl_cov_coef: PositiveFloat = 1.0
    """The weight of KL-Cov's penalty, which is those tokens' absolute log-ratio."""
    bonus_coef: NonNegativeFloat = 0.0
    """The fixed entropy coefficient: the loss falls by this times the mean entropy. 0 turns it off."""
    bonus_target: PositiveFloat | None = None
    """An adaptive entropy bonus applies while `policy/entropy` is at most this. `null` turns it off; the published
    value is 0.2."""
    bonus_step: PositiveFloat = 0.005
    """The bonus's weight starts at 0. Each step, it rises by this if entropy is below the target, and otherwise falls
    by it."""

    @property
    def has_bonus(self) -> bool:
        """Whether the loss has an entropy bonus, fixed or adaptive."""
        return bool(self.bonus_coef or self.bonus_target)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_unused("entropy", "clip_cov_fraction", "clip_cov_min", "clip_cov_max")
        self.refuse_unused("entropy", "kl_cov_fraction", "kl_cov_coef")
        self.refuse_unused("entropy", "bonus_target", "bonus_step")
        if self.bonus_coef and self.bonus_target:
            raise ValueError("entropy.bonus_coef fixes the weight that entropy.bonus_target adapts. Set only one")
        if self.clip_cov_min >= self.clip_cov_max:
            raise ValueError("entropy.clip_cov_min must be below entropy.clip_cov_max")
        return self


class MismatchConfig(Section):
    """The correction for the gap between the sampler's and the trainer's probabilities, and the check of that gap."""

    correction: Literal["token", "sequence", "icepop", "none"] = "token"
    """The loss is weighted by the ratio of the trainer's probability to the sampler's. `token` and `sequence` are
    truncated importance sampling (TIS) at that level, and `icepop` is masked importance sampling (IcePop)."""
    cap: Annotated[float, Field(ge=1)] | Literal["auto"] = "auto"
    """The ratio's upper bound, at which TIS truncates it and above which IcePop masks the token. `auto` is 2, or 5 for
    `icepop`."""
    floor: Fraction = 0.5
    """The ratio's lower bound for `icepop`, below which the token is masked."""
    geometric_range: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Mask a whole response if the geometric mean of its ratios is further than this from 1. `null` turns that off; the
    published value is 0.001."""
    score_centering: bool = False
    """Score centering subtracts from each token's policy gradient its expectation under the sampler, so that the
    mismatch cannot pull the policy towards the sampler."""
    centering_top_k: Annotated[int, Field(ge=1, le=20)] = 8
    """Score centering takes this many of the sampler's likeliest tokens exactly, and models the rest."""
    max_kl: Annotated[PositiveFloat | Literal["auto"], Trait.FREE_ON_RESUME] = "auto"
    """The largest KL per token between sampler and trainer that `moerl verify` and start-up accept. `auto` is 0.01, or
    0.05 for lossy rollouts such as FP8."""
    check_at_start: Annotated[bool, Trait.FREE_ON_RESUME] = True
    """Compare the sampler with the trainer before training, and stop if they differ."""

    @property
    def upper_bound(self) -> float:
        """`cap` with `auto` resolved."""
        usual = 5.0 if self.correction == "icepop" else 2.0
        return usual if self.cap == "auto" else self.cap

    @property
    def top_logprobs(self) -> int:
        """How many of its likeliest tokens the sampler must report at each position."""
        return self.centering_top_k if self.score_centering else 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_unused("mismatch", "score_centering", "centering_top_k")
        if self.score_centering and (self.correction == "sequence" or self.geometric_range is not None):
            raise ValueError(
                "mismatch.score_centering needs each token's weight to depend on that token alone. Set "
                "mismatch.correction to token, icepop or none, and mismatch.geometric_range to null"
            )
        if self.correction == "none" and self.cap != "auto":
            raise ValueError("mismatch.cap does nothing under mismatch.correction=none. Set it to auto")
        if self.correction != "icepop" and self.floor != type(self).model_fields["floor"].default:
            raise ValueError("mismatch.floor needs mismatch.correction=icepop")
        return self


class RouterConfig(Section):
    """Routing replay, the router regularisers and the drift probe."""

    replay: Literal["rollout", "trainer", "none"] = "rollout"
    """Routing replay trains on the experts that were chosen in the `rollout` (R3), or in the `trainer`'s first pass of
    the step (R2). `none` chooses them afresh."""
    freeze_after: Annotated[NonNegativeInt | None, Trait.READ_BY_SFT] = None
    """The routers stop changing after this many steps. 0 freezes them from the start, and `null` never does. Without
    LoRA, it cannot change to or from 0 on resuming."""
    jitter: NonNegativeFloat = 0.0
    """The standard deviation of Gaussian noise on the routers' input, in training only. The published value is 0.01."""
    balance_coef: NonNegativeFloat = 0.0
    """The weight of the load-balancing loss. A checkpoint's own auxiliary-loss setting is never used."""
    balance_scope: Literal["global", "sequence"] = "global"
    """Balance the load over the whole update (`global`), or within each `sequence`."""
    bias_update: NonNegativeFloat = 0.0
    """Each step moves a sigmoid router's selection biases this far towards an even load (auxiliary-loss-free
    balancing). The published value is 1e-3."""
    z_coef: NonNegativeFloat = 0.0
    """The weight of the z-loss, which keeps router logits small."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL from the routing probabilities of the policy that `kl_anchor` names."""
    kl_anchor: Literal["initial", "old"] = "initial"
    """The router KL's anchor is the policy that RL began with (`initial`), or the one that the step began with
    (`old`)."""
    shift_coef: NonNegativeFloat = 0.0
    """Router-shift weighting shrinks a token's loss, with this strength, as its routing moves within a step. The
    published value is 1."""
    shift_floor: Fraction = 0.8
    """The smallest weight that router-shift weighting gives a token."""
    probe_every: Annotated[PositiveInt, Trait.FREE_ON_RESUME] = 1
    """The number of steps between measurements of drift on the probe batch. The last step is always measured, as is
    each evaluated step."""

    def anchored_to(self, anchor: Literal["initial", "old"]) -> bool:
        """Return whether the router KL is on, and has this anchor."""
        return self.kl_coef > 0 and self.kl_anchor == anchor

    def is_frozen_in(self, step: int) -> bool:
        return self.freeze_after is not None and step > self.freeze_after

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_unused("router", "balance_coef", "balance_scope")
        self.refuse_unused("router", "kl_coef", "kl_anchor")
        self.refuse_unused("router", "shift_coef", "shift_floor")
        if self.bias_update and self.freeze_after == 0:
            raise ValueError("router.bias_update does nothing while router.freeze_after=0 holds the biases too")
        return self
