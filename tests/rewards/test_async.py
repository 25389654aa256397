"""Async rewards in the coroutine pool. A call is in flight while its file is in a folder."""

import pytest

from moerl.data.problem import Problem
from moerl.isolation.pool import WorkerPool
from moerl.rewards.grader import Grader
from moerl.rewards.sample import Sample
from tests.support.training import make_recipe

pytestmark = pytest.mark.integration

JUDGE = """
import asyncio, os, pathlib, uuid

async def in_flight():
    mine = pathlib.Path(FOLDER, uuid.uuid4().hex)
    mine.touch()
    most = len(os.listdir(FOLDER))
    while not os.path.exists(FOLDER + ".full"):
        if (most := len(os.listdir(FOLDER))) >= ROOM:
            open(FOLDER + ".full", "w").close()
        await asyncio.sleep(0.1)
    mine.unlink()
    return most
"""


def groups(reward, count, responses=("a", "b")):
    problems = [Problem(f"p:{index}", "p", "q", "18", {}, reward) for index in range(count)]
    return [[Sample.of(problem, text, [1]) for text in responses] for problem in problems]


@pytest.mark.parametrize(
    ("code", "room", "is_auxiliary"),
    [
        ("async def f(solution_str): return await in_flight()", 256, False),
        ("async def f(args, sample): return await in_flight()", 40, False),
        ("async def f(args, samples): return [await in_flight()] * len(samples)", 40, False),
        ("async def f(completions): return [await in_flight()] * len(completions)", 40, True),
        ("class F:\n async def __call__(self, solution_str): return await in_flight()\nf = F()", 40, True),
    ],
)
def test_max_concurrent_calls_are_in_flight_and_no_more(pool, user_file, tmp_path, code, room, is_auxiliary):
    (tmp_path / "calls").mkdir()
    function = user_file(f"FOLDER, ROOM = '{tmp_path}/calls', {room}\n{JUDGE}\n{code}")
    reward = {"auxiliary": {"judge": {"function": function, "weight": 1, "gate": "none"}}} if is_auxiliary else {}
    grader = Grader(make_recipe(reward=reward, environment={"max_concurrent": room}), pool)
    pending = [grader.submit(group) for group in groups("exact" if is_auxiliary else function, room + 10)]
    assert max(grade.reward for wait in pending for grade in wait()) == room


def test_a_judge_that_hangs_on_one_response_faults_only_that(user_file):
    function = user_file("""
import asyncio
async def f(completions):
    if "hang" in completions:
        await asyncio.Event().wait()
    return [1] * len(completions)
""")
    with WorkerPool(1, seconds=0.5) as workers:
        first, hung, last = Grader(make_recipe(), workers).submit(*groups(function, 1, ["a", "hang", "b"]))()
    assert (first.reward, hung.reward, last.reward) == (1, None, 1)
    assert hung.fault.endswith("failed on p:0: it took more than 0.5 seconds (reward.timeout)")
