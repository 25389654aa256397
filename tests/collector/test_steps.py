"""Step functions and the built-in tools, given a sampler that says exactly what a test wants."""

import json
from functools import partial

import numpy as np
import pytest

from moerl.errors import InputError, RunError
from moerl.runs.directory import Progress
from tests.support.models import END_OF_TURN, EOS, make_tokenizer
from tests.support.scripted import Conversing, first_output, rows_of, saying, spelt


@pytest.fixture
def environment(tmp_path):
    def write(code, **keys):
        (tmp_path / "environment.py").write_text(code)
        return {"name": f"{tmp_path}/environment.py:step"} | keys

    return write


COUNTING = """
def step(reply, messages, row, state):
    state["calls"] = state.get("calls", 0) + 1
    return f"{state['calls']}/{len(messages)}/{row['level']}" if reply.endswith("?") else None
"""


def test_tokens_only_grow_and_each_keeps_the_routes_of_its_own_turn(collector, environment, tmp_path):
    engine = saying(["12?", "b?", "12"], ["7"])
    reward = {"correctness": "exact", "auxiliary": {"tool_use": {"weight": 0.5}}}
    rollouts = collector(engine, 99, environment=environment(COUNTING), reward=reward).collect(Progress())
    long, short = rollouts.groups[3]
    text = make_tokenizer().decode(long.response_ids)
    assert text == "12?<end>t:1/2/3<end>a:b?<end>t:2/4/3<end>a:12<end>"
    sampled = np.array(long.response_ids)[long.response_mask].tolist()
    assert sampled == [token for turn in engine.scripts[0] for token in turn] and len(long.sampler_logprobs) == len(
        sampled
    )
    assert all(prompt.ids == (long.prompt_ids + long.response_ids)[: len(prompt.ids)] for prompt in engine.prompts)
    assert len({prompt.seed for prompt in engine.prompts}) == len(engine.prompts) == 16
    # A turn computes its own last token's route only when the next one reads it.
    assert long.routes[:, 0, 0].tolist() == [0] * (len(long.prompt_ids) + 3) + [1] * 13 + [2] * 13
    assert (long.reward, short.reward, short.response_mask) == (1.5, 0, None)
    expected = {"response/turns": 2, "response/tool_calls": 1, "response/length": 6, "reward/auxiliary/tool_use": 0.5}
    assert rollouts.metrics.items() >= expected.items()
    row = json.loads((tmp_path / "rollouts/step_000001.jsonl").read_text().splitlines()[0])
    assert (row["turns"], row["tool_calls"], row["response_mask"]) == (3, 2, long.response_mask.tolist())


@pytest.mark.parametrize(
    ("max_new_tokens", "max_turns", "text", "truncated"),
    [
        (99, 2, "a?<end>t:1/2/3<end>a:bb?<end>", 0),
        (15, 4, "a?<end>t:1/2/3<end>a:bb", 0.5),
        (13, 4, "a?<end>", 0.5),
    ],
)
def test_an_episode_ends_at_its_limits_on_a_token_of_the_models(
    collector, environment, max_new_tokens, max_turns, text, truncated
):
    engine = saying(["a?", "bb?", "c"], ["7"])
    playing = collector(engine, max_new_tokens, environment=environment(COUNTING, max_turns=max_turns))
    rollouts = playing.collect(Progress())
    assert make_tokenizer().decode(rollouts.groups[0][0].response_ids) == text
    assert rollouts.metrics["response/truncated"] == truncated


def test_a_tools_output_is_not_the_models_answer(collector, environment):
    giving = environment("async def step(reply): return '<answer>12</answer>' if reply == '?' else None")
    rollouts = collector(saying(["?", "no"], ["12"]), 99, environment=giving).collect(Progress())
    assert [each.reward for each in rollouts.groups[0]] == [0, 1]


def test_the_last_action_runs_and_may_give_the_reward(collector, environment, tmp_path):
    code = """
import threading
def step(reply, state):
    state.setdefault("lock", threading.Lock())  # it would not pickle
    return {"score": 0.75, "moves": 2} if reply == "b" else "go on"
"""
    playing = collector(saying(["a", "b"], ["c"]), 99, environment=environment(code, max_turns=2))
    rollouts = playing.collect(Progress())
    assert [each.reward for each in rollouts.groups[0]] == [0.75, 0]
    assert [row["limit"] for row in rows_of(tmp_path)[:2]] == [None, "turns"]
    assert rollouts.metrics.items() >= {"response/limited": 0.5, "reward/extra/moves": 2}.items()


def test_a_stop_token_that_the_template_does_not_show_is_replaced_and_not_trained(collector, environment):
    script = [[*spelt("a?"), EOS], [*spelt("b"), END_OF_TURN]]
    first, _ = (
        collector(Conversing(script, script), 99, environment=environment(COUNTING)).collect(Progress()).groups[0]
    )
    assert make_tokenizer().decode(first.response_ids) == "a?<end>t:1/2/3<end>a:b<end>"
    assert make_tokenizer().decode(np.array(first.response_ids)[first.response_mask]) == "a?b<end>"
    assert first.sampler_logprobs.tolist() == [0, -0.25, 0, -0.25] and len(first.routes) == first.input_length


def test_a_long_output_is_cut(collector, environment):
    talkative = environment("step = lambda reply: 'x' * 10**7 if reply == '?' else None", max_output_tokens=3)
    first, _ = collector(saying(["?", "a"], ["b"]), 99, environment=talkative).collect(Progress()).groups[0]
    assert make_tokenizer().decode(first.response_ids) == "?<end>t:xxx\n[cut short]<end>a:a<end>"


def test_a_broken_environment_is_a_fault(collector, environment):
    with pytest.raises(RunError, match=r"4 of 8 .* failed on p:1: it returned 5, instead of text, None"):
        broken = environment("def step(reply): return 5 if reply == '?' else None")
        collector(saying(["?"], ["12"]), environment=broken).collect(Progress())


@pytest.fixture
def ask(tiny_model, tmp_path, pool):
    return partial(first_output, tiny_model(), tmp_path, pool)


def test_the_python_tool_shows_what_was_printed_or_what_went_wrong(bubblewrap, ask):
    assert ask("So <python>\nprint(6 * 7)\n</python>", name="python") == "42"
    assert ask("<python>1 / 0</python>", name="python").endswith("ZeroDivisionError: division by zero")
    assert ask("It is 42.", name="python") is None


def test_the_search_tool_ranks_passages_and_takes_any_query(tmp_path, ask):
    (tmp_path / "a.csv").write_text("Title,text\nRome,the city of seven hills\nOslo,the city by the fjord\nX,nothing\n")
    search = {"name": "search", "corpus": str(tmp_path / "a.csv")}
    assert (
        ask('<search>"city" AND (fjords*</search>', **search)
        == "Oslo: the city by the fjord\nRome: the city of seven hills"
    )
    assert ask("<search>?</search>", **search) == "Nothing was found." and ask("Oslo", **search) is None
    (tmp_path / "b.csv").write_text("title,body\na,b\n")
    with pytest.raises(InputError, match=r"b\.csv:2: a passage needs a 'text' column"):
        ask("", name="search", corpus=str(tmp_path / "b.csv"))
