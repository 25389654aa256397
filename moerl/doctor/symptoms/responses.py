"""Responses grow, shrink or stop ending."""

from moerl.doctor.findings import Finding, during, is_wrong, samples, went
from moerl.doctor.history import History, Row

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
