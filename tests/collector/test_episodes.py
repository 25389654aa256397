"""Several turns, given a sampler that says exactly what a test wants."""

import json

import numpy as np
import pytest

from moerl.config.task import EnvironmentConfig, SandboxConfig
from moerl.environments import EnvironmentRunner, Turn
from moerl.errors import InputError, RunError
from moerl.runs.directory import Progress
from tests.support.models import END_OF_TURN, make_tokenizer
from tests.support.scripted import Scripted


def spelt(text):
    """A token for each character, which is not how the tokenizer would encode '12'."""
    return [token for character in text for token in make_tokenizer().encode(character, add_special_tokens=False)]


class Conversing(Scripted):
    """Each member of a group has a script of turns. Every turn reports other routes for all tokens."""

    def __init__(self, *scripts):
        self.scripts = [[[*spelt(turn), END_OF_TURN] for turn in script] for script in scripts]
        super().__init__([script[0] for script in self.scripts])
        self.turn = 0

    def stream(self, prompts, sampling):
        self.prompts += prompts
        for index, prompt in reversed(list(enumerate(prompts))):
            scripts = [script for script in self.scripts if self.turn == 0 or bytes(script[0]) in bytes(prompt.ids)]
            group = [self._say(prompt, script[self.turn], sampling) for script in scripts]
            for completion in group:
                completion.routes[:] += self.turn
            yield index, group
        self.turn += 1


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
    engine = Conversing(["12?", "b?", "12"], ["7"])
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
    assert len({prompt.seed for prompt in engine.prompts}) == len(engine.prompts) == 12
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
    engine = Conversing(["a?", "bb?", "c"], ["7"])
    playing = collector(engine, max_new_tokens, environment=environment(COUNTING, max_turns=max_turns))
    rollouts = playing.collect(Progress())
    assert make_tokenizer().decode(rollouts.groups[0][0].response_ids) == text
    assert rollouts.metrics["response/truncated"] == truncated


def test_a_tools_output_is_not_the_models_answer(collector, environment):
    giving = environment("async def step(reply): return '<answer>12</answer>' if reply == '?' else None")
    rollouts = collector(Conversing(["?", "no"], ["12"]), 99, environment=giving).collect(Progress())
    assert [each.reward for each in rollouts.groups[0]] == [0, 1]


def test_a_broken_environment_is_a_fault(collector, environment):
    with pytest.raises(RunError, match=r"4 of 8 .* failed on p:1: it returned 5, instead of text or None"):
        broken = environment("def step(reply): return 5 if reply == '?' else None")
        collector(Conversing(["?"], ["12"]), environment=broken).collect(Progress())


def ask(reply, **config):
    return EnvironmentRunner(EnvironmentConfig(**config), SandboxConfig(timeout=2))(Turn(reply, [], None, {}, {}))[0]


def test_the_python_tool_shows_what_was_printed_or_what_went_wrong(bubblewrap):
    assert ask("So <python>\nprint(6 * 7)\n</python>", name="python") == "42"
    assert ask("<python>1 / 0</python>", name="python").endswith("ZeroDivisionError: division by zero")
    assert ask("It is 42.", name="python") is None


def test_the_search_tool_ranks_passages_and_takes_any_query(tmp_path):
    (tmp_path / "a.csv").write_text("Title,text\nRome,the city of seven hills\nOslo,the city by the fjord\nX,nothing\n")
    search = {"name": "search", "corpus": str(tmp_path / "a.csv")}
    assert (
        ask('<search>"city" AND (fjords*</search>', **search)
        == "Oslo: the city by the fjord\nRome: the city of seven hills"
    )
    assert ask("<search>?</search>", **search) == "Nothing was found." and ask("Oslo", **search) is None
    (tmp_path / "a.csv").write_text("title,body\na,b\n")
    with pytest.raises(InputError, match=r"a\.csv:2: a passage needs a 'text' column"):
        ask("", **search)
