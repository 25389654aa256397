"""The reward is absent, tied, gamed or failing."""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from moerl.analysis.comparison import Measured, gain
from moerl.analysis.evaluation import row_accuracy
from moerl.doctor.findings import Finding, during, is_wrong, samples, slower, went
from moerl.doctor.history import History, Series, Spell

_HARDLY_EVER = 0.01
_MOSTLY_TIED = 0.9


def unrewarded(history: History) -> Series:
    """The latest steps in a row in which nothing earned anything."""
    reward = history["reward/mean"]
    none = reward.values == 0
    if len(tied := history["reward/tied_groups"]) == len(reward):
        none = (reward.values <= 0) & (tied.values == 1)  # or gains and losses may have cancelled
    return reward.trailing(none)


def is_hopeless(history: History) -> bool:
    return not history.recipe.distill.teacher and len(unrewarded(history)) >= history.recipe.doctor.zero_reward_steps


def no_reward(history: History) -> Finding | None:
    """A cold start if the model was never right, and otherwise a collapse."""
    accuracy = history.accuracy or history["reward/mean"]
    best = accuracy.smoothed().values.max(initial=0)
    if best > 5 * _HARDLY_EVER:
        finding = _reward_collapse(history, accuracy, best)
    else:
        finding = None if history.recipe.distill.teacher else _cold_start(history, accuracy)
    if not is_hopeless(history):
        return finding
    steps = unrewarded(history).steps
    spell = Spell(int(steps[0]), history.step, False, 0.0)
    finding = finding or (_collapsed(history, spell, best) if accuracy.values.any() else _cold(history, spell))
    evidence = f"No response has earned anything for {len(steps)} steps. {finding.evidence}"
    return replace(finding, severity="fatal", evidence=evidence)


def _cold_start(history: History, accuracy: Series) -> Finding | None:
    spell = accuracy.below(_HARDLY_EVER)
    if not spell:
        return None
    # Scores below zero, such as a distance from the answer, teach as long as they differ.
    is_graded_below_zero = (history["reward/correctness"] or accuracy).around(spell.last) < 0
    if is_graded_below_zero and history["reward/tied_groups"].around(spell.last) < _MOSTLY_TIED:
        return None
    return _cold(history, spell)


def _cold(history: History, spell: Spell) -> Finding:
    truncated, extracted = (history[name].around(spell.last) for name in ("response/truncated", "reward/extracted"))
    evidence, overrides = f"Accuracy is {spell.level:.3f}.", ["warm_start.max_updates=1000"]
    cause = "The task is out of the model's reach, or the reward does not recognise a right answer."
    if truncated > 0.5:
        evidence += f" {truncated:.0%} of responses are cut off."
        cause = f"The model does not finish within rollout.max_new_tokens. {cause}"
    elif extracted < 0.5:
        evidence += f" An answer is found in only {extracted:.0%} of responses."
        cause = "The model does not write its answer in the form that the reward looks for."
    fix = "Check the reward with `moerl audit`. Then warm-start, distil, give partial credit or use easier problems."
    return during(spell, "cold start", evidence, cause, fix, overrides=overrides, samples=samples(history, spell.last))


def _reward_collapse(history: History, accuracy: Series, best: float) -> Finding | None:
    smooth = accuracy.smoothed()
    peak = smooth.steps[smooth.values.argmax()]
    spell = accuracy.where(accuracy.steps > peak - 5).below(best / 3, window=10)
    return _collapsed(history, spell, best) if spell else None


def _collapsed(history: History, spell: Spell, best: float) -> Finding:
    return during(
        spell,
        "reward collapse",
        f"Accuracy fell from {best:.3f} at its best to {spell.level:.3f}.",
        "Updates that are too large have damaged the policy, or the reward has stopped working.",
        "Go back to before the onset, with a lower rate.",
        overrides=[slower(history)],
        samples=samples(history, spell.last),
    )


def tied_groups(history: History) -> Finding | None:
    dropped = history["reward/dropped_groups"].above(_MOSTLY_TIED)
    spell = history["reward/tied_groups"].above(_MOSTLY_TIED) or dropped
    if not spell or history.recipe.distill.teacher:
        return None
    evidence = f"{spell.level:.0%} of groups have equal rewards, and so no gradient."
    groups = defaultdict(list)
    for row in history.rollouts(spell.last):
        groups[row["group"]].append(row)
    cause, overrides = "The problems are too easy or too hard for this model.", ["objective.dynamic_sampling_rounds=4"]
    if groups:
        right, wrong = (fmean(all(row_accuracy(r) == mark for r in own) for own in groups.values()) for mark in (1, 0))
        alike = fmean(len({row["response"] for row in own}) == 1 for own in groups.values())
        evidence += f" In step {spell.last}, {right:.0%} are all right, {wrong:.0%} all wrong, and in {alike:.0%} "
        evidence += "every response is the same."
    if history.recipe.rollout.temperature < 0.5:
        cause, overrides = "The temperature is too low for responses to differ.", ["rollout.temperature=1"]
    fix = "Use problems that the model gets right 20% to 80% of the time, or sample until groups differ."
    return during(spell, "tied groups", evidence, cause, fix, overrides=overrides)


def reward_hacking(history: History) -> Finding | None:
    reward, accuracy = history["reward/mean"], history.accuracy
    if len(reward) < 10:
        return None
    # Twice the spread of one step's mean is about three standard errors of a difference between two windows.
    spread = float(abs(reward.values[1:] - reward.values[:-1]).mean())
    fallen = next((change for change in history.changes() if change.fell), None)
    before = reward.start if fallen is None or fallen.steps[0] < 5 else reward.around(fallen.steps[0])
    rise = reward.where(reward.steps > (fallen.steps[0] if fallen else 0) - 5).above(before + 2 * spread)
    worse = accuracy.below(0.7 * accuracy.start, window=10) if accuracy.start > 0.1 else None
    if not rise or rise.is_over or not (fallen or (worse and not worse.is_over)):
        return None

    evidence = [f"reward/mean rose from {before:.3g} to {rise.level:.3g}.", str(fallen or "")]
    evidence.append(went("reward/correctness", history, rise) if accuracy else "")
    config = history.recipe.reward
    ungated = [name for name, own in config.auxiliary.items() if own.gate == "none"]
    evidence += [went(f"reward/auxiliary/{name}", history, rise) for name in ungated]
    cause = "The verifier accepts wrong answers, or the model has memorised the training problems."
    if ungated or config.control:
        payers = " and ".join(f"reward.auxiliary.{name}" for name in ungated) or "reward.control"
        cause = f"{payers} pays whether or not the answer is right."
    return during(
        rise,
        "reward hacking",
        " ".join(filter(None, evidence)),
        cause,
        "Read the best-paid responses. Gate auxiliary rewards on correctness, and mend the verifier.",
        overrides=[f"reward.auxiliary.{name}.gate=hard" for name in ungated],
        samples=samples(history, rise.last, lambda row: (is_wrong(row), row["reward"] or 0)),
    )


def grading_faults(history: History) -> Finding | None:
    spell = history["reward/faults"].above(0.01)
    if not spell:
        return None
    return during(
        spell,
        "grading faults",
        f"{spell.level:.1%} of responses could not be graded.",
        "The reward crashes or runs out of time on some responses, which therefore escape any penalty.",
        "Try those responses with `moerl score`, and mend the reward or give it longer.",
        overrides=[f"reward.timeout={2 * history.recipe.reward.timeout:g}"],
        samples=samples(history, spell.last, lambda row: "fault" in row),
    )


# FOLD: The held-out scores disagree with training, or show nothing.
_FAR_KL = 0.5


def falling_evaluation(history: History) -> Finding | None:
    if not (fallen := next((change for change in history.changes() if change.fell), None)):
        return None
    metric = "policy/drift_kl" if history["policy/drift_kl"] else "policy/reference_kl"
    onset, kl = fallen.steps[0] + 1, history[metric].around(fallen.steps[1], 1)
    if kl > _FAR_KL:
        return Finding(
            "policy drift",
            "warning",
            onset,
            f"{fallen} {metric} is {kl:.2g}.",
            "The policy has moved far from where it began, and is losing what it knew.",
            "Go back to the best checkpoint, with a KL penalty and a lower rate.",
            [f"objective.kl_coef={max(0.01, 10 * history.recipe.objective.kl_coef):g}", slower(history)],
        )
    return Finding(
        "falling evaluation",
        "warning",
        onset,
        str(fallen),
        "The model overfits its training problems, or the rate is too high.",
        "Keep the best checkpoint, as promotion.validation does. Add problems, or lower the rate.",
        [slower(history)],
    )


def evaluation_format(history: History) -> Finding | None:
    trained = history["reward/extracted"]
    for name in history.names("eval/", "/extracted"):
        held_out = history[f"eval/{name}/extracted"]
        in_training = trained.around(history.step)
        if len(trained) >= 3 and (apart := held_out.trailing(held_out.values < in_training - 0.25)):
            return Finding(
                "format errors in evaluation",
                "warning",
                int(apart.steps[0]),
                f"An answer is found in {in_training:.0%} of training responses, but {apart.values[-1]:.0%} on {name}.",
                "That set's prompts ask for another form of answer, or another reward grades it.",
                "Give both the same instruction, as data.system_prompt does, and the same reward.",
            )
    return None


def unproven_gain(history: History) -> Finding | None:
    """Only of a finished run."""
    run, step = history.run, history.step
    names = [name for name in run.evaluated_sets() if {0, step} <= set(run.evaluated_steps(name))]
    if step < history.recipe.train.steps:
        return None
    gains = {name: gain(*(Measured.read(run.evaluation(name, own)) for own in (0, step))) for name in names}
    results = {name: own for name, own in gains.items() if own and own.problems > 9}
    if not results or any(own.interval[0] > 0 or own.interval[1] < 0 for own in results.values()):
        return None
    return Finding(
        "unproven gain",
        "note",
        step,
        " ".join(
            f"On {name} the gain is {own.difference:+.3f} ({own.interval[0]:+.3f} to {own.interval[1]:+.3f})."
            for name, own in results.items()
        ),
        "The change from step 0 is within the noise, so a rerun may not show it.",
        "Evaluate on more problems or train for longer, and compare several seeds with `moerl compare`.",
    )
