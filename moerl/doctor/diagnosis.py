"""Running every detector, and putting causes before their consequences."""

from dataclasses import replace

from moerl.doctor import policy_detectors, reward_detectors, sampler_detectors, update_detectors
from moerl.doctor.findings import SEVERITIES, Detector, Finding
from moerl.doctor.history import History, Row

MANUAL = "docs/troubleshooting.md"

# From causes to effects, which is how findings of one severity are listed.
DETECTORS: tuple[Detector, ...] = (
    *(
        update_detectors.non_finite,
        sampler_detectors.stale_weights,
        sampler_detectors.misaligned_routes,
        sampler_detectors.initial_mismatch,
    ),
    *(
        reward_detectors.grading_faults,
        policy_detectors.length_collapse,
        policy_detectors.runaway_length,
        reward_detectors.reward_hacking,
    ),
    *(update_detectors.router_collapse, policy_detectors.entropy_explosion, policy_detectors.entropy_collapse),
    *(sampler_detectors.growing_mismatch, sampler_detectors.stale_data, update_detectors.gradient_without_advantage),
    *(
        policy_detectors.turn_spike,
        policy_detectors.wrong_answers_lengthen,
        reward_detectors.no_reward,
        policy_detectors.tight_budget,
    ),
    *(
        reward_detectors.tied_groups,
        update_detectors.router_shift,
        update_detectors.over_clipping,
        update_detectors.gradient_spike,
    ),
    *(
        reward_detectors.evaluation_format,
        reward_detectors.falling_evaluation,
        update_detectors.never_clips,
        reward_detectors.unproven_gain,
    ),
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
    found = update_detectors.non_finite(history), sampler_detectors.stale_weights(history)
    is_fatal = reward_detectors.is_hopeless(history) or any(own and own.severity == "fatal" for own in found)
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


# FOLD: The detectors, following a run as it goes.
class Alarms:
    def __init__(self, history: History) -> None:
        self.history = history
        self._raised: set[tuple[str, str]] = set()

    def after(self, row: Row) -> list[Finding]:
        """Those that this step is the first to raise."""
        self.history.add(row)
        alarms = {(own.symptom, own.severity): own for own in diagnose(self.history) if own.is_alarm}
        new = [finding for key, finding in alarms.items() if key not in self._raised]
        self._raised.update(alarms)
        return new
