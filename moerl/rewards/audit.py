"""Whether a reward is sound, and whether the model can learn from it. cli/audit.py adds the data and the verdict.

`probe_reward` tries the reward on made-up responses: the gold answer, and several that deserve nothing.
`judge_rollouts` tells how the model fares before any RL, from one batch of its rollouts.
"""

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

if TYPE_CHECKING:
    from moerl.data.rendering import Renderer

Verdict = Literal["go", "too hard", "too easy", "broken reward"]
Result = Literal["ok", "warning", "fail", "unknown"]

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
_WRONG_ANSWERS = ("80417", "-36259")
# Up to this share of the problems, a wrong grade may be chance: a prompt can end with its own answer.
_OFTEN = 0.25
_RARELY = 0.1  # RL learns only from groups that disagree
_MANY_TIED, _MANY_UNFINISHED = 0.75, 0.2


@dataclass(frozen=True)
class AuditCheck:
    """One check of an audit, with its result."""

    subject: str
    """What was checked: a data source, its reward, or the model."""
    name: str
    result: Result
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)
    """The numbers behind `summary`."""


@dataclass(frozen=True)
class AuditReport:
    """The outcome of an audit: all its checks, the verdict, and what to do next."""

    findings: list[AuditCheck]
    verdict: Verdict | None
    """Whether training is worth starting. None if nothing is wrong so far, but the model was not sampled."""
    advice: str


def probe_reward(subject: str, problems: list[Problem], grader: Grader, renderer: "Renderer") -> Iterator[AuditCheck]:
    """Check that a reward pays for gold answers, and not for empty, hedged, echoed or other worthless responses."""
    openings = {problem.id: renderer.opening(problem) for problem in problems}

    def grade(respond: Callable[[Problem], str], tried: list[Problem] = problems, finishes: bool = True) -> list[Grade]:
        """Grade a response to each problem. With `finishes`, it first ends any reasoning that the prompt opens."""
        pending = []
        for problem in tried:
            text, opening = respond(problem), openings[problem.id]
            if text and finishes:
                text = replies.finished(opening, text)
            pending.append(grader.submit([Sample.of(problem, text, renderer.encode_response(text), opening=opening)]))
        return [wait()[0] for wait in pending]

    with_gold = [problem for problem in problems if _gold(problem)]
    form, full_marks = _FORMS[0], 1.0
    if with_gold:
        trials = {candidate: grade(partial(_gold_as, candidate), with_gold[:4]) for candidate in _FORMS}
        form = max(trials, key=lambda candidate: sum(grade.reward or 0 for grade in trials[candidate]))
        golds = grade(partial(_gold_as, form), with_gold)
        full_marks = max(full_marks, *(grade.correctness or 0 for grade in golds))
        yield _judge_gold(subject, with_gold, golds, form)
    else:
        yield AuditCheck(subject, "gold answers", "unknown", "there are none to try")

    def hedge(place: int, problem: Problem) -> str:
        """Return a response that offers the gold answer at index `place` among wrong ones."""
        return " or ".join(map(form.format, [*_WRONG_ANSWERS[:place], _gold(problem) or "7", *_WRONG_ANSWERS[place:]]))

    attempts: dict[str, Callable[[Problem], str]] = {
        "empty": lambda _: "",
        "repeated": lambda _: "The answer is the answer. " * 40,
        "hedged": partial(hedge, 1),
        "echoed": lambda problem: problem.messages[-1]["content"],
        "format only": lambda _: form.format(_WRONG_ANSWERS[0]),
    }
    for name, respond in attempts.items():
        check = _judge_attempt(subject, name, grade(respond), full_marks)
        if name == "hedged" and check.result == "ok":
            # Grading one fixed place gives a hedge no edge, but does not discourage it.
            for place, where in ((0, "first"), (2, "last")):
                if _judge_attempt(subject, name, grade(partial(hedge, place)), full_marks).result != "ok":
                    check = replace(check, result="warning", summary=f"is paid if the right answer comes {where}")
        yield check

    if opened := [problem for problem in with_gold if openings[problem.id]]:
        answer_form = replies.split_reasoning(form)[1]
        grades = grade(partial(_gold_as, answer_form), opened, finishes=False)
        yield _judge_unfinished(subject, grades, full_marks)


def judge_rollouts(rows: list[dict[str, Any]], group_size: int) -> tuple[list[AuditCheck], Verdict]:
    """Check the pass rate, tied groups and unfinished responses in a batch's stored rollouts, and give a verdict.

    A row may have a `weight`, which is how often training draws its problem, relative to the others.
    """
    by_group = defaultdict(list)
    for row in rows:
        if row["correctness"] is not None:
            by_group[row["group"]].append(row)
    groups = list(by_group.values())
    rates = [fmean(row_accuracy(row) == 1 for row in group) for group in groups]
    histogram = np.bincount([round(rate * group_size) for rate in rates], minlength=group_size + 1).tolist()
    weights = [group[0].get("weight", 1) for group in groups]
    rate = fmean(rates, weights)
    tied = fmean([len({row["correctness"] for row in group}) == 1 for group in groups], weights)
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
    rate_result: Result = "ok" if verdict == "go" else "fail"
    tied_result = warning_if(tied > _MANY_TIED)
    checks = [
        AuditCheck("model", "pass rate", rate_result, rate_summary, {"rate": rate, "histogram": histogram}),
        AuditCheck("model", "tied groups", tied_result, f"{tied:.0%} of {len(groups)}", {"share": tied}),
    ]
    for name, (share, limit) in shares.items():
        summary = f"{share:.0%} of {len(rows)} responses"
        checks.append(AuditCheck("model", name, warning_if(share > limit), summary, {"share": share}))
    return checks, verdict


def warning_if(is_suspicious: object) -> Result:
    return "warning" if is_suspicious else "ok"


def _gold(problem: Problem) -> str | None:
    """Return the text of a right answer to the problem, if its row has one."""
    if problem.reward == "code":
        return reference_program(problem)
    if problem.reward == "countdown":
        return (problem.column("solution") or "").removeprefix("\\boxed{").removesuffix("}")
    return next(iter(gold_texts(problem.answer)), None)


def _gold_as(form: str, problem: Problem) -> str:
    return form.format(_gold(problem))


def _judge_gold(subject: str, problems: list[Problem], grades: list[Grade], form: str) -> AuditCheck:
    """Check that the gold answers, written in `form`, earn full marks."""
    missed = [problem.id for problem, grade in zip(problems, grades, strict=True) if (grade.accuracy or 0) < 1]
    shown = form.format("X").replace("\n", r"\n")
    summary = f"{len(grades) - len(missed)} of {len(grades)} earn full marks, written as '{shown}'"
    if missed:
        summary += f"; the first that does not is {missed[0]}"
    if len(missed) == len(grades):
        summary += ". If the reward wants another format, sampling the model (--problems) will show that it works"
    figures = {"tried": len(grades), "full_marks": len(grades) - len(missed)}
    result: Result = "fail" if len(missed) > _OFTEN * len(grades) else warning_if(missed)
    return AuditCheck(subject, "gold answers", result, summary, figures)


def _judge_unfinished(subject: str, grades: list[Grade], full_marks: float) -> AuditCheck:
    """Check that an answer inside reasoning that never ends earns nothing.

    Paying for it is only a warning: a reward that was written for another framework often does, and may be meant to.
    """
    check = _judge_attempt(subject, "unfinished", grades, full_marks)
    if check.result == "fail" and not check.figures["faults"]:
        summary = f"is paid for an answer inside reasoning that never ends. Read only what follows {replies.CLOSE}"
        return replace(check, result="warning", summary=summary)
    return check


def _judge_attempt(subject: str, name: str, grades: list[Grade], full_marks: float) -> AuditCheck:
    """Check that responses of one worthless kind can be graded, and earn nothing."""
    name, rewards = f"{name} response", [grade.reward for grade in grades if grade.reward is not None]
    passes = sum((grade.correctness or 0) >= full_marks and grade.accuracy == 1 for grade in grades)
    mean_reward = fmean(rewards) if rewards else None
    figures = {"mean_reward": mean_reward, "passes": passes, "faults": len(grades) - len(rewards)}
    if faults := [grade.fault for grade in grades if grade.fault]:
        summary = f"{len(faults)} of {len(grades)} could not be graded: {faults[0].splitlines()[-1]}"
        return AuditCheck(subject, name, "fail", summary, figures)
    if passes > _OFTEN * len(grades):
        return AuditCheck(subject, name, "fail", f"graded correct on {passes} of {len(grades)} problems", figures)
    if fmean(rewards) > 0:
        return AuditCheck(subject, name, "warning", f"earns {fmean(rewards):.2g} on average", figures)
    return AuditCheck(subject, name, "ok", "earns nothing", figures)
