"""`moerl audit`: judge whether RL is worth running, from the data, then the reward, then the model.

supervisor/preflight.py reads the data. rewards/audit.py probes the reward, and judges the rollouts that the
ranks sample in tasks/rl.py.
"""

from __future__ import annotations

import json
import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, median_high
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moerl.cli.common import Overrides, RecipeName, print_table
from moerl.config.loading import load_recipe
from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.runs import files
from moerl.runs.directory import RunDirectory
from moerl.runs.files import scratch_folder
from moerl.tasks import AUDIT

if TYPE_CHECKING:
    from moerl.data.pass_rates import PassRateFile
    from moerl.rewards.audit import AuditCheck, AuditReport, Verdict
    from moerl.supervisor.preflight import PreflightResult
    from moerl.supervisor.prepare_data import PreparedData

_PROBED_PROBLEMS, _SAMPLED_PROBLEMS = 32, 64
_LONG_FIELDS = ("prompt", "response", "prompt_ids", "response_ids", "response_mask", "messages", "other_segments")
_SOMETIMES = (0.01, 0.99)
_RUNAWAY, _MANY_RUNAWAYS = 4, 0.1  # a multiple of the median turns, and a share of the episodes
_ADVICE: dict[Verdict, str] = {
    "go": "the model is sometimes right and sometimes wrong, which is what RL learns from",
    "too hard": "most problems are never solved, and few are solved only sometimes. Check the truncation and the "
    "format; then try `moerl sft`, distill.teacher, partial credit or easier problems",
    "too easy": "most problems are always solved, and few only sometimes. Find harder problems",
}


def audit(
    recipe: RecipeName,
    overrides: Overrides = None,
    problems: Annotated[
        int | None,
        typer.Option(min=0, help="Problems to sample: 64, or all with --output. 0 leaves the model out."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write the sampled rows with their pass rates to this .jsonl file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict and the findings as JSON.")] = False,
) -> None:
    """Judge whether RL is worth running on this data, reward and model. Exits 1 if not."""
    report = run_audit(load_recipe(recipe, overrides or []), problems, output and output.expanduser())
    if as_json:
        typer.echo(json.dumps(asdict(report), indent=2))
    else:
        subjects = list(dict.fromkeys(check.subject for check in report.findings))
        checks = sorted(report.findings, key=lambda check: subjects.index(check.subject))
        rows = [[check.subject, check.name, check.result.replace("fail", "FAIL"), check.summary] for check in checks]
        print_table(["Subject", "Check", "Result", "Finding"], rows)
        typer.echo(f"{(report.verdict or 'no verdict').upper()}: {report.advice}.")
    raise typer.Exit(0 if report.verdict in ("go", None) else 1)


def run_audit(recipe: Recipe, problems: int | None, output: Path | None = None) -> AuditReport:
    """Check the data and the reward, and unless they fail, sample a group for each of `problems`.

    That number is capped at the rows that there are, and rounded up to fill equal batches of whole updates.
    """
    from moerl.data.pass_rates import plan_files, require_same_problems

    if output and problems == 0:
        raise InputError("--output needs the model's responses, which --problems 0 leaves out.")
    rate_files = plan_files(recipe.data, output) if output else []
    # Without weights, one epoch has every row once.
    sources = recipe.data.train if isinstance(recipe.data.train, list) and output else []
    unweighted = [each if isinstance(each, str) else each.model_copy(update={"weight": None}) for each in sources]
    audited = recipe.with_changes(
        data={"skip": ["overlong", "ungradable"], "retire_after": None, "train": unweighted or recipe.data.train},
        reward={"control": None},
        objective={"dynamic_sampling_rounds": 1},
        rollout={"max_staleness": 0},
        train={"profile_steps": []},
    )
    from moerl.rewards.audit import judge_rollouts
    from moerl.supervisor.dry_run import check_as_written
    from moerl.supervisor.main import supervising_temporary_run

    with scratch_folder() as scratch:
        temporary = audited.model_copy(update={"run_dir": f"{scratch}/run"})
        checked = check_as_written(temporary, scratch, AUDIT, gpus=None if problems == 0 else 0)  # it samples here
        checks = [*_judge_data(checked.prepared, recipe.data.skip), *_probe_rewards(recipe, checked)]
        rows = sum(map(len, checked.prepared.dataset.train))
        names = [stored[0].id.rpartition(":")[0] for stored in checked.prepared.dataset.train]
        for file in rate_files:
            require_same_problems(recipe.data, file, scratch, has_roles=checked.renderer.template is not None)
    if problems == 0 or any(check.result == "fail" and check.name != "gold answers" for check in checks):
        return _conclude(checks, None)
    count, updates = min(rows, problems or (rows if output else _SAMPLED_PROBLEMS)), recipe.train.updates_per_step
    steps = math.ceil(count / max(_SAMPLED_PROBLEMS, recipe.rollout.prompts_per_step))
    size = updates * math.ceil(count / steps / updates)
    batches = audited.with_changes(rollout={"prompts_per_step": size}, train={"steps": steps})
    with supervising_temporary_run(batches, AUDIT) as supervisor:
        try:
            supervisor.run_trainer()
        finally:  # a job that ends early still gives the rates that it has
            rollouts = list(_read_grades(supervisor.run, steps))
            _write_pass_rates(dict(zip(names, rate_files, strict=False)), rollouts)
    if unweighted and (weights := [source.weight for source in recipe.data.train_sources if source.weight]):
        _weigh(rollouts, dict(zip(names, weights, strict=True)))
    sampled, verdict = judge_rollouts(rollouts, recipe.rollout.group_size)
    if len(names) > 1:
        subjects = {name: stats.name for name, stats in zip(names, checked.prepared.train, strict=True)}
        sampled += _judge_sources(subjects, rollouts, recipe)
    return _conclude([*checks, *sampled, *_judge_episodes([row for row in rollouts if row.get("turns")])], verdict)


def _weigh(rollouts: list[dict[str, Any]], weights: dict[str, float]) -> None:
    """Weigh rows that were sampled without the sources' weights, so that the verdict is on the training mixture."""
    names = [row["problem_id"].rpartition(":")[0] for row in rollouts]
    counts = Counter(names)
    for row, name in zip(rollouts, names, strict=True):
        row["weight"] = weights[name] / counts[name]


def _judge_sources(subjects: dict[str, str], rollouts: list[dict[str, Any]], recipe: Recipe) -> Iterator[AuditCheck]:
    """Each source's own pass rate, since a mixture can hide one that teaches nothing."""
    from moerl.rewards.audit import judge_rollouts, warning_if

    for name, subject in subjects.items():
        rows = [row for row in rollouts if row["problem_id"].rpartition(":")[0] == name]
        if any(row["correctness"] is not None for row in rows):
            (rate, *_), verdict = judge_rollouts(rows, recipe.rollout.group_size)
            yield replace(rate, subject=subject, result=warning_if(verdict != "go"))


def _read_grades(run: RunDirectory, steps: int) -> Iterator[dict[str, Any]]:
    """The finished batches' rows, without their texts and tokens, and with groups that differ from batch to batch."""
    for step in range(1, steps + 1):
        for row in files.read_jsonl(run.rollouts(step)) if run.rollouts(step).exists() else ():
            yield {key: row[key] for key in row if key not in _LONG_FIELDS} | {"group": (step, row["group"])}


def _write_pass_rates(by_name: dict[str, PassRateFile], rollouts: list[dict[str, Any]]) -> None:
    """Write each source's file, and say how to train on them. A source's name is what its problems' ids begin with."""
    from moerl.analysis.evaluation import row_accuracy

    passes = defaultdict[str, dict[int, list[bool]]](dict)
    for row in rollouts:
        if (accuracy := row_accuracy(row)) is not None:
            name, _, line = row["problem_id"].rpartition(":")
            passes[name].setdefault(int(line), []).append(accuracy == 1)
    entries = []
    for name, file in by_name.items():
        if count := file.write(passes[name]):
            typer.echo(f"Wrote the pass rates of {count:,} problems to {file.path}.", err=True)
            if any(_SOMETIMES[0] <= fmean(each) <= _SOMETIMES[1] for each in passes[name].values()):
                entries.append(file.settings | {"pass_rate": _SOMETIMES})
            else:
                typer.echo("None of those is only sometimes solved.", err=True)
    if entries:
        override = f"data.train={json.dumps(entries if entries[1:] else entries[0], ensure_ascii=False)}"
        typer.echo(f"To train on those that are only sometimes solved, add {shlex.quote(override)}", err=True)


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
    from moerl.rewards.audit import AuditCheck, probe_reward
    from moerl.rewards.grader import Grader, open_pool

    with open_pool(recipe.reward) as pool:
        grader = Grader(recipe.with_changes(reward={"control": None}), pool)
        for stats, stored in zip(checked.prepared.train, checked.prepared.dataset.train, strict=True):
            stream = Stream(stored, recipe.seed)
            chosen = [stream[index] for index in range(min(len(stored), _PROBED_PROBLEMS))]
            subject = f"the reward of {stats.name}"
            if chosen[0].has_agent:
                yield AuditCheck(subject, "probes", "unknown", "the agent may score its own episodes, so none was made")
            else:
                yield from probe_reward(subject, chosen, grader, checked.renderer)


def _judge_episodes(rows: list[dict[str, Any]]) -> Iterator[AuditCheck]:
    """Check the episodes' turns, malformed calls, limits and segments. None of these decides the verdict."""
    from moerl.analysis import episodes
    from moerl.analysis.evaluation import row_accuracy
    from moerl.rewards.audit import AuditCheck, warning_if

    def check(name: str, is_suspicious: bool, summary: str, fix: str, **figures: Any) -> AuditCheck:
        summary += f". {fix.removesuffix('.')}" if is_suspicious else ""
        return AuditCheck("episodes", name, warning_if(is_suspicious), summary, figures)

    if not rows:
        return
    turns = [row["turns"] for row in rows]
    median, longest, mean = median_high(turns), max(turns), fmean(turns)
    runaways = sum(row["turns"] >= _RUNAWAY * median and row_accuracy(row) != 1 for row in rows) / len(rows)
    summary = f"{median} (median), {longest} (most); {runaways:.0%} fail after {_RUNAWAY} times the median or more"
    fix = "Read the longest for loops, and lower environment.max_turns"
    yield check("turns", runaways > _MANY_RUNAWAYS, summary, fix, median=median, max=longest, runaways=runaways)

    malformed = sum(row["malformed_calls"] for row in rows)
    rate, summary = malformed / sum(turns), f"{malformed:,} in {sum(turns):,} replies"
    yield check("malformed calls", rate > episodes.MANY_MALFORMED, summary, episodes.MALFORMED_FIX, rate=rate)

    failures = episodes.failures_by_limit(rows)
    share, summary = failures.total() / len(rows), f"{failures.total():,} of {len(rows):,} fail at a limit"
    summary += f": {episodes.describe_limits(failures)}" if failures else ""
    fix = "Raise that limit, unless they loop"
    yield check("limits", share > episodes.MANY_LIMITED, summary, fix, share=share, **failures)

    segments = fmean(row["segments"] for row in rows)
    share, summary = episodes.rewritten_share(mean, segments), f"{segments:.1f} in an episode of {mean:.1f} turns"
    yield check("segments", share > episodes.MOSTLY_REWRITTEN, summary, episodes.REWRITTEN_FIX, mean=segments)


def _conclude(checks: list[AuditCheck], verdict: Verdict | None) -> AuditReport:
    """Build the report. A failed check of the data or reward overrules the `verdict` on the model."""
    from moerl.rewards.audit import AuditReport

    for check in checks:
        # If the model earns marks, the reward only wants a form that the audit did not think of.
        is_excused = check.name == "gold answers" and verdict in ("go", "too easy")
        if check.result == "fail" and check.subject != "model" and not is_excused:
            return AuditReport(checks, "broken reward", f"{check.name}, on {check.subject}: {check.summary}")
    state = "no check failed" if any(check.name == "probes" for check in checks) else "the reward passed"
    return AuditReport(checks, verdict, _ADVICE[verdict] if verdict else f"{state}; the model was not sampled")
