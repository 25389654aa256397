"""Agents that use the stock OpenAI client, given a sampler that says exactly what a test wants."""

import asyncio
import json
import textwrap

import numpy as np
import pytest

from moerl.analysis.responses import parts_of
from moerl.collector.chat_api import read_request
from moerl.collector.runner import _nameable_settings
from moerl.errors import GradingError, InputError, SamplerError
from moerl.inference.engine import Sampling
from moerl.runs.directory import Progress
from tests.support.models import make_tokenizer
from tests.support.scripted import Conversing, rows_of, saying
from tests.support.templates import save_model
from tests.support.training import make_recipe

AGENT = """
import asyncio, json, pathlib
import openai

HERE = pathlib.Path(__file__).parent
openai.AsyncOpenAI(api_key="none").chat.completions  # its late imports would count against the short time limits

def user(text):
    return {{"role": "user", "content": text}}

async def run(episode):
    client = openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key)

    async def ask(*messages, **options):
        reply = await client.chat.completions.create(model=episode.model, messages=list(messages), **options)
        return reply.choices[0].message

    first = episode.messages[0]
{}
"""
SMALL = {"rollout": {"prompts_per_step": 1}, "train": {"updates_per_step": 1}}


@pytest.fixture
def play(collector, tmp_path):
    def run(body, engine=None, max_new_tokens=99, environment=None, **sections):
        (tmp_path / "agent.py").write_text(AGENT.format(textwrap.indent(textwrap.dedent(body), "    ")))
        environment = {"agent": f"{tmp_path}/agent.py:run"} | (environment or {})
        engine = engine or saying(["12", "b", "c"], ["7", "d", "e"])
        playing = collector(engine, max_new_tokens, environment=environment, **SMALL | sections)
        return playing.collect(Progress()), rows_of(tmp_path)

    return run


def shown(sequences):
    """Each sequence's text, and what of it is trained on."""
    decode, texts = make_tokenizer().decode, []
    for each in sequences:
        trained = np.array(each.response_ids)[slice(None) if each.response_mask is None else each.response_mask]
        assert len(each.sampler_logprobs) == len(trained) and len(each.routes) == each.input_length
        texts.append(
            (decode(each.prompt_ids + each.response_ids).replace("<end>", "|"), decode(trained).replace("<end>", "|"))
        )
    return texts


def test_a_request_that_continues_a_reply_reuses_its_ids(play):
    engine = saying(["12", "b"], ["7", "d"])
    body = """
    reply = await ask(first)
    await ask(first, reply, user("<end>"))
    return {"score": float(reply.content == episode.answer), "level": episode.row["level"]}
    """
    rollouts, rows = play(body, engine)
    right, wrong = rollouts.groups[0]
    assert (
        right.response_ids[:3] == engine.scripts[0][0] != make_tokenizer().encode("12<end>", add_special_tokens=False)
    )
    assert right.response_ids.count(engine.scripts[0][0][-1]) == 3, "the user's <end> stays text"
    assert (right.reward, wrong.reward, rows[0]["extras"], rows[0]["segments"]) == (1, 0, {"level": 3}, 1)


def test_forks_and_rewritten_histories_are_segments_that_train_each_token_once(play):
    body = """
    reply = await ask(first)
    left = await ask(first, reply.model_dump(), user("x"))
    await ask(first, {"role": "assistant", "content": f" {reply.content}\\n"}, user([{"type": "text", "text": "y"}]))
    await ask(first, reply, user("x"), left, user("z"))
    await ask(user("again"), {"role": "assistant", "content": "edited"}, user("w"))
    return reply.content == "12"
    """
    rollouts, rows = play(body, environment={"max_turns": 5})
    assert shown(rollouts.groups[0][:3]) == [
        ("<bos>u:6+6|a:12|u:x|a:b|u:z|a:c|", "12|b|c|"),
        ("<bos>u:6+6|a:12|u:y|a:b|", "b|"),
        ("<bos>u:again|a:edited|u:w|a:12|", "12|"),
    ]
    assert [each.is_segment for each in rollouts.groups[0]] == [False, True, True] * 2
    assert [each.advantage for each in rollouts.groups[0]] == [row["advantage"] for row in rows for _ in range(3)]
    assert rows[0]["advantage"] > 0 and rows[0]["prompt"] == "<bos>u:again<end>a:edited<end>u:w<end>a:"
    assert [message["content"] for message in rows[0]["messages"]] == ["12", "x", "b", "y", "b", "z", "c", "w", "12"]
    assert rollouts.metrics.items() >= {"response/segments": 3, "response/turns": 5, "response/length": 11.5}.items()


@pytest.mark.parametrize("call", [{"id": "1", "function": {"name": "f", "arguments": "{}"}}, {"name": "f"}])
def test_what_an_agent_writes_as_the_assistant_is_not_the_models(play, tmp_path, call):
    (tmp_path / "trl.py").write_text("def reward(completions, **_): return [len(each) for each in completions]")
    own = {"role": "assistant", "content": "y", "tool_calls": [call]}
    auxiliary = {"tool_use": {"gate": "none"}, "seen": {"function": f"{tmp_path}/trl.py:reward", "gate": "none"}}
    body = f"await ask(first, await ask(first), user('x'), {own}, user('z'))"
    _, (row, _) = play(body, reward={"correctness": "exact", "auxiliary": auxiliary})
    assert row["auxiliary"] == {"tool_use": 0, "seen": 5}
    shown = [(part.turn, part.role) for part in parts_of(row)]
    assert shown == [(1, "assistant"), (1, "user"), (1, "agent"), (1, "user"), (2, "assistant")]


def test_a_trl_reward_is_told_the_tool_of_a_call_that_an_agent_wrote(play, tmp_path):
    source = "def reward(completions, **_): return [sum(m.get('name') == 'f' for m in each) for each in completions]"
    (tmp_path / "trl.py").write_text(source)
    own = {"role": "assistant", "content": "y", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
    result = {"role": "tool", "tool_call_id": "1", "content": "z"}
    auxiliary = {"seen": {"function": f"{tmp_path}/trl.py:reward", "gate": "none"}}
    body = f"await ask(first, await ask(first), user('x'), {own}, {result})"
    _, (row, _) = play(body, reward={"correctness": "exact", "auxiliary": auxiliary})
    assert row["auxiliary"] == {"seen": 1}


def test_without_a_score_the_correctness_reward_grades_the_last_reply(play):
    rollouts, _ = play("await ask(first, await ask(first), user('Sure?'))", saying(["7", "12"], ["12", "7"]))
    assert [each.reward for each in rollouts.groups[0]] == [1, 0]


def test_a_stream_has_the_reasoning_and_calls_and_is_continued_without_them_being_sent_back(play, tmp_path):
    tokenizer = save_model(tmp_path / "model", "qwen3")
    calls = "".join(f'<tool_call>\n{{"name":"f","arguments":{{"b":{n},"a":"é"}}}}\n</tool_call>' for n in (1, 2))
    script = [tokenizer.encode(text) for text in (f"<think>\nHm.\n</think>\n\nSo:{calls}<|im_end|>", "12<|im_end|>")]
    body = """
    tools = [{"type": "function", "function": {"name": "f", "strict": True, "parameters": {"type": "object"}}}]
    options = {"model": episode.model, "tools": tools, "stream_options": {"include_usage": True}}
    async with client.chat.completions.stream(messages=[first], **options) as stream:
        whole = await stream.get_final_completion()
    (HERE / "whole.json").write_text(whole.model_dump_json())
    reply = whole.choices[0].message
    calls = [call.model_dump() for call in reply.tool_calls]
    for call in calls:
        call["function"]["arguments"] = json.dumps(json.loads(call["function"]["arguments"]), sort_keys=True, indent=1)
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in calls]
    await ask(first, {"role": "assistant", "content": reply.content, "tool_calls": calls}, *results, tools=tools)
    """
    rollouts, rows = play(body, Conversing(script, script), 2000, tokenizer=tmp_path / "model")
    whole = json.loads((tmp_path / "whole.json").read_text())
    (choice,), first = whole["choices"], rollouts.groups[0][0]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", "So:")
    assert choice["message"]["reasoning_content"] == "Hm."
    assert [json.loads(call["function"]["arguments"])["b"] for call in choice["message"]["tool_calls"]] == [1, 2]
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (
        len(first.prompt_ids),
        len(script[0]),
    )
    assert np.array(first.response_ids)[first.response_mask].tolist() == script[0] + script[1]
    assert (rows[0]["segments"], rows[0]["tool_calls"], rows[0]["reward"]) == (1, 2, 1)


def test_what_would_change_the_sampling_or_is_malformed_is_refused_and_costs_no_turn(play, tmp_path):
    body = """
    refused, constrained = [], {"type": "json_object"}
    for options in [
        {"temperature": 0}, {"top_p": 0.5}, {"n": 2}, {"seed": 1}, {"stop": "x"}, {"logit_bias": {"5": 9}},
        {"presence_penalty": 1}, {"tool_choice": "required"}, {"response_format": constrained}, {"max_tokens": 0},
        {"extra_body": {"top_k": 5}}, {"extra_body": {"model": "gpt-5"}}, {"extra_body": {"messages": []}},
        {"extra_body": {"messages": [user([{"type": "image_url"}])]}}, {"extra_body": {"messages": ["hello"]}},
        {"extra_body": {"messages": [first, {"role": "assistant", "content": "1"}]}}, {"tools": [1]},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
    ]:
        try:
            await ask(first, **options)
        except openai.BadRequestError as error:
            refused.append(error.body["message"])
    (HERE / "refused.json").write_text(json.dumps(refused))
    await ask(first, temperature=1, top_p=1.0, n=1, user="me", max_completion_tokens=1)
    """
    rollouts, rows = play(body)
    refused = json.loads((tmp_path / "refused.json").read_text())
    assert len(refused) == 18 and "temperature=0" in refused[0] and "Set rollout.temperature" in refused[0]
    assert "no place for tools" in refused[-1]
    assert shown(rollouts.groups[0][:1]) == [("<bos>u:6+6|a:1", "1")]
    assert (rows[0]["turns"], rows[0]["finish"], rows[0]["limit"]) == (1, "length", None)


def test_a_request_may_name_the_runs_top_p_and_top_k_and_no_others():
    rollout = make_recipe(rollout={"top_p": 0.8, "top_k": 20}).rollout
    settings = _nameable_settings(Sampling(1, 1, 1.0, (), top_p=0.8, top_k=20), rollout)
    body = {"model": "policy", "messages": [{"role": "user", "content": "a"}]}
    assert read_request(body | {"top_p": 0.8, "top_k": 20}, settings, ()).messages == body["messages"]
    for key, value in (("top_p", 1), ("top_k", -1)):
        with pytest.raises(InputError, match=f"Set rollout.{key}"):
            read_request(body | {key: value}, settings, ())


def test_a_key_opens_only_its_own_episode_and_only_while_that_lasts(play):
    body = """
    async def status(url, key, path="/models"):
        try:
            await openai.AsyncOpenAI(base_url=url, api_key=key).get(path, cast_to=object)
        except openai.APIStatusError as error:
            return error.status_code
        return 200

    await ask(first)
    assert episode.base_url.startswith("http://127.0.0.1:") and episode.api_key not in repr(episode)
    try:
        with (HERE / "first.json").open("x") as stream:
            json.dump([episode.base_url, episode.api_key], stream)
    except FileExistsError:
        while not (HERE / "first.json").read_text():
            await asyncio.sleep(0.02)
        url, key = json.loads((HERE / "first.json").read_text())
        seen = [await status(url, key), await status(url, episode.api_key), await status(episode.base_url, key)]
        seen.append(await status(episode.base_url, episode.api_key, "/../../collective_rpc"))
        (HERE / "tried").touch()
        while await status(url, key) != 401:
            await asyncio.sleep(0.02)
        assert seen == [200, 401, 401, 404], seen
    while not (HERE / "tried").exists():
        await asyncio.sleep(0.02)
    """
    assert play(body)[0].metrics["reward/faults"] == 0


@pytest.mark.parametrize(
    ("history", "settings", "limit", "turns"),
    [
        ("messages + [reply, user('x')]", {"environment": {"max_turns": 3}}, "turns", 3),
        ("[user(reply.content)]", {"environment": {"max_segments": 2}}, "segments", 2),
        ("messages + [reply, user('x' * 10)]", {"max_new_tokens": 25}, "tokens", 2),
    ],
)
def test_an_agent_that_a_limit_ends_gets_its_groups_worst_score_and_is_no_fault(play, history, settings, limit, turns):
    body = f"""
    reply = await ask(*(messages := [first]))
    if reply.content == "7":
        return -1
    while True:
        reply = await ask(*(messages := {history}))
    """
    _, (endless, wrong) = play(body, **settings)
    assert (endless["limit"], endless["turns"], endless["reward"], wrong["reward"]) == (limit, turns, -1, -1)
    assert "fault" not in endless and (endless["finish"] == "length") == (limit == "tokens")


def test_requests_at_once_cannot_slip_past_a_limit(play):
    body = """
    replies = await asyncio.gather(*(ask(first) for _ in range(6)), return_exceptions=True)
    return sum(getattr(reply, "code", None) == "episode_limit" for reply in replies)
    """
    engine = saying(["12"], ["7"])
    assert [(row["turns"], row["reward"]) for row in play(body, engine)[1]] == [(4, 2)] * 2
    assert len({prompt.seed for prompt in engine.prompts}) == 8


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("await asyncio.sleep(999)", "it took more than 4 seconds"),
        ("raise KeyError(episode.api_key)", "KeyError: 'sk-***'"),
        ("return 'right'", "it returned 'right', instead of a finite number"),
    ],
)
def test_a_failing_episode_is_a_fault_that_costs_only_itself(play, ending, cause):
    body = f"""
    if (await ask(first)).content == "?":
        {ending}
    """
    reward = {"correctness": "exact", "timeout": 4 if "sleep" in ending else 60}
    _, rows = play(body, saying(["?"], ["12"], ["7"]), reward=reward)
    assert cause in rows[0]["fault"] and [row["reward"] for row in rows] == [None, 1, 0]


def test_an_agent_that_never_asks_the_model_is_a_fault(play):
    with pytest.raises(GradingError, match="it ended without a reply from the model"):
        play("return 1.0")


def test_a_refusal_that_an_agent_hides_is_named(play):
    with pytest.raises(GradingError, match=r"without a reply from the model\. An agent cannot set temperature=0"):
        play("await asyncio.gather(ask(first, temperature=0), return_exceptions=True)")


def test_collecting_a_client_that_was_never_closed_harms_no_other_connection(play):
    body = """
    import gc, socket

    await ask(first)
    client = None
    gc.collect()  # this frees the connection's descriptor, and the client then closes that connection again
    loop, pairs = asyncio.get_running_loop(), [socket.socketpair() for _ in range(16)]
    ends = [end for pair in pairs for end in pair]
    for end in ends:
        loop.add_reader(end, print)
    await asyncio.sleep(0.5)
    return sum(not loop.remove_reader(end) for end in ends)
    """
    assert [row["reward"] for row in play(body, environment={"max_concurrent": 1})[1]] == [0, 0]


def test_an_agent_cannot_hide_the_samplers_failure(play):
    engine = saying(["12"], ["7"])
    engine.version = 5
    with pytest.raises(SamplerError, match="weights of step 5"):
        play("await asyncio.gather(ask(first), return_exceptions=True); return 1", engine)


class Withholding(Conversing):
    """A concurrent engine, which answers a first turn of the second script only once the first script is over."""

    async def sample(self, prompt, sampling):
        while self._members.get(prompt.seed) == 1 and len(self.prompts) < 3:
            await asyncio.sleep(0.01)
        await asyncio.sleep(self.seconds)
        return self.generate([prompt], type(sampling)(1, 99, 1.0, sampling.stop_ids))[0][0]


def test_no_episode_waits_for_another_and_a_slow_reply_times_nothing_out(play, monkeypatch):
    monkeypatch.setattr("moerl.collector.gateway.KEEP_ALIVE_SECONDS", 0.05)
    engine = Withholding(*saying(["a", "b", "12"], ["7"]).scripts)
    engine.seconds = 1.2
    body = """
    client = client.with_options(timeout=3, max_retries=0)
    messages = [first]
    while (reply := await ask(*messages)).content.isalpha():
        messages += [reply, user("x")]
    """
    _, rows = play(body, engine, reward={"correctness": "exact", "timeout": 4})
    assert [(row["turns"], row["reward"]) for row in rows] == [(3, 1), (1, 0)]


def test_no_more_than_max_concurrent_episodes_are_in_flight(play, tmp_path):
    body = """
    with (HERE / "log").open("a") as stream:
        stream.write("(")
    await ask(first)
    with (HERE / "log").open("a") as stream:
        stream.write(")")
    """
    _, rows = play(body, environment={"max_concurrent": 1}, rollout={"prompts_per_step": 2})
    assert len(rows) == 4 and (tmp_path / "log").read_text() == "()" * 4
