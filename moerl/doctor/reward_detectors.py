"""Detectors of the reward, which may be absent, tied, gamed or failing, and of held-out scores that show no gain."""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean

import numpy as np

from moerl.analysis.evaluation import row_accuracy
from moerl.doctor.findings import CHANGED_TEXT, NO_GAIN, Finding, detects, finding_during, is_wrong, lower_lr, samples
from moerl.doctor.history import EvalChange, History, Series, Spell

_HARDLY_EVER, _SOMETIMES = 0.01, 0.05
"""The accuracy below which a start is cold, and that which a model must once have passed for it not to be."""
_MOSTLY_TIED = 0.9
_FAR_KL = 0.5


def _is_hopeless(history: History) -> bool:
    """Whether nothing has earned a reward for `doctor.zero_reward_steps`, and there is no teacher to learn from."""
    return not history.recipe.distill.teacher and len(_unrewarded(history)) >= history.recipe.doctor.zero_reward_steps


@detects("cold start", explains=("tied groups", "tight budget", "unproven gain"), may_be_fatal=_is_hopeless)
def cold_start(history: History) -> Finding | None:
    """The model has hardly ever been right."""
    accuracy = history.accuracy or history["reward/mean"]
    if history.recipe.distill.teacher or accuracy.smoothed().values.max(initial=0) > _SOMETIMES:
        return None
    spell = accuracy.below(_HARDLY_EVER)
    is_negative = spell and (history["reward/correctness"] or accuracy).around(spell.last) < 0
    if spell and is_negative and history["reward/tied_groups"].around(spell.last) < _MOSTLY_TIED:
        spell = None  # scores below zero, such as a distance from the answer, give a gradient as long as they differ
    if not spell and not accuracy.values.any():
        spell = _hopeless_spell(history)
    if not spell:
        return None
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
    finding = finding_during(spell, evidence, cause, fix, overrides=overrides, samples=samples(history, spell.last))
    return _fatal_if_hopeless(finding, history)


@detects("reward collapse", explains=NO_GAIN, wrecks_policy=True, may_be_fatal=_is_hopeless)
def reward_collapse(history: History) -> Finding | None:
    """Accuracy has fallen to a third of its best, or a model that was once right now earns nothing."""
    accuracy = history.accuracy or history["reward/mean"]
    smooth = accuracy.smoothed()
    best, spell = smooth.values.max(initial=0), None
    if best > _SOMETIMES:
        peak = smooth.steps[smooth.values.argmax()]
        spell = accuracy.where(accuracy.steps > peak - 5).below(best / 3, window=10)
    spell = spell or _hopeless_spell(history)
    if not spell or cold_start(history):
        return None
    cause = "Updates that are too large have damaged the policy, or the reward has stopped working."
    fix, overrides = "Go back to before the onset, with a lower rate.", [lower_lr(history)]
    if history["reward/retired_problems"].values.any() and not _eval_fall(history):
        if _retiring_explains(history, spell) and not _is_hopeless(history):
            return None
        cause = f"data.retire_after may have left only problems that the model cannot solve. If not: {cause}"
        fix, overrides = f"Evaluate the latest checkpoint. If it is sound, add easier problems. If not: {fix}", []
    evidence = f"Accuracy fell from {best:.3f} at its best to {spell.level:.3f}."
    finding = finding_during(spell, evidence, cause, fix, overrides=overrides, samples=samples(history, spell.last))
    return _fatal_if_hopeless(finding, history)


@detects("tied groups")
def tied_groups(history: History) -> Finding | None:
    """Nearly every group has equal rewards, or is dropped for that."""
    dropped = history["reward/dropped_groups"].above(_MOSTLY_TIED)
    spell = history["reward/tied_groups"].above(_MOSTLY_TIED) or dropped
    if not spell or history.recipe.distill.teacher:
        return None
    evidence = f"{spell.level:.0%} of groups have equal rewards, and so no gradient."
    groups = defaultdict(list)
    for row in history.responses(spell.last):
        groups[row["group"]].append(row)
    cause, overrides = "The problems are too easy or too hard for this model.", ["objective.dynamic_sampling_rounds=4"]
    if groups:
        accuracies = [{row_accuracy(row) for row in group} for group in groups.values()]
        right, wrong = accuracies.count({1}) / len(groups), accuracies.count({0}) / len(groups)
        alike = fmean(len({row["text_hash"] for row in group}) == 1 for group in groups.values())
        evidence += f" In step {spell.last}, {right:.0%} are all right, {wrong:.0%} all wrong, and in {alike:.0%} "
        evidence += "every response is the same."
    if history.recipe.rollout.temperature < 0.5:
        cause, overrides = "The temperature is too low for responses to differ.", ["rollout.temperature=1"]
    fix = "Use problems that the model gets right 20% to 80% of the time, or sample until groups differ."
    return finding_during(spell, evidence, cause, fix, overrides=overrides)


@detects("reward hacking", explains=(*CHANGED_TEXT, "entropy collapse"))
def reward_hacking(history: History) -> Finding | None:
    """The reward has risen while held-out or training accuracy has fallen."""
    reward, accuracy = history["reward/mean"], history.accuracy
    if len(reward) < 10:
        return None
    fallen = _eval_fall(history)
    best_step = fallen.steps[0] if fallen else 0
    before = reward.start if best_step < 5 else reward.around(best_step)
    since = reward.where(reward.steps > best_step - 5)
    # Twice the spread of one step's mean is about three standard errors of a difference between two windows.
    # Only these steps count, as a reward is quieter while it is near zero.
    limit = before + 2 * float(abs(np.diff(reward.values[-max(10, len(since)) :])).mean())
    rise = since.above(limit)
    if fallen and not reward.around(fallen.steps[1]) > limit:
        fallen = None  # the reward rose only after that evaluation, and the next may rise with it
    worse = accuracy.below(0.7 * accuracy.start, window=10) if accuracy.start > 0.1 else None
    is_worse = worse and not worse.is_over and not _retiring_explains(history, worse)
    if not rise or rise.is_over or not (fallen or is_worse):
        return None

    evidence = [f"reward/mean rose from {before:.3g} to {rise.level:.3g}."]
    if fallen:
        evidence.append(str(fallen))
    if accuracy:
        evidence.append(history.trend("reward/correctness", rise))
    config = history.recipe.reward
    ungated = [name for name, auxiliary in config.auxiliary.items() if auxiliary.gate == "none"]
    evidence += [history.trend(f"reward/auxiliary/{name}", rise) for name in ungated]
    cause = "The verifier accepts wrong answers, or the model has memorised the training problems."
    if ungated or config.control:
        payers = " and ".join(f"reward.auxiliary.{name}" for name in ungated) or "reward.control"
        cause = f"{payers} pays whether or not the answer is right."
    return finding_during(
        rise,
        " ".join(evidence),
        cause,
        "Read the best-paid responses. Gate auxiliary rewards on correctness, and mend the verifier.",
        overrides=[f"reward.auxiliary.{name}.gate=hard" for name in ungated],
        samples=samples(history, rise.last, lambda row: (is_wrong(row), row["reward"] or 0)),
    )


@detects("grading faults")
def grading_faults(history: History) -> Finding | None:
    """The reward fails on more than 1% of responses."""
    if not (spell := history["reward/faults"].above(0.01)):
        return None
    return finding_during(
        spell,
        f"{spell.level:.1%} of responses could not be graded.",
        "The reward crashes or runs out of time on some responses, which therefore escape any penalty.",
        "Try those responses with `moerl score`, and mend the reward or give it longer.",
        overrides=[f"reward.timeout={2 * history.recipe.reward.timeout:g}"],
        samples=samples(history, spell.last, lambda row: "fault" in row),
    )


@detects("policy drift")
def policy_drift(history: History) -> Finding | None:
    """Held-out accuracy has fallen, and the policy is far from where it began."""
    fallen = _eval_fall(history)
    metric = "policy/drift_kl" if history["policy/drift_kl"] else "policy/reference_kl"
    if not fallen or not (kl := history[metric].around(fallen.steps[1], 1)) > _FAR_KL:
        return None
    return Finding(
        "warning",
        fallen.steps[0] + 1,
        f"{fallen} {metric} is {kl:.2g}.",
        "The policy has moved far from where it began, and is losing what it knew.",
        "Go back to the best checkpoint, with a KL penalty and a lower rate.",
        [f"objective.kl_coef={max(0.01, 10 * history.recipe.objective.kl_coef):g}", lower_lr(history)],
    )


@detects("falling evaluation")
def falling_evaluation(history: History) -> Finding | None:
    """Held-out accuracy has fallen, and the policy has not drifted far."""
    if not (fallen := _eval_fall(history)) or policy_drift(history):
        return None
    cause = "The model overfits its training problems, or the rate is too high."
    fix = "Keep the best checkpoint, as promotion.validation does. Add problems, or lower the rate."
    return Finding("warning", fallen.steps[0] + 1, str(fallen), cause, fix, [lower_lr(history)])


@detects("format errors in evaluation")
def format_errors_in_evaluation(history: History) -> Finding | None:
    """An answer is found far less often on a held-out set than in training."""
    trained = history["reward/extracted"]
    for name in history.names("eval/", "/extracted"):
        held_out = history[f"eval/{name}/extracted"]
        in_training = trained.around(history.step)
        if len(trained) >= 3 and (apart := held_out.trailing(held_out.values < in_training - 0.25)):
            return Finding(
                "warning",
                int(apart.steps[0]),
                f"An answer is found in {in_training:.0%} of training responses, but {apart.values[-1]:.0%} on {name}.",
                "That set's prompts ask for another form of answer, or another reward grades it.",
                "Give both the same instruction, as data.system_prompt does, and the same reward.",
            )
    return None


@detects("gain from format")
def gain_from_format(history: History) -> Finding | None:
    """Most of a held-out set's gain comes from answers that could not be read before.

    Format is what a model learns first, so this is only a note until the run has finished.
    """
    evidence, onsets = [], []
    for name in history.run.evaluated_sets():
        if not (gain := history.gain(name)):
            continue
        first, last, result = gain
        if (split := result.split) and split.is_mostly_format:
            onsets.append(first + 1)
            rest = split.rest if split.is_rest_known else "is unknown"
            evidence.append(
                f"On {name}, accuracy gained {result.difference:+.3f} from step {first} to step {last}. Format gives "
                f"{split.format}, and the rest {rest}. Responses that the reward could not read went from "
                f"{split.troubled[0]:.0%} to {split.troubled[1]:.0%}."
            )
    if not evidence:
        return None
    return Finding(
        "warning" if history.step >= history.recipe.train.steps else "note",
        min(onsets),
        " ".join(evidence),
        "The model may have learnt little more than to finish in time, or to write its answer as the reward wants it.",
        "Report the rest beside the whole gain. To measure more than format, change the prompt, the reward or "
        "the token budget until the starting model's answers can be read.",
    )


@detects("unproven gain")
def unproven_gain(history: History) -> Finding | None:
    """The run has finished, and no held-out set has changed by more than its noise."""
    run, step = history.run, history.step
    if step < history.recipe.train.steps:
        return None
    names = [name for name in run.evaluated_sets() if {0, step} <= set(run.evaluated_steps(name))]
    if not names and not history.recipe.eval.at_start and run.evaluated_sets():
        cause = "eval.at_start=false skipped it, so the held-out scores have no baseline."
        start = f" model.path={run.checkpoint(0)}" if history.recipe.warm_start.max_updates else ""
        fix = f"Evaluate its start with `moerl eval {run.config}{start}`. Then `moerl compare` that with the run."
        return Finding("note", step, "There is no evaluation from before training.", cause, fix)
    gains = {name: gain for name in names if (gain := history.gain(name))}
    results = {name: result for name, (_, _, result) in gains.items() if result.problems > 9}
    if not results or any(result.interval[0] > 0 or result.interval[1] < 0 for result in results.values()):
        return None
    evidence = " ".join(
        f"On {name} the gain is {result.difference:+.3f} ({result.interval[0]:+.3f} to {result.interval[1]:+.3f})."
        for name, result in results.items()
    )
    cause = "The change from step 0 is within the noise, so a rerun may not show it."
    fix = "Evaluate on more problems or train for longer, and compare several seeds with `moerl compare`."
    return Finding("note", step, evidence, cause, fix)


def _unrewarded(history: History) -> Series:
    """The latest steps in a row in which no response earned anything."""
    reward = history["reward/mean"]
    is_unrewarded = reward.values == 0
    if len(tied := history["reward/tied_groups"]) == len(reward):
        is_unrewarded = (reward.values <= 0) & (tied.values == 1)  # or gains and losses may have cancelled
    return reward.trailing(is_unrewarded)


def _hopeless_spell(history: History) -> Spell | None:
    return Spell(int(_unrewarded(history).steps[0]), history.step, False, 0.0) if _is_hopeless(history) else None


def _fatal_if_hopeless(finding: Finding, history: History) -> Finding:
    if not _is_hopeless(history):
        return finding
    evidence = f"No response has earned anything for {len(_unrewarded(history))} steps. {finding.evidence}"
    return replace(finding, severity="fatal", evidence=evidence)


def _retiring_explains(history: History, fall: Spell) -> bool:
    """Whether a held-out set shows the model to be sound since training accuracy fell, and so the problems harder.

    A small or hard set can lose everything within its noise, so it must have kept half of its best.
    """
    if not history["reward/retired_problems"].values.any() or _eval_fall(history):
        return False
    return any(each.steps[1] >= fall.onset and each.values[1] > each.values[0] / 2 for each in history.eval_changes())


def _eval_fall(history: History) -> EvalChange | None:
    """The change in the first held-out set whose accuracy has fallen from its best."""
    return next((change for change in history.eval_changes() if change.fell), None)
