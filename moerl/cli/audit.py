"""`moerl audit`: judge whether RL is worth running, from the data, then the reward, then the model.

supervisor/preflight.py reads the data. rewards/audit.py probes the reward, and judges one batch of rollouts that the
ranks sample in tasks/rl.py.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moerl.cli.common import Overrides, RecipeName, print_table
from moerl.config.loading import load_recipe
from moerl.config.schema import Recipe
from moerl.runs import files
from moerl.runs.files import scratch_folder
from moerl.tasks import AUDIT

if TYPE_CHECKING:
    from moerl.rewards.audit import AuditCheck, AuditReport, Verdict
    from moerl.supervisor.preflight import PreflightResult
    from moerl.supervisor.prepare_data import PreparedData

_PROBED_PROBLEMS = 32
_ADVICE: dict[Verdict, str] = {
    "go": "the model is sometimes right and sometimes wrong, which is what RL learns from",
    "too hard": "almost nothing is right. Check the truncation and the format; then try `moerl sft`, distill.teacher, "
    "partial credit or easier problems",
    "too easy": "almost everything is right already. Find harder problems",
}


def audit(
    recipe: RecipeName,
    overrides: Overrides = None,
    problems: Annotated[int, typer.Option(min=0, help="Problems to sample the model on. 0 leaves it out.")] = 64,
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict and the findings as JSON.")] = False,
) -> None:
    """Judge whether RL is worth running on this data, reward and model. Exits 1 if not."""
    report = run_audit(load_recipe(recipe, overrides or []), problems)
    if as_json:
        typer.echo(json.dumps(asdict(report), indent=2))
    else:
        subjects = list(dict.fromkeys(check.subject for check in report.findings))
        checks = sorted(report.findings, key=lambda check: subjects.index(check.subject))
        rows = [[check.subject, check.name, check.result.replace("fail", "FAIL"), check.summary] for check in checks]
        print_table(["Subject", "Check", "Result", "Finding"], rows)
        typer.echo(f"{(report.verdict or 'no verdict').upper()}: {report.advice}.")
    raise typer.Exit(0 if report.verdict in ("go", None) else 1)


def run_audit(recipe: Recipe, problems: int) -> AuditReport:
    """Check the data and the reward, and unless they fail, sample a group for each of `problems`.

    That number is capped at the rows that there are, and rounded up to whole updates.
    """
    audited = recipe.with_changes(
        data={"skip": ["overlong", "ungradable"]},
        reward={"control": None},
        objective={"dynamic_sampling_rounds": 1},
        rollout={"max_staleness": 0},
    )
    from moerl.rewards.audit import judge_rollouts
    from moerl.supervisor.main import supervising_temporary_run
    from moerl.supervisor.preflight import preflight

    with scratch_folder() as scratch:
        checked = preflight(audited.model_copy(update={"run_dir": f"{scratch}/run"}), scratch, AUDIT, download=False)
        checks = [*_judge_data(checked.prepared, recipe.data.skip), *_probe_rewards(recipe, checked)]
        rows = sum(map(len, checked.prepared.dataset.train))
    if not problems or any(check.result == "fail" and check.name != "gold answers" for check in checks):
        return _conclude(checks, None)
    updates = recipe.train.updates_per_step
    one_batch = audited.with_changes(rollout={"prompts_per_step": updates * math.ceil(min(problems, rows) / updates)})
    with supervising_temporary_run(one_batch, AUDIT) as supervisor:
        supervisor.run_trainer()
        sampled, verdict = judge_rollouts(files.read_jsonl(supervisor.run.rollouts(1)), recipe.rollout.group_size)
    return _conclude(checks + sampled, verdict)


def _judge_data(prepared: PreparedData, skipped: list[Any]) -> Iterator[AuditCheck]:
    """Check the prompts' lengths, the skipped rows, the duplicates, and the overlap with the held-out sets."""
    import numpy as np

    from moerl.rewards.audit import AuditCheck, warning_if

    all_stats = [(stats.name, stats) for stats in prepared.train]
    all_stats += [(f"data.eval.{name}", stats) for name, stats in prepared.held_out.items()]
    for subject, stats in all_stats:
        median, high, longest = np.percentile(stats.lengths, [50, 99, 100], method="higher").tolist()
        figures = {"rows": len(stats.lengths), "median": median, "p99": high, "max": longest}
        summary = f"{len(stats.lengths):,} prompts of {median} tokens (median), {high} (99%), {longest} (longest)"
        yield AuditCheck(subject, "lengths", "ok", summary, figures)
        for kind, text in stats.skips():
            refusal = "" if kind in skipped else f". Training needs them mended, or data.skip=[{kind}]"
            yield AuditCheck(subject, kind, "warning", text + refusal, {"count": stats.skipped[kind]})
    for subject, count in prepared.duplicates().items():
        result = warning_if(count and subject == "data.train")  # held out, a repeat is one more sample
        yield AuditCheck(subject, "duplicates", result, f"{count:,} rows repeat a prompt", {"count": count})
    for name, count in prepared.overlaps().items():
        summary = f"{count:,} of its prompts are also trained on"
        yield AuditCheck(f"data.eval.{name}", "overlap", warning_if(count), summary, {"count": count})


def _probe_rewards(recipe: Recipe, checked: PreflightResult) -> Iterator[AuditCheck]:
    """Probe each training source's reward on some of its problems."""
    from moerl.data.dataset import Stream
    from moerl.rewards.audit import probe_reward
    from moerl.rewards.grader import Grader, open_pool

    with open_pool(recipe.reward) as pool:
        grader = Grader(recipe.with_changes(reward={"control": None}), pool)
        for stats, stored in zip(checked.prepared.train, checked.prepared.dataset.train, strict=True):
            stream = Stream(stored, recipe.seed)
            chosen = [stream[index] for index in range(min(len(stored), _PROBED_PROBLEMS))]
            yield from probe_reward(f"the reward of {stats.name}", chosen, grader, checked.renderer)


def _conclude(checks: list[AuditCheck], verdict: Verdict | None) -> AuditReport:
    """Build the report. A failed check of the data or reward overrules the `verdict` on the model."""
    from moerl.rewards.audit import AuditReport

    for check in checks:
        # If the model earns marks, the reward only wants a form that the audit did not think of.
        is_excused = check.name == "gold answers" and verdict in ("go", "too easy")
        if check.result == "fail" and check.subject != "model" and not is_excused:
            return AuditReport(checks, "broken reward", f"{check.name}, on {check.subject}: {check.summary}")
    return AuditReport(checks, verdict, _ADVICE[verdict] if verdict else "the reward passed; the model was not sampled")
