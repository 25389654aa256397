"""`moerl audit`: the data, then the reward, then the model."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from moerl.audit.difficulty import judge_rollouts
from moerl.audit.findings import Finding, Report, Verdict, warning_if
from moerl.audit.probes import probe_reward
from moerl.config.schema import Recipe
from moerl.data.stream import Stream
from moerl.launch.intake import Intake
from moerl.launch.preflight import Checked, preflight
from moerl.launch.supervisor import supervising_aside
from moerl.rewards.grader import Grader, open_pool
from moerl.runs import files
from moerl.runs.locks import scratch_folder

_PROBED_PROBLEMS = 32
_ADVICE: dict[Verdict, str] = {
    "go": "the model is sometimes right and sometimes wrong, which is what RL learns from",
    "too hard": "almost nothing is right. Check the truncation and the format; then try `moerl sft`, distill.teacher, "
    "partial credit or easier problems",
    "too easy": "almost everything is right already. Find harder problems",
}


def audit(recipe: Recipe, problems: int) -> Report:
    """Samples a group for each of `problems`, or of all the rows if they are fewer, rounded up to whole updates."""
    audited = recipe.with_changes(
        data={"skip": ["overlong", "ungradable"]},
        reward={"control": None},
        objective={"dynamic_sampling_rounds": 1},
        rollout={"max_staleness": 0},
    )
    with scratch_folder() as scratch:
        checked = preflight(audited.model_copy(update={"run_dir": f"{scratch}/run"}), scratch, "audit", download=False)
        findings, rows = _inspect(recipe, checked), sum(map(len, checked.intake.dataset.train))
    if not problems or any(own.result == "fail" and own.name != "gold answers" for own in findings):
        return _conclude(findings, None)
    updates = recipe.train.updates_per_step
    one_batch = audited.with_changes(rollout={"prompts_per_step": updates * math.ceil(min(problems, rows) / updates)})
    with supervising_aside(one_batch, "audit") as supervisor:
        supervisor.run_trainer()
        sampled, verdict = judge_rollouts(files.read_jsonl(supervisor.run.rollouts(1)), recipe.rollout.group_size)
    return _conclude(findings + sampled, verdict)


def _conclude(findings: list[Finding], verdict: Verdict | None) -> Report:
    for own in findings:
        # If the model earns marks, the reward only wants a form that the audit did not think of.
        is_excused = own.name == "gold answers" and verdict in ("go", "too easy")
        if own.result == "fail" and own.subject != "model" and not is_excused:
            return Report(findings, "broken reward", f"{own.name}, on {own.subject}: {own.summary}")
    return Report(findings, verdict, _ADVICE[verdict] if verdict else "the reward passed; the model was not sampled")


def _inspect(recipe: Recipe, checked: Checked) -> list[Finding]:
    intake, findings = checked.intake, list(_judge_data(checked.intake, recipe.data.skip))
    with open_pool(recipe.reward) as pool:
        grader = Grader(recipe.with_changes(reward={"control": None}), pool)
        for survey, stored in zip(intake.train, intake.dataset.train, strict=True):
            stream = Stream(stored, recipe.seed)
            chosen = [stream[index] for index in range(min(len(stored), _PROBED_PROBLEMS))]
            findings += probe_reward(f"the reward of {survey.name}", chosen, grader, checked.renderer)
    return findings


def _judge_data(intake: Intake, skipped: list[Any]) -> Iterator[Finding]:
    surveys = [(own.name, own) for own in intake.train] + [
        (f"data.eval.{n}", own) for n, own in intake.held_out.items()
    ]
    for subject, survey in surveys:
        median, high, longest = np.percentile(survey.lengths, [50, 99, 100], method="higher").tolist()
        figures = {"rows": len(survey.lengths), "median": median, "p99": high, "max": longest}
        summary = f"{len(survey.lengths):,} prompts of {median} tokens (median), {high} (99%), {longest} (longest)"
        yield Finding(subject, "lengths", "ok", summary, figures)
        for kind, text in survey.skips():
            refusal = "" if kind in skipped else f". Training needs them mended, or data.skip=[{kind}]"
            yield Finding(subject, kind, "warning", text + refusal, {"count": survey.skipped[kind]})
    for subject, count in intake.duplicates().items():
        result = warning_if(count and subject == "data.train")  # held out, a repeat is one more sample
        yield Finding(subject, "duplicates", result, f"{count:,} rows repeat a prompt", {"count": count})
    for name, count in intake.overlaps().items():
        summary = f"{count:,} of its prompts are also trained on"
        yield Finding(f"data.eval.{name}", "overlap", warning_if(count), summary, {"count": count})
