"""The policy grows too sure, or too unsure."""

from dataclasses import replace

from moerl.doctor.findings import Finding, during, is_wrong, samples, slower
from moerl.doctor.history import History


def entropy_collapse(history: History) -> Finding | None:
    entropy = history.entropy
    if not (spell := entropy.below(entropy.start / 4)):
        return None
    finding = during(
        spell,
        "entropy collapse",
        f"Entropy fell from {entropy.start:.3g} to {spell.level:.3g} nats.",
        "Large or repeated updates have made the policy sure of itself, right or wrong, so it no longer explores.",
        "Take smaller or fewer updates on each batch, or protect entropy with Clip-Cov.",
        overrides=[slower(history), "entropy.clip_cov_fraction=2e-4"],
        samples=samples(history, spell.last),
    )
    changes, accuracy = history.changes(since=spell.onset), history.accuracy
    if changes:
        is_learning, progress = any(own.rose for own in changes), " ".join(map(str, changes))
    else:
        before, after = accuracy.around(spell.onset, 10), accuracy.around(history.step, 10)
        is_learning = after > before + 0.05
        progress = f"Since then, accuracy went from {before:.3f} to {after:.3f}." if accuracy else ""
    finding = replace(finding, evidence=f"{finding.evidence} {progress}".strip())
    if is_learning:
        cause, fix = "The model is sure because it is learning.", "Nothing, while it still improves."
        return replace(finding, symptom="low entropy", severity="note", cause=cause, fix=fix, overrides=[], samples=[])
    if accuracy.around(history.step) > 0.8:
        cause, fix = "The model has learnt its training problems by heart.", "Train on more problems, or harder ones."
        return replace(finding, cause=cause, fix=fix, overrides=[])
    return finding


def entropy_explosion(history: History) -> Finding | None:
    entropy, has_bonus = history.entropy, history.recipe.entropy.bonus_target is not None
    spell = entropy.above(max(2 * entropy.start, entropy.start + 0.3))
    if not spell:
        return None
    return during(
        spell,
        "entropy explosion",
        f"Entropy rose from {entropy.start:.3g} to {spell.level:.3g} nats.",
        "The entropy bonus outweighs the reward."
        if has_bonus
        else "Updates that are too large are erasing the policy.",
        "Remove the bonus, or aim it below the starting entropy." if has_bonus else "Go back, with a lower rate.",
        overrides=["entropy.bonus_target=null", "entropy.bonus_step=0.005"] if has_bonus else [slower(history)],
        samples=samples(history, spell.last, is_wrong),
    )
