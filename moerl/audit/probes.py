"""Trying a reward on made-up responses: the gold answer, and several that deserve nothing."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean

from moerl.audit.findings import Finding, Result, warning_if
from moerl.data import reasoning
from moerl.data.problem import Problem
from moerl.data.rendering import Renderer
from moerl.rewards import programs
from moerl.rewards.grader import Grade, Grader
from moerl.rewards.sample import Sample, gold_texts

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


def probe_reward(subject: str, problems: list[Problem], grader: Grader, renderer: Renderer) -> Iterator[Finding]:
    openings = {problem.id: renderer.opening(problem) for problem in problems}

    def grade(respond: Callable[[Problem], str], tried: list[Problem] = problems, finishes: bool = True) -> list[Grade]:
        """Each response comes after the reasoning that the prompt opens, unless it is to stay inside."""
        pending = []
        for problem in tried:
            text, opening = respond(problem), openings[problem.id]
            text = reasoning.finished(opening, text) if text and finishes else text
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
        unclosed = reasoning.split(form)[1]
        grades = grade(lambda problem: unclosed.format(_gold(problem)), opened, finishes=False)
        yield _judge_unfinished(subject, grades, top)


def _gold(problem: Problem) -> str | None:
    if problem.reward == "code":
        return programs.reference(problem)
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
        summary = f"is paid for an answer inside reasoning that never ends. Read only what follows {reasoning.CLOSE}"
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
