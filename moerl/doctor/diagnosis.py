"""Running every detector, and putting causes before their consequences."""

from collections.abc import Iterable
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
_OF_THE_POLICY = (*_WRECKS, "runaway length", "length collapse", "entropy collapse", "entropy explosion")
_SAME_TIME = 2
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
    findings = [_completed(_as_consequence(finding, found), history) for finding in found]
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def fatal_finding(history: History) -> Finding | None:
    """The same as `diagnose` would give, at far less cost for each step."""
    found = updates.non_finite(history), sampler.stale_weights(history)
    for finding in (*found, rewards.no_reward(history) if rewards.is_hopeless(history) else None):
        if finding and finding.severity == "fatal":
            return _completed(finding, history)
    return None


def _as_consequence(finding: Finding, found: Iterable[Finding]) -> Finding:
    for other in found if finding.severity == "warning" else ():
        if other.is_alarm and _explains(other, finding):
            return replace(finding, severity="note", cause=f"It probably follows from the {other.symptom}.")
    return finding


def _explains(cause: Finding, effect: Finding) -> bool:
    """Failures of the policy itself bring each other on, so among them the order of events decides."""
    lead = effect.onset_step - cause.onset_step
    if effect.symptom in _OF_THE_POLICY and abs(lead) > _SAME_TIME and (lead < 0 or cause.symptom in _WRECKS):
        return lead > 0
    return effect.symptom in _EXPLAINS.get(cause.symptom, ())


def _completed(finding: Finding, history: History) -> Finding:
    earlier = [step for step in history.run.checkpoint_steps() if step < finding.onset_step]
    anchor = finding.symptom.lower().replace(" ", "-")
    return replace(finding, checkpoint=max(earlier, default=None), manual=f"{MANUAL}#{anchor}")
