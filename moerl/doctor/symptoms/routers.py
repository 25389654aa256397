"""The routers move too fast, or too far."""

from moerl.doctor.findings import Finding, during, slower, went, worst_layers
from moerl.doctor.history import History


def router_collapse(history: History) -> Finding | None:
    evenness, cold = history["router/load_entropy"], history["router/cold_experts"]
    spell = evenness.below(evenness.start - 0.12) or cold.above(cold.start + 0.2)
    if not spell:
        return None
    measured = [f"router/{name}" for name in ("load_entropy", "cold_experts", "peak_load") if history[f"router/{name}"]]
    before, after = (
        history.layers(step).get("load_entropy") for step in (int((evenness or cold).steps[0]), spell.last)
    )
    is_frozen = history.recipe.router.is_frozen_in(spell.onset) or history.recipe.lora.rank
    cause, fix, overrides = (
        "The routers have drifted to a few experts.",
        "freeze or anchor the routers",
        ["router.freeze_after=0"],
    )
    if is_frozen:
        cause, fix, overrides = "What the frozen routers are shown has changed.", "lower the rate", [slower(history)]
    elif history.recipe.router.z_coef:
        overrides.append("router.z_coef=0")
    return during(
        spell,
        "router collapse",
        " ".join(went(name, history, spell) for name in measured),
        cause,
        f"Go back to before the onset, and {fix}.",
        overrides=overrides,
        layers=worst_layers(None if before is None or after is None else before - after),
    )


def router_shift(history: History) -> Finding | None:
    flips = history["router/update_flip_rate"]
    spell = flips.above(0.15, lasting=3, window=3)
    if not spell:
        return None
    return during(
        spell,
        "router shift",
        f"Within one step, {spell.level:.0%} of the old policy's expert choices change.",
        "Each update re-routes many tokens, which makes their ratios jump and be clipped.",
        "Replay the routes, and lower the rate.",
        overrides=["router.replay=rollout"] * (history.recipe.router.replay == "none") + [slower(history)],
        layers=worst_layers(history.layers(spell.last).get("update_flip_rate")),
    )
