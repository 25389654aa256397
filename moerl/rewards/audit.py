"""Trying a reward on made-up responses: the gold answer, and several that deserve nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from moerl.analysis.evaluation import row_accuracy
from moerl.data import replies
from moerl.data.problem import Problem
from moerl.rewards.code import reference_program
from moerl.rewards.grader import Grade, Grader
from moerl.rewards.sample import Sample, gold_texts

# FOLD: What an audit found, and what to make of it.
if TYPE_CHECKING:
    from moerl.data.rendering import Renderer

Verdict = Literal["go", "too hard", "too easy", "broken reward"]
Result = Literal["ok", "warning", "fail", "unknown"]


def warning_if(is_odd: object) -> Result:
    return "warning" if is_odd else "ok"


@dataclass(frozen=True)
class Finding:
    subject: str
    name: str
    result: Result
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    verdict: Verdict | None
    """None if nothing is wrong so far, but the model was not sampled."""
    advice: str


# How a reward may expect its answer. The first that earns the most is taken to be the reward's own.
_FORMS = (
    "\\boxed{{{}}}",
    "{}",
    "<answer>{}</answer>",
    "#### {}",
    "Answer: {}",
    "<think>\nThinking.\n</think>\n<answer>{}</answer>",
    "<think>\nThinking.\n</think>\n\\boxed{{{}}}",
    "<reasoning>\nThinking.\n</reasoning>\n<answer>\n{}\n</answer>\n",
    "```python\n{}\n```",
)
_WRONG = ("80417", "-36259")
# A share of problems, below which it may be chance: a prompt can end with its own answer.
_OFTEN = 0.25


def probe_reward(subject: str, problems: list[Problem], grader: Grader, renderer: "Renderer") -> Iterator[Finding]:
    openings = {problem.id: renderer.opening(problem) for problem in problems}

    def grade(respond: Callable[[Problem], str], tried: list[Problem] = problems, finishes: bool = True) -> list[Grade]:
        """Each response comes after the reasoning that the prompt opens, unless it is to stay inside."""
        pending = []
        for problem in tried:
            text, opening = respond(problem), openings[problem.id]
            text = replies.finished(opening, text) if text and finishes else text
            pending.append(grader.submit([Sample.of(problem, text, renderer.encode_response(text), opening=opening)]))
        return [wait()[0] for wait in pending]

    solved, form, top = [problem for problem in problems if _gold(problem)], _FORMS[0], 1.0
    if solved:
        trials = {own: grade(lambda problem: own.format(_gold(problem)), solved[:4]) for own in _FORMS}  # noqa: B023
        form = max(trials, key=lambda own: sum(grade.reward or 0 for grade in trials[own]))
        golds = grade(lambda problem: form.format(_gold(problem)), solved)
        top = max(top, *(grade.correctness or 0 for grade in golds))
        yield _judge_gold(subject, solved, golds, form)
    else:
        yield Finding(subject, "gold answers", "unknown", "there are none to try")

    def hedge(place: int, problem: Problem) -> str:
        return " or ".join(map(form.format, [*_WRONG[:place], _gold(problem) or "7", *_WRONG[place:]]))

    attempts: dict[str, Callable[[Problem], str]] = {
        "empty": lambda _: "",
        "repeated": lambda _: "The answer is the answer. " * 40,
        "hedged": partial(hedge, 1),
        "echoed": lambda problem: problem.messages[-1]["content"],
        "format only": lambda _: form.format(_WRONG[0]),
    }
    for name, respond in attempts.items():
        finding = _judge_attempt(subject, name, grade(respond), top)
        # Grading one fixed place gives a hedge no edge, but does not discourage it.
        for place, where in ((0, "first"), (2, "last")) if name == "hedged" and finding.result == "ok" else ():
            if _judge_attempt(subject, name, grade(partial(hedge, place)), top).result != "ok":
                finding = replace(finding, result="warning", summary=f"is paid if the right answer comes {where}")
        yield finding

    if opened := [problem for problem in solved if openings[problem.id]]:
        unclosed = replies.split_reasoning(form)[1]
        grades = grade(lambda problem: unclosed.format(_gold(problem)), opened, finishes=False)
        yield _judge_unfinished(subject, grades, top)


def _gold(problem: Problem) -> str | None:
    if problem.reward == "code":
        return reference_program(problem)
    if problem.reward == "countdown":
        return (problem.column("solution") or "").removeprefix("\\boxed{").removesuffix("}")
    return next(iter(gold_texts(problem.answer)), None)


def _judge_gold(subject: str, problems: list[Problem], grades: list[Grade], form: str) -> Finding:
    missed = [problem.id for problem, grade in zip(problems, grades, strict=True) if (grade.accuracy or 0) < 1]
    summary = f"{len(grades) - len(missed)} of {len(grades)} earn full marks, written as {form.format('X')!r}"
    if missed:
        summary += f"; the first that does not is {missed[0]}"
    if len(missed) == len(grades):
        summary += ". If the reward wants another format, sampling the model (--problems) will show that it works"
    figures = {"tried": len(grades), "full_marks": len(grades) - len(missed)}
    result: Result = "fail" if len(missed) > _OFTEN * len(grades) else warning_if(missed)
    return Finding(subject, "gold answers", result, summary, figures)


def _judge_unfinished(subject: str, grades: list[Grade], top: float) -> Finding:
    """A reward that was written for another framework often pays this, and may be meant to."""
    finding = _judge_attempt(subject, "unfinished", grades, top)
    if finding.result == "fail" and not finding.figures["faults"]:
        summary = f"is paid for an answer inside reasoning that never ends. Read only what follows {replies.CLOSE}"
        return replace(finding, result="warning", summary=summary)
    return finding


def _judge_attempt(subject: str, name: str, grades: list[Grade], top: float) -> Finding:
    name, rewards = f"{name} response", [grade.reward for grade in grades if grade.reward is not None]
    passes = sum((grade.correctness or 0) >= top and grade.accuracy == 1 for grade in grades)
    figures = {
        "mean_reward": fmean(rewards) if rewards else None,
        "passes": passes,
        "faults": len(grades) - len(rewards),
    }
    if faults := [grade.fault for grade in grades if grade.fault]:
        summary = f"{len(faults)} of {len(grades)} could not be graded: {faults[0].splitlines()[-1]}"
        return Finding(subject, name, "fail", summary, figures)
    if passes > _OFTEN * len(grades):
        return Finding(subject, name, "fail", f"graded correct on {passes} of {len(grades)} problems", figures)
    if fmean(rewards) > 0:
        return Finding(subject, name, "warning", f"earns {fmean(rewards):.2g} on average", figures)
    return Finding(subject, name, "ok", "earns nothing", figures)


# FOLD: How the model fares before any RL, from one batch of its rollouts.
_RARELY = 0.1  # RL learns only from groups that disagree
_MANY_TIED, _MANY_UNFINISHED = 0.75, 0.2


def judge_rollouts(rows: list[dict[str, Any]], group_size: int) -> tuple[list[Finding], Verdict]:
    by_group = defaultdict(list)
    for row in rows:
        if row["correctness"] is not None:
            by_group[row["group"]].append(row)
    groups = list(by_group.values())
    rates = [fmean(row_accuracy(row) == 1 for row in group) for group in groups]
    histogram = np.bincount([round(rate * group_size) for rate in rates], minlength=group_size + 1).tolist()
    rate, tied = fmean(rates), fmean(len({row["correctness"] for row in group}) == 1 for group in groups)
    # Partial credit can teach a model that never earns full marks.
    scores = {(row["correctness"], row_accuracy(row) == 1) for group in groups for row in group}
    is_all_or_nothing = len(scores) == len({is_right for _, is_right in scores})

    verdict: Verdict = "go"
    if tied > 1 - _RARELY or (is_all_or_nothing and not _RARELY <= rate <= 1 - _RARELY):
        verdict = "too hard" if rate < 0.5 else "too easy"
    bars = ", ".join(f"{passed}: {count}" for passed, count in enumerate(histogram))
    rate_summary = f"{rate:.0%}. Problems by right answers of {group_size}: {bars}"
    shares = {"truncated": (fmean(row["finish"] == "length" for row in rows), _MANY_UNFINISHED)}
    if extracted := [row["extracted"] for row in rows if "extracted" in row]:
        shares["without an answer"] = 1 - fmean(extracted), _MANY_UNFINISHED
    shares["not graded"] = fmean("fault" in row for row in rows), 0
    findings = [
        Finding(
            "model",
            "pass rate",
            "ok" if verdict == "go" else "fail",
            rate_summary,
            {"rate": rate, "histogram": histogram},
        ),
        Finding("model", "tied groups", warning_if(tied > _MANY_TIED), f"{tied:.0%} of {len(groups)}", {"share": tied}),
    ]
    for name, (share, most) in shares.items():
        summary = f"{share:.0%} of {len(rows)} responses"
        findings.append(Finding("model", name, warning_if(share > most), summary, {"share": share}))
    return findings, verdict
