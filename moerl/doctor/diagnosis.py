"""The diagnosis of a run: every detector's finding, with causes told apart from their consequences."""

from dataclasses import replace

from moerl.doctor import episode_detectors, policy_detectors, reward_detectors, sampler_detectors, update_detectors
from moerl.doctor.findings import SEVERITIES, Detector, Finding
from moerl.doctor.history import History, Row

# Every detector, from causes to effects. Findings of one severity are listed in this order.
DETECTORS: tuple[Detector, ...] = (
    update_detectors.nan_gradient,
    sampler_detectors.stale_sampler_weights,
    sampler_detectors.misaligned_routes,
    sampler_detectors.initial_mismatch,
    reward_detectors.grading_faults,
    policy_detectors.length_collapse,
    policy_detectors.runaway_length,
    reward_detectors.reward_hacking,
    update_detectors.router_collapse,
    policy_detectors.entropy_explosion,
    policy_detectors.entropy_collapse,
    policy_detectors.low_entropy,
    sampler_detectors.growing_mismatch,
    sampler_detectors.stale_data,
    update_detectors.gradient_without_advantage,
    episode_detectors.malformed_calls,
    episode_detectors.rewritten_history,
    episode_detectors.turn_spike,
    policy_detectors.wrong_answers_lengthen,
    reward_detectors.cold_start,
    reward_detectors.reward_collapse,
    policy_detectors.tight_budget,
    episode_detectors.episodes_at_their_limits,
    reward_detectors.tied_groups,
    update_detectors.router_shift,
    update_detectors.over_clipping,
    update_detectors.gradient_spike,
    reward_detectors.format_errors_in_evaluation,
    reward_detectors.policy_drift,
    reward_detectors.falling_evaluation,
    reward_detectors.gain_from_format,
    update_detectors.never_clips,
    reward_detectors.unproven_gain,
)
_DETECTOR_OF = {detector.symptom: detector for detector in DETECTORS}

_SAME_TIME = 2
"""Onsets at most this many steps apart count as simultaneous."""
_REWARD_LEAD = 5
"""Whatever goes wrong, the reward is apt to show it this many steps sooner than its own metric does."""


class Alarms:
    """The doctor on a live run. It is given each step's metrics, and reports each alarm once."""

    def __init__(self, history: History) -> None:
        self.history = history
        self._raised: set[tuple[str, str]] = set()

    def after(self, row: Row) -> list[Finding]:
        """Add a step's metrics, and return the alarms that this step is the first to raise."""
        self.history.add(row)
        alarms = {(found.symptom, found.severity): found for found in diagnose(self.history) if found.is_alarm}
        new = [finding for key, finding in alarms.items() if key not in self._raised]
        self._raised.update(alarms)
        return new


def diagnose(history: History) -> list[Finding]:
    """Run every detector, and return the findings, worst first."""
    found = [finding for detector in DETECTORS if (finding := detector(history))]
    alarms = [finding for finding in found if finding.is_alarm]
    findings = [_locate(_as_consequence(finding, alarms), alarms, history) for finding in found]
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def fatal_finding(history: History) -> Finding | None:
    """The first fatal finding that `diagnose` would give, at far less cost while there is none."""
    found = [detector(history) for detector in DETECTORS if detector.may_be_fatal(history)]
    is_fatal = any(finding and finding.severity == "fatal" for finding in found)
    return diagnose(history)[0] if is_fatal else None


def _as_consequence(finding: Finding, alarms: list[Finding]) -> Finding:
    """Point an alarm to the earliest one that explains it. A warning becomes a note; a fatal one takes that fix."""
    causes = [alarm for alarm in alarms if _explains(alarm, finding, alarms)]
    if not causes or not finding.is_alarm:
        return finding
    root = min(causes, key=lambda cause: cause.onset_step + (_REWARD_LEAD if cause.symptom == "reward collapse" else 0))
    finding = replace(finding, cause=f"It probably follows from the {root.symptom}.")
    if finding.severity == "fatal":
        return replace(finding, fix=root.fix, overrides=root.overrides)
    return replace(finding, severity="note")


def _explains(cause: Finding, effect: Finding, alarms: list[Finding]) -> bool:
    """Whether `effect` follows from `cause`, going by what the cause's detector declares and by their onsets."""
    lead = effect.onset_step - cause.onset_step
    is_declared = effect.symptom in _DETECTOR_OF[cause.symptom].explains
    if effect.symptom == "reward collapse":
        return is_declared and lead >= -_REWARD_LEAD
    if effect.symptom == "tied groups":
        return is_declared and lead >= -_SAME_TIME
    if not _DETECTOR_OF[effect.symptom].is_policy_failure:
        return is_declared
    if cause.symptom == "reward collapse":
        return lead > _REWARD_LEAD and not any(_explains(alarm, cause, alarms) for alarm in alarms)
    return lead > _SAME_TIME and (is_declared or cause.symptom == "router collapse")


def _locate(finding: Finding, alarms: list[Finding], history: History) -> Finding:
    """Number a finding's layers as the weights' names do, and name the checkpoint to go back to."""
    wrecks = [alarm.onset_step for alarm in alarms if _DETECTOR_OF[alarm.symptom].wrecks_policy]
    earlier = [step for step in history.run.checkpoint_steps() if step < min([finding.onset_step, *wrecks])]
    layers = history.layer_numbers(finding.layers)
    return replace(finding, layers=layers, checkpoint_step=max(earlier, default=None))
