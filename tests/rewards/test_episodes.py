"""Rewards for episodes with tool calls, and for those that an agent has scored."""

import json

import numpy as np
import pytest

from moerl.config.task import EnvironmentConfig
from moerl.data.problem import Problem
from moerl.errors import RunError
from moerl.rewards import built_in
from moerl.rewards.grader import Grader
from moerl.rewards.sample import Sample, Score
from moerl.rewards.user_function import as_score
from tests.support.training import make_recipe

TOOLS, AGENT = EnvironmentConfig(tools=["t.py:add"]), EnvironmentConfig(agent="a.py:run")
STEP = EnvironmentConfig(name="python")


def says(content):
    return {"role": "assistant", "content": content}


def calls(*names, text="", reasoning="", **arguments):
    functions = [{"name": name, "arguments": arguments} for name in names]
    markup = "".join(f"<tool_call> {json.dumps(function)} </tool_call> " for function in functions)
    made = [{"id": f"id{at}", "type": "function", "function": function} for at, function in enumerate(functions)]
    return says(f"<think>{reasoning}</think>{text} {markup}") | {"text": text, "tool_calls": made}


def output(content, **fields):
    return {"role": "tool", "content": content} | fields


def episode(environment, *turns, reward="exact", answer="7", score=None):
    tools = [{"type": "function", "function": {"name": "add"}}] if environment.tools else None
    problem = Problem("p:1", "p", "3 + 4?", answer, {}, reward, environment, tools)
    openings = tuple("" for turn in turns if turn["role"] == "assistant")
    return Sample(problem, "".join(turn["content"] for turn in turns), list(turns), [1], 0, openings, score=score)


def auxiliary(name, sample, pattern=None):
    return built_in.load_auxiliary(name, pattern, 10)([sample])[0].value


@pytest.mark.parametrize(
    ("environment", "turns", "paid"),
    [
        (TOOLS, [calls("add", "add"), output("7"), output("7"), says("7")], 1),
        (TOOLS, [calls("add"), output("7")], 1),
        (TOOLS, [calls("add") | says("<think>Hm.<call to=functions.add>{}"), output("7")], 1),  # gpt-oss's form
        (TOOLS, [says("<tool_call> {oops"), output("Error: malformed"), says("7")], 0),
        (TOOLS, [calls("absent"), output("Error: no such tool"), says("7")], 0),
        (AGENT, [calls("anything")], 1),
        (AGENT, [says("6"), {"role": "user", "content": "Try again."}, says("7")], 0),
        (AGENT, [], 0),
        (STEP, [says("<python>1</python>"), output("1")], 1),
        (STEP, [says("<think><python>1</python>"), output("1"), says("7")], 0),
        (STEP, [says("7")], 0),
    ],
)
def test_tool_use_pays_only_for_a_real_call(environment, turns, paid):
    assert auxiliary("tool_use", episode(environment, *turns)) == paid


@pytest.mark.parametrize("reward", ["exact", "f1", "math"])
def test_an_answer_counts_only_where_the_model_says_it(pool, reward):
    episodes = [
        [calls("add"), output("6"), output("8"), says("\\boxed{7}")],
        [calls("add", text="\\boxed{7}"), output("\\boxed{8}")],
        [calls("add"), output("\\boxed{7}")],
        [calls("add", a="\\boxed{7}"), output("Done.")],
        [],
    ]
    grader = Grader(make_recipe(reward={"auxiliary": {"format": {"weight": 1, "gate": "none"}}}), pool)
    grades = grader.submit([episode(TOOLS, *turns, reward=reward) for turns in episodes])()
    assert [(grade.correctness, grade.reward) for grade in grades] == [(1, 2)] * 2 + [(0, 0)] * 3


def test_a_pattern_sees_the_whole_last_reply_and_variety_ignores_the_markup_of_calls():
    varied = episode(TOOLS, calls("add", a=1), output("1"), calls("add", a=2), output("END"))
    assert [auxiliary("format", varied, pattern) for pattern in ("<think>.*<tool_call>", "END")] == [1, 0]
    assert auxiliary("variety", varied) == 1
    for repeated in (calls("add", a="a " * 5), calls("add", reasoning="a " * 5), calls("add", text="a " * 5)):
        assert auxiliary("variety", episode(TOOLS, repeated)) == 0.5


def test_trls_rewards_get_calls_and_tool_messages_in_trls_form(pool, user_file, tmp_path):
    function = user_file(f"""
import json, pathlib
def f(prompts, completions):
    pathlib.Path("{tmp_path}/seen").write_text(json.dumps([prompts, completions]))
    return [1]
""")
    first = calls("add", "sub", text="Let me see.", reasoning="Hm.", a=3)
    turns = first, output("0", tool_call_id="id1"), output("7", tool_call_id="id0"), says("7")
    Grader(make_recipe(), pool).submit([episode(TOOLS, *turns, reward=function)])()
    made = [{"type": "function", "function": {"name": name, "arguments": {"a": 3}}} for name in ("add", "sub")]
    completion = [
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Let me see.", "tool_calls": made},
        {"role": "tool", "name": "sub", "content": "0"},
        {"role": "tool", "name": "add", "content": "7"},
        {"role": "assistant", "content": "7"},
    ]
    assert json.loads((tmp_path / "seen").read_text()) == [[[{"role": "user", "content": "3 + 4?"}]], [completion]]


def test_an_agents_score_stands_in_place_of_correctness(pool, user_file):
    function = user_file("def f(completions): return [len(completions) / 4] * len(completions)")
    scores = [None, as_score({"score": 3, "acc": 1, "steps": 2}), as_score(False), None]
    grader = Grader(make_recipe(reward={"auxiliary": {"brevity": {"weight": 1}}}), pool)
    grades = grader.submit([episode(AGENT, says("7"), reward=function, score=score) for score in scores])()
    assert [grade.correctness for grade in grades] == [0.5, 3, 0, 0.5]
    assert grades[1].extras == {"acc": 1, "steps": 2} and grades[1].reward == 3 + grades[1].auxiliary["brevity"]


def test_an_unscored_episode_without_a_gold_answer_is_a_fault(pool):
    group = [episode(AGENT, says("7"), answer=None, score=score) for score in (Score(1.0), None)]
    scored, unscored = Grader(make_recipe(), pool).submit(group)()
    assert (scored.reward, unscored.reward) == (1, None)
    assert "the agent returned None" in unscored.fault and "needs a gold answer" in unscored.fault


@pytest.mark.parametrize("result", ["1", float("nan"), {"acc": 1}, [1]])
def test_a_result_that_is_no_score_is_refused(result):
    with pytest.raises(RunError, match="instead of a finite number"):
        as_score(result)


@pytest.mark.parametrize(("said", "extracted"), [(False, False), (np.True_, True), (0, None), ("42", None)])
def test_a_function_says_with_a_flag_whether_it_found_an_answer(said, extracted):
    assert as_score({"score": 0, "extracted": said}).extracted is extracted
