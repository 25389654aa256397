"""The keys for routing replay, the router regularisers and the drift probe."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from moerl.config.section import Fraction, Section


class RouterConfig(Section):
    replay: Literal["rollout", "trainer", "none"] = "rollout"
    """Use the experts that were chosen in the `rollout`, or in the `trainer`'s first pass, or choose afresh."""
    freeze_after: NonNegativeInt | None = None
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
    probe_every: PositiveInt = 1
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
