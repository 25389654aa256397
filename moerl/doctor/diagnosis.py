"""Running every detector, and putting causes before their consequences."""

from dataclasses import replace

from moerl.doctor.findings import SEVERITIES, Detector, Finding
from moerl.doctor.history import History
from moerl.doctor.symptoms import entropy, held_out, responses, rewards, routers, sampler, updates

MANUAL = "docs/troubleshooting.md"

# From causes to effects, which is how findings of one severity are listed.
DETECTORS: tuple[Detector, ...] = (
    *(updates.non_finite, sampler.stale_weights, sampler.misaligned_routes, sampler.initial_mismatch),
    *(rewards.grading_faults, responses.length_collapse, responses.runaway_length, rewards.reward_hacking),
    *(routers.router_collapse, entropy.entropy_explosion, entropy.entropy_collapse),
    *(sampler.growing_mismatch, sampler.stale_data, updates.gradient_without_advantage),
    *(responses.turn_spike, responses.wrong_answers_lengthen, rewards.no_reward, responses.tight_budget),
    *(rewards.tied_groups, routers.router_shift, updates.over_clipping, updates.gradient_spike),
    *(held_out.evaluation_format, held_out.falling_evaluation, updates.never_clips, held_out.unproven_gain),
)

_DECLINE = ("reward collapse", "policy drift", "falling evaluation", "tied groups", "unproven gain")
_CHANGED_TEXT = (*_DECLINE, "router collapse", "format errors in evaluation")
_WRECKS = ("reward collapse", "router collapse")
_OF_THE_POLICY = ("router collapse", "runaway length", "length collapse", "entropy collapse", "entropy explosion")
_SAME_TIME = 2
_REWARD_LEAD = 5
"""Whatever goes wrong, the reward is apt to show it this many steps sooner than its own metric does."""
_EXPLAINS = {
    "stale sampler weights": (*_DECLINE, "growing mismatch", "stale data"),
    "misaligned routes": (*_DECLINE, "initial mismatch", "stale data"),
    "length collapse": (*_CHANGED_TEXT, "entropy collapse"),
    "runaway length": (*_CHANGED_TEXT, "wrong answers lengthen", "tight budget"),
    "reward hacking": (*_CHANGED_TEXT, "entropy collapse"),
    "entropy explosion": (*_CHANGED_TEXT, "runaway length", "wrong answers lengthen"),
    "entropy collapse": _DECLINE,
    "router collapse": _DECLINE,
    "cold start": ("tied groups", "tight budget", "unproven gain"),
    "reward collapse": _DECLINE[1:],
}


def diagnose(history: History) -> list[Finding]:
    """Worst first."""
    found = [finding for detect in DETECTORS if (finding := detect(history))]
    findings = [_completed(_as_consequence(finding, found), found, history) for finding in found]
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def fatal_finding(history: History) -> Finding | None:
    """The first that `diagnose` would give, at far less cost while there is none."""
    found = updates.non_finite(history), sampler.stale_weights(history)
    is_fatal = rewards.is_hopeless(history) or any(own and own.severity == "fatal" for own in found)
    return diagnose(history)[0] if is_fatal else None


def _as_consequence(finding: Finding, found: list[Finding]) -> Finding:
    causes = [other for other in found if other.is_alarm and _explains(other, finding, found)]
    if not causes or not finding.is_alarm:
        return finding
    root = min(causes, key=lambda other: other.onset_step + _REWARD_LEAD * (other.symptom == "reward collapse"))
    finding = replace(finding, cause=f"It probably follows from the {root.symptom}.")
    if finding.severity == "fatal":
        return replace(finding, fix=root.fix, overrides=root.overrides)
    return replace(finding, severity="note")


def _explains(cause: Finding, effect: Finding, found: list[Finding]) -> bool:
    """Failures of the policy bring each other on. One hides another only if it clearly came first."""
    lead, is_known = effect.onset_step - cause.onset_step, effect.symptom in _EXPLAINS.get(cause.symptom, ())
    if effect.symptom == "reward collapse":
        return is_known and lead >= -_REWARD_LEAD
    if effect.symptom == "tied groups":
        return is_known and lead >= -_SAME_TIME
    if effect.symptom not in _OF_THE_POLICY:
        return is_known
    if cause.symptom == "reward collapse":
        return lead > _REWARD_LEAD and not any(other.is_alarm and _explains(other, cause, found) for other in found)
    return lead > _SAME_TIME and (is_known or cause.symptom == "router collapse")


def _completed(finding: Finding, found: list[Finding], history: History) -> Finding:
    """A checkpoint from after the policy was wrecked is no way back, even if this finding began later still."""
    onset = min([finding.onset_step, *(own.onset_step for own in found if own.is_alarm and own.symptom in _WRECKS)])
    earlier = [step for step in history.run.checkpoint_steps() if step < onset]
    anchor = finding.symptom.lower().replace(" ", "-")
    layers = [history.dense_layers + row for row in finding.layers]
    return replace(finding, layers=layers, checkpoint_step=max(earlier, default=None), manual=f"{MANUAL}#{anchor}")
