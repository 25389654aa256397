"""Detectors of what the policy writes: it grows too sure or too unsure, or its responses grow, shrink or never end."""

from dataclasses import replace
from operator import itemgetter

from moerl.doctor.findings import CHANGED_TEXT, DECLINE, Finding, detects, finding_during, is_wrong, lower_lr, samples
from moerl.doctor.history import History

_MUCH_TRUNCATION = 0.15


@detects("entropy collapse", explains=DECLINE, is_policy_failure=True)
def entropy_collapse(history: History) -> Finding | None:
    """Entropy has fallen far, and the model has not improved since."""
    if not (finding := _entropy_fall(history, while_learning=False)):
        return None
    if history.accuracy.around(history.step) > 0.8:
        cause, fix = "The model has learnt its training problems by heart.", "Train on more problems, or harder ones."
        return replace(finding, cause=cause, fix=fix, overrides=[])
    return finding


@detects("low entropy")
def low_entropy(history: History) -> Finding | None:
    """Entropy has fallen far, but the model still improves."""
    if not (finding := _entropy_fall(history, while_learning=True)):
        return None
    cause, fix = "The model is sure because it is learning.", "Nothing, while it still improves."
    return Finding("note", finding.onset_step, finding.evidence, cause, fix)


@detects(
    "entropy explosion", explains=(*CHANGED_TEXT, "runaway length", "wrong answers lengthen"), is_policy_failure=True
)
def entropy_explosion(history: History) -> Finding | None:
    """Entropy has at least doubled."""
    entropy = history.entropy
    if not (spell := entropy.above(max(2 * entropy.start, entropy.start + 0.3))):
        return None
    evidence = f"Entropy rose from {entropy.start:.3g} to {spell.level:.3g} nats."
    if history.recipe.entropy.bonus_coef:
        cause, fix = "The entropy bonus outweighs the reward.", "Remove the bonus, or lower its coefficient."
        overrides = ["entropy.bonus_coef=0"]
    elif history.recipe.entropy.bonus_target is None:
        cause, fix = "Updates that are too large are erasing the policy.", "Go back, with a lower rate."
        overrides = [lower_lr(history)]
    else:
        cause = "The entropy bonus outweighs the reward."
        fix = "Remove the bonus, or aim it below the starting entropy."
        overrides = ["entropy.bonus_target=null", "entropy.bonus_step=0.005"]
    wrong = samples(history, spell.last, is_wrong)
    return finding_during(spell, evidence, cause, fix, overrides=overrides, samples=wrong)


@detects(
    "runaway length",
    explains=(*CHANGED_TEXT, "wrong answers lengthen", "tight budget", "episodes at their limits"),
    is_policy_failure=True,
)
def runaway_length(history: History) -> Finding | None:
    """Many more responses reach the token limit than at the start."""
    truncated = history["response/truncated"]
    spell = truncated.above(max(_MUCH_TRUNCATION, truncated.start + 0.15, min(1.5 * truncated.start, 0.95)))
    if not spell:
        return None
    return finding_during(
        spell,
        f"{history.trend('response/truncated', spell, '.0%')} {history.trend('response/length', spell)}",
        "Something pays for length or fails to punish it, so responses loop or ramble up to the limit.",
        "Penalise the last stretch of the budget, and remove any reward for length.",
        overrides=_gate_brevity(history) or ["objective.overlong_buffer=0.2"],
        samples=samples(history, spell.last, itemgetter("tokens")),
    )


@detects("tight budget", explains=("episodes at their limits",))
def tight_budget(history: History) -> Finding | None:
    """Many responses have reached the token limit from the first step on."""
    truncated = history["response/truncated"]
    spell = truncated.above(_MUCH_TRUNCATION)
    if not spell or truncated.first <= _MUCH_TRUNCATION:
        return None
    finding = finding_during(
        spell,
        f"{truncated.first:.0%} of responses were cut off from the start, and {spell.level:.0%} by step {spell.last}.",
        "rollout.max_new_tokens is too small for this task, so the model is taught to be brief rather than right.",
        "Allow longer responses, or ask for shorter ones in the prompt.",
        overrides=[f"rollout.max_new_tokens={2 * history.recipe.rollout.max_new_tokens}"],
        samples=samples(history, spell.last, itemgetter("tokens")),
    )
    limits = [row.get("limit", "tokens") for row in history.responses(spell.last) if row["finish"] == "length"]
    if limits.count("tokens") < len(limits) / 2:
        cause = "The max_tokens of the agent's own requests cuts the replies short."
        return replace(finding, cause=cause, fix="Raise it in the agent, or leave it out.", overrides=[])
    return finding


@detects("wrong answers lengthen")
def wrong_answers_lengthen(history: History) -> Finding | None:
    """Wrong responses have grown, and faster than right ones."""
    wrong, right = history["response/length_wrong"], history["response/length_right"]
    spell = wrong.above(1.4 * wrong.start, window=10)
    if not spell or not spell.level / wrong.start > 1.3 * right.around(spell.last, 10) / right.start:
        return None
    turns = history["response/turns"]
    if turns.around(spell.last) > 1.1 * turns.start:  # it has taken to its tools; runaway turns have a detector
        return None
    cause = "The model rambles when it is unsure, and nothing discourages that."
    override = "objective.overlong_buffer=0.2"
    if history.recipe.objective.aggregation == "sequence":
        cause = "Averaging the loss over each response spreads a wrong one's penalty thinner the longer it is."
        override = "objective.aggregation=constant"
    return finding_during(
        spell,
        f"{history.trend('response/length_wrong', spell)} {history.trend('response/length_right', spell)}",
        cause,
        "Divide the loss by a constant length, and penalise the last stretch of the budget.",
        overrides=[override],
        samples=samples(history, spell.last, lambda row: (is_wrong(row), row["tokens"])),
    )


@detects("length collapse", explains=(*CHANGED_TEXT, "entropy collapse"), is_policy_failure=True)
def length_collapse(history: History) -> Finding | None:
    """Responses have shrunk, and accuracy has fallen with them."""
    length, accuracy = history["response/length"], history.accuracy
    spell = length.below(0.7 * length.start)
    if not spell or not accuracy.around(spell.last, 10) < 0.8 * accuracy.start:  # brevity alone is no fault
        return None
    return finding_during(
        spell,
        f"{history.trend('response/length', spell)} {history.trend('reward/correctness', spell)}",
        "A short failure earns more than an honest attempt.",
        "Let brevity pay only for a right answer.",
        overrides=_gate_brevity(history),
        samples=samples(history, spell.last, lambda row: -row["tokens"]),
    )


def _entropy_fall(history: History, while_learning: bool) -> Finding | None:
    """A fall of entropy to a quarter of the start, if `while_learning` matches whether the model has improved since."""
    entropy, accuracy = history.entropy, history.accuracy
    if not (spell := entropy.below(entropy.start / 4)):
        return None
    if changes := history.eval_changes(since=spell.onset):
        is_learning, progress = any(change.rose for change in changes), " ".join(map(str, changes))
    else:
        before, after = accuracy.around(spell.onset, 10), accuracy.around(history.step, 10)
        is_learning = after > before + 0.05
        progress = f"Since then, accuracy went from {before:.3f} to {after:.3f}." if accuracy else ""
    if is_learning != while_learning:
        return None
    finding = finding_during(
        spell,
        f"Entropy fell from {entropy.start:.3g} to {spell.level:.3g} nats.",
        "Large or repeated updates have made the policy sure of itself, right or wrong, so it no longer explores.",
        "Take smaller or fewer updates on each batch, or protect entropy with Clip-Cov.",
        overrides=[lower_lr(history), "entropy.clip_cov_fraction=2e-4"],
        samples=samples(history, spell.last),
    )
    return replace(finding, evidence=f"{finding.evidence} {progress}".strip())


def _gate_brevity(history: History) -> list[str]:
    """The override that lets the brevity reward pay only for a right answer, if it is now ungated."""
    brevity = history.recipe.reward.auxiliary.get("brevity")
    return ["reward.auxiliary.brevity.gate=hard"] if brevity and brevity.gate == "none" else []
