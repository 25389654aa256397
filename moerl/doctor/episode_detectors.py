"""Detectors of how episodes go: calls that cannot be run, more and more turns, limits, and rewritten histories."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from moerl.analysis import episodes
from moerl.doctor.findings import Finding, detects, finding_during, is_wrong, lower_lr, samples
from moerl.doctor.history import History, Series, Spell

_CLEAR_GAIN = 0.05


@detects("malformed calls", explains=("turn spike", "episodes at their limits"))
def malformed_calls(history: History) -> Finding | None:
    """Many replies have a tool call that cannot be run."""
    rate = _with_turns(history, "response/malformed_calls", lambda turns, calls: calls / np.maximum(turns, 1))
    if not (spell := rate.above(episodes.MANY_MALFORMED)):
        return None
    finding = finding_during(
        spell,
        f"Malformed calls went from {rate.start:.2g} for each reply at the start to {spell.level:.2g}.",
        "The model does not know the format of a call, or what the tools take.",
        episodes.MALFORMED_FIX,
        samples=samples(history, spell.last, lambda row: row.get("malformed_calls", 0)),
    )
    if spell.level > 2 * rate.start:
        cause = "Updates are erasing the format of a call, or a broken call earns as much as a sound one."
        fix = "Go back, with a lower rate, and check that the reward needs the tools' results."
        return replace(finding, cause=cause, fix=fix, overrides=[lower_lr(history)])
    if spell.level < 0.75 * rate.start or _is_learning(history, spell):
        return replace(finding, severity="note", fix="Nothing, while the model still improves.")
    return finding


@detects("rewritten history")
def rewritten_history(history: History) -> Finding | None:
    """Nearly every turn begins a segment."""
    share = _with_turns(history, "response/segments", episodes.rewritten_share)
    if not (spell := share.above(episodes.MOSTLY_REWRITTEN)):
        return None
    turns, segments = (history[name].around(spell.last) for name in ("response/turns", "response/segments"))
    return finding_during(
        spell,
        f"Episodes of {turns:.1f} turns have {segments:.1f} segments.",
        "The agent's requests do not continue the earlier ones, so each turn's context is computed and trained anew.",
        episodes.REWRITTEN_FIX,
        samples=samples(history, spell.last, lambda row: row.get("segments", 0)),
    )


@detects("turn spike", explains=("episodes at their limits",))
def turn_spike(history: History) -> Finding | None:
    """Episodes take many more turns, with no gain in accuracy."""
    turns = history["response/turns"]
    spell = turns.above(1.75 * turns.start)
    if not spell or _is_learning(history, spell):
        return None
    return finding_during(
        spell,
        f"{history.trend('response/turns', spell)} {history.trend('reward/correctness', spell)}",
        "The model calls its tools over and over, to no gain. That often comes some steps before the reward falls.",
        "Read the longest episodes, look for a reward that pays for calls, and limit the turns.",
        overrides=_overrides(history, "max_turns", lambda now: min(now, max(2, round(1.5 * turns.start)))),
        samples=samples(history, spell.last, lambda row: row.get("turns", 0)),
    )


@detects("episodes at their limits")
def episodes_at_their_limits(history: History) -> Finding | None:
    """A limit ends many episodes before they are right."""
    if not (spell := history["response/limited"].above(episodes.MANY_LIMITED)):
        return None
    evidence, overrides = history.trend("response/limited", spell, ".0%"), []
    if rows := [row for row in history.responses(spell.last) if "limit" in row]:
        failures = episodes.failures_by_limit(rows)
        if failures.total() <= episodes.MANY_LIMITED * len(rows):
            return None
        evidence += (
            f" Of {len(rows)} episodes in step {spell.last}, these failed: {episodes.describe_limits(failures)}."
        )
        ((commonest, _),) = failures.most_common(1)
        if commonest == "tokens":
            overrides = [f"rollout.max_new_tokens={2 * history.recipe.rollout.max_new_tokens}"]
        else:
            overrides = _overrides(history, f"max_{commonest}", lambda now: 2 * now)
    finding = finding_during(
        spell,
        evidence,
        "The task needs more room than an episode has, or the model does not know when to stop.",
        "If the episodes were getting somewhere, raise the limit. If they loop, say in the prompt how to end.",
        overrides=overrides,
        samples=samples(history, spell.last, lambda row: (bool(row.get("limit")), is_wrong(row))),
    )
    return replace(finding, severity="note") if _is_learning(history, spell) else finding


def _is_learning(history: History, spell: Spell) -> bool:
    return history.accuracy.around(spell.last, 10) > history.accuracy.start + _CLEAR_GAIN


def _with_turns(history: History, name: str, combine: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Series:
    """`combine` of the mean turns and another metric, in the steps that have both."""
    turns, other = history["response/turns"], history[name]
    steps, in_turns, in_other = np.intersect1d(turns.steps, other.steps, return_indices=True)
    return Series(steps, combine(turns.values[in_turns], other.values[in_other]))


def _overrides(history: History, key: str, change: Callable[[int], int]) -> list[str]:
    """The overrides that change a limit in each training environment that has it: the recipe's, or a source's own."""
    recipe, overrides = history.recipe, []
    for place, source in recipe.data.sources_by_key.items():
        environment = recipe.environment_of(source)
        if place.startswith("data.train") and environment and (environment.agent or key != "max_segments"):
            now, section = getattr(environment, key), f"{place}.environment" if source.environment else "environment"
            overrides += [f"{section}.{key}={change(now)}"] if change(now) != now else []
    return list(dict.fromkeys(overrides))
