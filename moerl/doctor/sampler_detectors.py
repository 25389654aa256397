"""The sampler and the trainer are not the same policy."""

import numpy as np

from moerl.doctor.findings import Finding, during, slower, went, worst_layers
from moerl.doctor.history import History

_USUAL_KL = 1e-3
"""Of bfloat16."""


def _is_lossy(history: History) -> bool:
    recipe, rollout = history.recipe, history.recipe.rollout
    is_narrower = rollout.dtype == "bfloat16" and recipe.model.dtype != "bfloat16"
    return bool(is_narrower or rollout.quantization or rollout.kv_cache_dtype == "fp8" or recipe.router.jitter)


def initial_mismatch(history: History) -> Finding | None:
    kl, most = history["mismatch/kl"], history.recipe.mismatch.max_kl
    limit = (50 if _is_lossy(history) else 10) * _USUAL_KL if most == "auto" else most
    if not kl.first > limit:
        return None
    return Finding(
        "initial mismatch",
        "warning",
        int(kl.steps[0]),
        f"mismatch/kl was {kl.first:.2g} before any update, against a limit of {limit:g}.",
        "The sampler computes another model: its weights, temperature, precision or token positions differ.",
        "`moerl verify` names the cause.",
        ["mismatch.check_at_start=true"] * (not history.recipe.mismatch.check_at_start),
    )


def stale_weights(history: History) -> Finding | None:
    """Training compares fingerprints when the mismatch jumps. Without that, a jump that nothing explains must do."""
    kl, audits = history["mismatch/kl"], history["mismatch/wrong_weights"]
    jumped = kl.trailing(kl.values > max(100 * kl.first, _USUAL_KL))
    if audits and audits.values[-1]:
        sound = audits.steps[audits.values == 0].max(initial=0)
        risen = kl.trailing((kl.values > 3 * kl.first) & (kl.steps > sound))
        onset = int(risen.steps[0]) - 1 if risen else int(audits.steps[-1])
        evidence = f"After the sync of step {audits.steps[-1]}, the sampler's weights are not the trainer's."
    elif len(jumped) >= 3 and not history.recipe.rollout.max_staleness and not (audits.steps >= jumped.steps[0]).any():
        onset, evidence = int(jumped.steps[0]), "The mismatch jumped, and stayed high."
    else:
        return None
    return Finding(
        "stale sampler weights",
        "fatal",
        onset,
        f"{evidence} mismatch/kl went from {kl.first:.2g} to {kl.around(history.step, 1):.2g}.",
        "The weight sync is broken: the sampler reports the new version, but holds other weights.",
        "`moerl verify` names the tensors. Give each job its own servers.",
        ["rollout.transport=files"] * (history.recipe.rollout.engine == "vllm"),
    )


def growing_mismatch(history: History) -> Finding | None:
    recipe, kl, outliers = history.recipe, history["mismatch/kl"], history["mismatch/outliers"]
    spell = outliers.above(max(0.05, 3 * outliers.start))
    if not recipe.rollout.max_staleness:  # which widens the gap by design
        spell = kl.above(max(5 * kl.start, 10 * _USUAL_KL)) or spell
    if not spell:
        return None
    measured = [name for name in ("mismatch/kl", "mismatch/outliers", "router/flip_rate") if history[name]]
    overrides = ["router.replay=rollout"] * (recipe.router.replay != "rollout")
    overrides += ["mismatch.correction=token"] * (recipe.mismatch.correction == "none")
    return during(
        spell,
        "growing mismatch",
        " ".join(went(name, history, spell) for name in measured),
        "Rounding now sends tokens to other experts in the two engines, or the weights have grown ill-conditioned.",
        "Go back to before the onset, with the sampler's routes replayed and the mismatch corrected.",
        overrides=overrides or [slower(history)],
        layers=worst_layers(history.layers(spell.last).get("flip_rate")),
    )


def misaligned_routes(history: History) -> Finding | None:
    flips = history["router/flip_rate"]
    if not flips.first > 0.2:
        return None
    return Finding(
        "misaligned routes",
        "warning",
        int(flips.steps[0]),
        f"Before any update, the trainer would not have made {flips.first:.0%} of the sampler's expert choices.",
        "The recorded routes belong to other tokens or layers, so replaying them adds mismatch.",
        "`moerl verify` finds the offset. Until it is mended, replay the trainer's own routes.",
        ["router.replay=trainer" if history.recipe.train.updates_per_step > 1 else "router.replay=none"],
        worst_layers(history.layers(int(flips.steps[0])).get("flip_rate")),
    )


def stale_data(history: History) -> Finding | None:
    ess, ratio, lag = history["mismatch/ess"], history["mismatch/mean_ratio"], history.recipe.rollout.max_staleness
    spell = ess.below(0.3) or ratio.above(2) or ratio.below(0.5)
    if not spell:
        return None
    measured = [name for name in ("mismatch/ess", "mismatch/mean_ratio", "staleness/mean") if history[name]]
    is_masked = history.recipe.mismatch.geometric_range is not None
    cause = "A few tokens carry nearly all of the weight" + (", as the sampler lags too far." if lag else ".")
    overrides = [f"rollout.max_staleness={lag // 2}"] if lag else [slower(history)]
    if is_masked and np.isclose(ratio.around(spell.last), 1, atol=0.1):
        cause, overrides = "mismatch.geometric_range drops most responses.", ["mismatch.geometric_range=null"]
    return during(
        spell,
        "stale data",
        " ".join(went(name, history, spell) for name in measured),
        cause,
        "Keep the sampler closer to the trainer, or mask less.",
        overrides=overrides,
    )
