"""Detectors of what the updates do: their gradients, their clipping, and routers that move too fast or too far."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from moerl.doctor.findings import DECLINE, Finding, detects, finding_during, lower_lr, worst_layers
from moerl.doctor.history import History

_MOST_SKIPPED_STEPS = 3
_SPIKE_FACTOR, _USUAL_STEPS = 20, 20


@detects("NaN gradient", may_be_fatal=lambda _: True)
def nan_gradient(history: History) -> Finding | None:
    """A gradient was not finite. That is fatal once it persists, or once the log-probs are NaN."""
    norm, skipped = history.raw("optim/grad_norm"), history.raw("optim/skipped_updates")
    stuck = norm.trailing(~np.isfinite(norm.values))
    entropy, drift = history.raw("policy/entropy"), history.raw("policy/drift_kl")
    diverged = entropy.trailing(~np.isfinite(entropy.values)) or drift.trailing(~np.isfinite(drift.values))
    fix = "Go back to before the onset, with a lower rate. If the loss is your own, look for a division by zero."
    cause = "A ratio or the loss overflows, a mask is empty, or the weights have diverged."
    if diverged or len(stuck) >= _MOST_SKIPPED_STEPS:
        onset = int(min(series.steps[0] for series in (stuck, diverged) if series))
        evidence = f"No gradient has been finite for {len(stuck)} steps."
        if diverged:
            evidence = "The policy's log-probs are NaN."
        return Finding("fatal", onset, evidence, cause, fix, [lower_lr(history)])
    steps = np.union1d(skipped.steps[skipped.values > 0], norm.steps[~np.isfinite(norm.values)])
    if not len(steps):
        return None
    evidence = f"Updates were skipped for a gradient that was not finite, in {_list_steps(steps)}."
    return Finding("warning", int(steps[0]), evidence, cause, fix, [lower_lr(history)])


@detects("gradient spike")
def gradient_spike(history: History) -> Finding | None:
    """A step's gradient norm was many times that of the steps before it."""
    norm = history["optim/grad_norm"]
    norm = norm.where(norm.values > 0)
    if len(norm) <= _USUAL_STEPS:
        return None
    # The upper quartile, so that a run of nearly tied batches does not make an ordinary one look like a spike.
    usual = np.sort(sliding_window_view(norm.values[:-1], _USUAL_STEPS))[:, 3 * _USUAL_STEPS // 4]
    times = norm.values[_USUAL_STEPS:] / usual
    if not len(steps := norm.steps[_USUAL_STEPS:][times > _SPIKE_FACTOR]):
        return None
    return Finding(
        "warning",
        int(steps[0]),
        f"optim/grad_norm was up to {times.max():.0f} times its usual size, in {_list_steps(steps)}.",
        "A few tokens have extreme ratios, often after their experts changed. Clipping the norm limits the harm.",
        "Read those steps' rollouts. If spikes recur, replay the routes and lower the rate.",
        ["router.replay=rollout"] if history.recipe.router.replay == "none" else [lower_lr(history)],
    )


@detects("over-clipping")
def over_clipping(history: History) -> Finding | None:
    """Much of each step's later updates is clipped."""
    recipe, updates = history.recipe, history.recipe.train.all_updates
    # The first update never clips. Of the others' tokens, about half move the way in which a bound can stop them.
    if not (spell := history["policy/clip_fraction"].above(0.4 * max(updates - 1, 1) / updates)):
        return None
    bounds = recipe.objective.clip_low, recipe.objective.clip_high
    is_narrow = recipe.objective.name == "gspo" and all(bound and bound < 0.01 for bound in bounds)
    return finding_during(
        spell,
        f"{spell.level:.0%} of tokens are clipped, although the first of each step's {updates} updates clips none.",
        "One update moves the ratio far past its bounds, so the later ones discard much of their batch.",
        "Widen the bounds, as short responses need; or lower the rate, or take fewer updates in a step.",
        overrides=["objective.clip_low=0.03", "objective.clip_high=0.04"] if is_narrow else [lower_lr(history)],
    )


@detects("never clips")
def never_clips(history: History) -> Finding | None:
    """GSPO's clip has never acted."""
    recipe, clipped = history.recipe, history["policy/clip_fraction"]
    objective, is_on_policy = recipe.objective, recipe.train.all_updates == 1
    is_idle = len(clipped) >= _USUAL_STEPS and not clipped.values.any() and history["optim/grad_norm"].values.any()
    if objective.name != "gspo" or (objective.clip_low is None and objective.clip_high is None) or not is_idle:
        return None
    return Finding(
        "note",
        int(clipped.steps[0]),
        f"No token has been clipped in {len(clipped)} steps.",
        "With one update in a step, every ratio is 1." if is_on_policy else "The bounds are far wider than the ratios.",
        "Nothing, if the run is stable. Otherwise know that GSPO's clip is not protecting it.",
        ["train.updates_per_step=4"] if is_on_policy else ["objective.clip_low=3e-4", "objective.clip_high=4e-4"],
    )


@detects("gradient without advantage")
def gradient_without_advantage(history: History) -> Finding | None:
    """Steps in which every group was tied had a gradient, and only a balance loss or z-loss accounts for it."""
    recipe, tied, norm = history.recipe, history["reward/tied_groups"], history["optim/grad_norm"]
    steps = np.intersect1d(tied.steps[tied.values == 1], norm.steps[norm.values > 0])
    has_kl_term = recipe.objective.kl_coef or recipe.router.kl_coef or recipe.entropy.kl_cov_fraction
    has_other_term = recipe.objective.is_user_loss or recipe.distill.teacher or recipe.entropy.has_bonus
    terms = [f"router.{key}" for key in ("balance_coef", "z_coef") if getattr(recipe.router, key)]
    had_router_loss = (
        terms or history["router/balance_loss"] or history["router/z_loss"]
    )  # a branch may have dropped it
    if len(steps) < 3 or not had_router_loss or has_kl_term or has_other_term:
        return None
    return Finding(
        "warning",
        int(steps[0]),
        f"Every group was tied in {_list_steps(steps)}, and yet there was a gradient.",
        f"{' and '.join(terms) or 'A router loss'} moves the weights alone, and Adam scales that up to a full step.",
        "Turn off the routers' auxiliary losses.",
        [f"{term}=0" for term in terms],
    )


@detects("router collapse", explains=DECLINE, is_policy_failure=True, wrecks_policy=True)
def router_collapse(history: History) -> Finding | None:
    """The load has gathered on fewer experts."""
    evenness, cold = history["router/load_entropy"], history["router/cold_experts"]
    if not (spell := evenness.below(evenness.start - 0.12) or cold.above(cold.start + 0.2)):
        return None
    measured = [f"router/{name}" for name in ("load_entropy", "cold_experts", "peak_load") if history[f"router/{name}"]]
    first_step = int((evenness or cold).steps[0])
    before, after = (history.router_statistics(step).get("load_entropy") for step in (first_step, spell.last))
    if history.recipe.router.is_frozen_in(spell.onset) or history.recipe.lora.rank:
        cause, fix, overrides = "What the frozen routers are shown has changed.", "lower the rate", [lower_lr(history)]
    else:
        cause, fix = "The routers have drifted to a few experts.", "freeze or anchor the routers"
        overrides = ["router.freeze_after=0"]
        if history.recipe.router.z_coef:
            overrides.append("router.z_coef=0")
    return finding_during(
        spell,
        " ".join(history.trend(name, spell) for name in measured),
        cause,
        f"Go back to before the onset, and {fix}.",
        overrides=overrides,
        layers=worst_layers(None if before is None or after is None else before - after),
    )


@detects("router shift")
def router_shift(history: History) -> Finding | None:
    """One step's updates change many of the expert choices."""
    if not (spell := history["router/update_flip_rate"].above(0.15, lasting=3, window=3)):
        return None
    replay = ["router.replay=rollout"] if history.recipe.router.replay == "none" else []
    return finding_during(
        spell,
        f"Within one step, {spell.level:.0%} of the old policy's expert choices change.",
        "Each update re-routes many tokens, which makes their ratios jump and be clipped.",
        "Replay the routes, and lower the rate.",
        overrides=[*replay, lower_lr(history)],
        layers=worst_layers(history.router_statistics(spell.last).get("update_flip_rate")),
    )


def _list_steps(steps: np.ndarray) -> str:
    more = f" and {len(steps) - 5} more" if len(steps) > 5 else ""
    return f"{'steps' if len(steps) > 1 else 'step'} {', '.join(map(str, steps[:5]))}{more}"
