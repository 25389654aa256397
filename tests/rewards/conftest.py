import pytest

from moerl.data.problem import Problem
from moerl.rewards.grader import Grader
from moerl.rewards.sample import Sample
from tests.support.training import make_recipe


@pytest.fixture
def grade(pool):
    """grade(reward, responses, ...) gives their grades as one group. A response has a token for each character."""

    def run(name, responses, answer="18", prompt="q", row=None, source="source", workers=pool, **sections):
        problem = Problem("p:1", source, prompt, answer, row or {}, name)
        samples = [Sample.of(problem, text, list(text.encode()), seed) for seed, text in enumerate(responses)]
        return Grader(make_recipe(**sections), workers).submit(samples)()

    return run


@pytest.fixture
def user_file(tmp_path):
    def write(code):
        (tmp_path / "reward.py").write_text(code)
        return f"{tmp_path}/reward.py:f"

    return write
