"""Responses grow, shrink or stop ending."""

from dataclasses import replace

from moerl.doctor.findings import Finding, during, is_wrong, samples, slower, went
from moerl.doctor.history import History, Row


# FOLD: The policy grows too sure, or too unsure.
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


_MUCH_TRUNCATION = 0.15


def _longest(row: Row) -> int:
    return len(row["response_ids"])


def _length_reward(history: History) -> list[str]:
    brevity = history.recipe.reward.auxiliary.get("brevity")
    return ["reward.auxiliary.brevity.gate=hard"] if brevity and brevity.gate == "none" else []


def runaway_length(history: History) -> Finding | None:
    truncated = history["response/truncated"]
    spell = truncated.above(max(_MUCH_TRUNCATION, truncated.start + 0.15, min(1.5 * truncated.start, 0.95)))
    if not spell:
        return None
    return during(
        spell,
        "runaway length",
        f"{went('response/truncated', history, spell, '.0%')} {went('response/length', history, spell)}",
        "Something pays for length or fails to punish it, so responses loop or ramble up to the limit.",
        "Penalise the last stretch of the budget, and remove any reward for length.",
        overrides=_length_reward(history) or ["objective.overlong_buffer=0.2"],
        samples=samples(history, spell.last, _longest),
    )


def tight_budget(history: History) -> Finding | None:
    truncated = history["response/truncated"]
    spell = truncated.above(_MUCH_TRUNCATION)
    if not spell or truncated.first <= _MUCH_TRUNCATION:
        return None
    return during(
        spell,
        "tight budget",
        f"{truncated.first:.0%} of responses were cut off from the start, and {spell.level:.0%} by step {spell.last}.",
        "rollout.max_new_tokens is too small for this task, so the model is taught to be brief rather than right.",
        "Allow longer responses, or ask for shorter ones in the prompt.",
        overrides=[f"rollout.max_new_tokens={2 * history.recipe.rollout.max_new_tokens}"],
        samples=samples(history, spell.last, _longest),
    )


def wrong_answers_lengthen(history: History) -> Finding | None:
    wrong, right = history["response/length_wrong"], history["response/length_right"]
    spell = wrong.above(1.4 * wrong.start, window=10)
    if not spell or not spell.level / wrong.start > 1.3 * right.around(spell.last, 10) / right.start:
        return None
    is_by_sequence = history.recipe.objective.aggregation == "sequence"
    return during(
        spell,
        "wrong answers lengthen",
        f"{went('response/length_wrong', history, spell)} {went('response/length_right', history, spell)}",
        "Averaging the loss over each response spreads a wrong one's penalty thinner the longer it is."
        if is_by_sequence
        else "The model rambles when it is unsure, and nothing discourages that.",
        "Divide the loss by a constant length, and penalise the last stretch of the budget.",
        overrides=["objective.aggregation=constant" if is_by_sequence else "objective.overlong_buffer=0.2"],
        samples=samples(history, spell.last, lambda row: (is_wrong(row), _longest(row))),
    )


def length_collapse(history: History) -> Finding | None:
    length, accuracy = history["response/length"], history.accuracy
    spell = length.below(0.7 * length.start)
    if not spell or not accuracy.around(spell.last, 10) < 0.8 * accuracy.start:  # brevity alone is no fault
        return None
    return during(
        spell,
        "length collapse",
        f"{went('response/length', history, spell)} {went('reward/correctness', history, spell)}",
        "A short failure earns more than an honest attempt.",
        "Let brevity pay only for a right answer.",
        overrides=_length_reward(history),
        samples=samples(history, spell.last, lambda row: -_longest(row)),
    )


def turn_spike(history: History) -> Finding | None:
    turns = history["response/turns"]
    spell = turns.above(1.75 * turns.start)
    if not spell or history.accuracy.around(spell.last, 10) > history.accuracy.start + 0.05:
        return None
    return during(
        spell,
        "turn spike",
        f"{went('response/turns', history, spell)} {went('reward/correctness', history, spell)}",
        "The model calls its tools over and over, to no gain. That often comes some steps before the reward falls.",
        "Read the longest episodes, look for a reward that pays for calls, and limit the turns.",
        overrides=[f"environment.max_turns={max(2, round(1.5 * turns.start))}"],
        samples=samples(history, spell.last, lambda row: row.get("turns", 0)),
    )
