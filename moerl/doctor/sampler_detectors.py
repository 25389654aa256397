"""Detectors of a mismatch between the sampler and the trainer, which should be the same policy."""

import numpy as np

from moerl.doctor.findings import DECLINE, Finding, detects, finding_during, lower_lr, worst_layers
from moerl.doctor.history import History

_USUAL_KL = 1e-3
"""The mismatch that bfloat16's rounding usually causes."""


@detects("initial mismatch")
def initial_mismatch(history: History) -> Finding | None:
    """The sampler's log-probs were far from the trainer's before any update."""
    kl, limit = history["mismatch/kl"], history.recipe.mismatch.max_kl
    if limit == "auto":
        limit = 50 * _USUAL_KL if _is_lossy(history) else 10 * _USUAL_KL
    if not kl.first > limit:
        return None
    return Finding(
        "warning",
        int(kl.steps[0]),
        f"mismatch/kl was {kl.first:.2g} before any update, against a limit of {limit:g}.",
        "The sampler computes another model: its weights, temperature, precision or token positions differ.",
        "`moerl verify` names the cause.",
        [] if history.recipe.mismatch.check_at_start else ["mismatch.check_at_start=true"],
    )


@detects("stale sampler weights", explains=(*DECLINE, "growing mismatch", "stale data"), may_be_fatal=lambda _: True)
def stale_sampler_weights(history: History) -> Finding | None:
    """The sampler does not hold the weights that it was sent.

    Training compares fingerprints when the mismatch jumps. Without that check, a jump that nothing explains must do.
    """
    kl, checks = history["mismatch/kl"], history["mismatch/wrong_weights"]
    jumped = kl.trailing(kl.values > max(100 * kl.first, _USUAL_KL))
    if checks and checks.values[-1]:
        last_passed = checks.steps[checks.values == 0].max(initial=0)
        risen = kl.trailing((kl.values > 3 * kl.first) & (kl.steps > last_passed))
        onset = int(risen.steps[0]) - 1 if risen else int(checks.steps[-1])
        evidence = f"After the sync of step {checks.steps[-1]}, the sampler's weights are not the trainer's."
    elif len(jumped) >= 3 and not history.recipe.rollout.max_staleness and not (checks.steps >= jumped.steps[0]).any():
        onset, evidence = int(jumped.steps[0]), "The mismatch jumped, and stayed high."
    else:
        return None
    return Finding(
        "fatal",
        onset,
        f"{evidence} mismatch/kl went from {kl.first:.2g} to {kl.around(history.step, 1):.2g}.",
        "The weight sync is broken: the sampler reports the new version, but holds other weights.",
        "`moerl verify` names the tensors. Give each job its own servers.",
        ["rollout.transport=files"] if history.recipe.rollout.engine == "vllm" else [],
    )


@detects("growing mismatch")
def growing_mismatch(history: History) -> Finding | None:
    """The sampler's log-probs have moved away from the trainer's during the run."""
    recipe, kl, outliers = history.recipe, history["mismatch/kl"], history["mismatch/outliers"]
    spell = outliers.above(max(0.05, 3 * outliers.start))
    if not recipe.rollout.max_staleness:  # asynchronous RL raises the KL by design
        spell = kl.above(max(5 * kl.start, 10 * _USUAL_KL)) or spell
    if not spell:
        return None
    measured = [name for name in ("mismatch/kl", "mismatch/outliers", "router/flip_rate") if history[name]]
    overrides = [] if recipe.router.replay == "rollout" else ["router.replay=rollout"]
    if recipe.mismatch.correction == "none":
        overrides.append("mismatch.correction=token")
    return finding_during(
        spell,
        " ".join(history.trend(name, spell) for name in measured),
        "Rounding now sends tokens to other experts in the two engines, or the weights have grown ill-conditioned.",
        "Go back to before the onset, with the sampler's routes replayed and the mismatch corrected.",
        overrides=overrides or [lower_lr(history)],
        layers=worst_layers(history.router_statistics(spell.last).get("flip_rate")),
    )


@detects("misaligned routes", explains=(*DECLINE, "initial mismatch", "stale data"))
def misaligned_routes(history: History) -> Finding | None:
    """The sampler's expert choices were far from the trainer's before any update."""
    flips = history["router/flip_rate"]
    if not flips.first > 0.2:
        return None
    return Finding(
        "warning",
        int(flips.steps[0]),
        f"Before any update, the trainer would not have made {flips.first:.0%} of the sampler's expert choices.",
        "The recorded routes belong to other tokens or layers, so replaying them adds mismatch.",
        "`moerl verify` finds the offset. Until it is mended, replay the trainer's own routes.",
        ["router.replay=trainer" if history.recipe.train.all_updates > 1 else "router.replay=none"],
        worst_layers(history.router_statistics(int(flips.steps[0])).get("flip_rate")),
    )


@detects("stale data")
def stale_data(history: History) -> Finding | None:
    """The importance weights are very uneven, or their mean is far from 1."""
    ess, ratio, lag = history["mismatch/ess"], history["mismatch/mean_ratio"], history.recipe.rollout.max_staleness
    if not (spell := ess.below(0.3) or ratio.above(2) or ratio.below(0.5)):
        return None
    measured = [name for name in ("mismatch/ess", "mismatch/mean_ratio", "staleness/mean") if history[name]]
    is_masked = history.recipe.mismatch.geometric_range is not None
    cause = "A few tokens carry nearly all of the weight" + (", as the sampler lags too far." if lag else ".")
    overrides = [f"rollout.max_staleness={lag // 2}"] if lag else [lower_lr(history)]
    if is_masked and np.isclose(ratio.around(spell.last), 1, atol=0.1):
        cause, overrides = "mismatch.geometric_range drops most responses.", ["mismatch.geometric_range=null"]
    evidence = " ".join(history.trend(name, spell) for name in measured)
    fix = "Keep the sampler closer to the trainer, or mask less."
    return finding_during(spell, evidence, cause, fix, overrides=overrides)


def _is_lossy(history: History) -> bool:
    """Whether the recipe itself widens the mismatch, with a less precise sampler or with router jitter."""
    recipe, rollout = history.recipe, history.recipe.rollout
    is_narrower = rollout.dtype == "bfloat16" and recipe.model.dtype != "bfloat16"
    return bool(is_narrower or rollout.quantization or rollout.kv_cache_dtype != "auto" or recipe.router.jitter)
