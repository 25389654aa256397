"""The built-in rewards by name, as workers run them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from moerl.config.reward import SandboxConfig
from moerl.data.problem import Problem
from moerl.data.reasoning import is_unfinished
from moerl.isolation.sandbox import Sandbox
from moerl.rewards import auxiliary, mathematics, programs, puzzles, text
from moerl.rewards.sample import Needs, Sample, Score, gold_texts

_SCORES: dict[str, Callable[[Sample], Score]] = {
    "math": mathematics.score,
    "exact": text.exact,
    "f1": text.f1,
    "countdown": puzzles.countdown,
    "gym": puzzles.gym,
}
CORRECTNESS = (*_SCORES, "code")
_FLAWS: dict[str, Callable[[Problem], str | None]] = {
    "math": mathematics.flaw,
    "countdown": puzzles.countdown_flaw,
    "gym": puzzles.gym_flaw,
    "code": programs.flaw,
}


@dataclass(frozen=True)
class _Scorer:
    score: Callable[[Sample], Score]
    description: Needs
    seeks_answer: bool = True

    def __call__(self, samples: list[Sample]) -> list[Score]:
        """A reply that ends inside its reasoning earns nothing."""
        nothing = Score(0.0, extracted=False if self.seeks_answer else None)
        return [nothing if is_unfinished(sample.reply) else self.score(sample) for sample in samples]


def load_correctness(name: str, sandbox: SandboxConfig) -> _Scorer:
    if name == "code":
        return _Scorer(partial(programs.score, Sandbox(sandbox)), Needs(answer=False))
    if name == "math":
        mathematics.warm_up()
    return _Scorer(_SCORES[name], Needs(answer=name != "gym"))


def load_auxiliary(name: str, pattern: str | None, max_tokens: int) -> _Scorer:
    scores: dict[str, Callable[[Sample], Score]] = {
        "format": partial(auxiliary.well_formed, pattern),
        "brevity": partial(auxiliary.brevity, max_tokens),
        "variety": auxiliary.variety,
        "tool_use": auxiliary.used_a_tool,
    }
    return _Scorer(scores[name], Needs(answer=False, token_ids=name == "brevity"), seeks_answer=False)


def flaw(problem: Problem, needs_answer: bool) -> str | None:
    """Why no response to this problem could be graded, if that can be known beforehand."""
    if problem.reward not in CORRECTNESS:  # verl's own schema may leave the answer empty
        is_empty = needs_answer and problem.answer is None and "reward_model" not in problem.row
    else:
        is_empty = needs_answer and not gold_texts(problem.answer)
    if is_empty:
        return f"the answer must be a number or non-empty text, but is {problem.answer!r:.60}"
    return _FLAWS[problem.reward](problem) if problem.reward in _FLAWS else None
