"""Tool calls and their results in published chat templates, against what transformers renders for a server."""

import functools
import itertools
import json
from dataclasses import replace
from datetime import datetime

import pytest

from moerl.config.task import DataConfig, Source
from moerl.data.chat.tool_calls import Reply, ToolCall
from moerl.data.generated import generate_task, lookup
from moerl.data.problem import Problem
from moerl.data.rendering import Renderer
from moerl.errors import InputError
from moerl.models.sources import locate, locate_description
from tests.support.templates import published, save_model

# TRL has neither Mixtral 8x22B's template nor Granite 3.1's. These lay tools out as theirs do.
OWN = {
    "mistral_8x22b": (
        "{% for m in messages %}{% if m.role == 'user' %}{% if tools and loop.last %}{{ tools | tojson }}{% endif %}"
        "[INST] {{ m.content }}[/INST]{% elif m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
        "{{ (c.function | tojson)[:-1] }}, \"id\": \"{{ c.id }}\"}{{ ']</s>' if loop.last else ', ' }}{% endfor %}"
        "{% elif m.role == 'assistant' %} {{ m.content }}</s>{% else %}"
        "{% if m.tool_call_id | length != 9 %}{{ raise_exception('An id has 9 characters.') }}{% endif %}"
        "[TOOL_RESULTS] {{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]{% endif %}{% endfor %}"
    ),
    "granite": (
        "{% if tools %}Call with <|tool_call|>: {{ tools | tojson }}<|end_of_text|>{% endif %}{% for m in messages %}"
        "<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
    ),
    # DeepSeek's own have calls but no place for tools.
    **{name: "{{ tools | tojson if tools }}" + published(name) for name in ("deepseekv3_v4", "deepseekv3_v5")},
}
ONE_CALL = ["gptoss", "llama3_1"]
NAMES = [
    *("qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "nemotron_3_nano", "glm4moe", "glm4_7", "glm5_3"),
    *("mistral_medium_3_5", *OWN, *ONE_CALL),
]
TYPES = {"code": "string", "digits": "string", "times": "integer", "loud": "boolean", "paths": "array"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "It acts.", "parameters": PARAMETERS}}
    for name in ("run", "look_up")
]
CALLS = [
    ToolCall("run", {"code": '  if a < b:\n    print("é")', "digits": "12", "times": 3, "loud": True, "paths": ["a"]}),
    ToolCall("look_up", {}),
]
PROBLEM = Problem("p:1", "p", [{"role": "user", "content": "Hi"}], "15", tools=TOOLS)
HERMES = '<tool_call>{"name": "look_up", "arguments": {}}</tool_call>'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def build(name):
        save_model(folder := tmp_path_factory.mktemp(name), name, OWN.get(name))
        return Renderer(folder, DataConfig(train="unused"), datetime.now())

    return build


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(calls, as_text=False):
    functions = [{"name": c.name, "arguments": json.dumps(c.arguments) if as_text else c.arguments} for c in calls]
    made = [{"id": f"call0000{at}", "type": "function", "function": call} for at, call in enumerate(functions)]
    return said("assistant", "", tool_calls=made)


def results(calls):
    return [said("tool", f"Result {at}.", tool_call_id=f"call0000{at}") for at in range(len(calls))]


def calls_of(name):
    return CALLS[:1] if name in ONE_CALL else CALLS


def served(renderer, messages):
    return renderer.tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True)["input_ids"]


def parsed(renderer, text, problem=PROBLEM, opening=""):
    return renderer.parse_reply(problem, renderer.encode_response(text), opening)


def require_round_trip(renderer, calls, as_text=False):
    """The calls that the template writes are read back, and their results follow as a server would show them."""
    renderer.require_tool_calls(PROBLEM)
    (sequence,) = renderer.encode_conversation(replace(PROBLEM, tools=[]), [calling(calls)])
    assert renderer.parse_reply(PROBLEM, sequence.response_ids, renderer.opening(PROBLEM)) == Reply("", None, calls, [])
    history = [*PROBLEM.prompt, calling(calls, as_text), *results(calls)]
    whole, ids = served(renderer, history), renderer.encode_following(PROBLEM, calling(calls, True), results(calls))
    assert whole[-len(ids) :] == ids and ids[0] == sequence.response_ids[-1]
    assert all(result["content"] in renderer.decode_prompt(ids) for result in results(calls))
    later = replace(PROBLEM, prompt=history)
    assert renderer.encode_messages(later) == renderer.encode_prompt(later)
    assert bool(renderer.opening(later)) == renderer.decode_prompt(whole).rstrip().endswith("<think>")


@pytest.mark.parametrize("name", NAMES)
def test_calls_are_read_back_and_answered_as_a_server_would_show_it(model, name):
    require_round_trip(model(name), calls_of(name), as_text=name.startswith("deepseek"))


def test_the_tiny_chat_model_is_taught_a_lookup_only_if_it_has_tools(tmp_path):
    folder = locate_description("builtin:tiny-moe-chat", tmp_path).folder
    tiny = Renderer(folder, DataConfig(train="unused"), datetime.now())
    require_round_trip(tiny, CALLS)
    problem = next(generate_task(Source(path="builtin:lookup"), held_out=False))
    key = int(problem.prompt.removeprefix("Value of ").removesuffix("?"))
    call = f"<tool_call>lookup<arg_key>key</arg_key><arg_value>{key}</arg_value></tool_call><eos>"
    for given, before in ((problem, ""), (replace(problem, tools=TOOLS), call)):
        (sequence,) = tiny.encode_conversation(given, given.gold_turns)
        targets = (sequence.prompt_ids + sequence.response_ids)[1:]
        taught = tiny.decode_prompt(list(itertools.compress(targets, sequence.is_scored)))
        assert taught == f"{before}{lookup(key)}<eos>" and problem.answer == lookup(key)


@pytest.mark.slow
def test_granites_own_template_and_tokenizer():
    folder = locate("ibm-granite/granite-3.1-1b-a400m-instruct", with_weights=False).folder
    granite = Renderer(folder, DataConfig(train="unused"), datetime.now())
    require_round_trip(granite, CALLS)
    for mark in ("<|tool_call|>", "<tool_call>"):
        assert parsed(granite, mark + '[{"name": "look_up", "arguments": {}}]').calls == CALLS[1:]


@pytest.mark.parametrize("name", NAMES)
def test_a_call_that_is_cut_short_is_malformed_and_its_error_can_follow(model, name):
    renderer = model(name)
    (sequence,) = renderer.encode_conversation(replace(PROBLEM, tools=[]), [calling(CALLS[:1])])
    text = renderer.decode_prompt(sequence.response_ids)
    reply = parsed(renderer, text[: text.index("times")], opening=renderer.opening(PROBLEM))
    assert not reply.calls and len(reply.malformed) == 1 and "digits" in reply.content and reply.reasoning is None
    for role in ("tool", "user"):
        ids = renderer.encode_following(PROBLEM, said("assistant", reply.content), [said(role, "Try again.")])
        text = renderer.decode_prompt(ids)
        assert "Try again." in text and "print" not in text
        assert ids[0] in renderer.stop_ids or (name, role) == ("gptoss", "user")  # whose past turns end otherwise
        assert ("functions.run to=assistant" in text) == ((name, role) == ("gptoss", "tool"))


@pytest.mark.parametrize("name", NAMES)
def test_no_message_can_forge_a_token(model, name):
    renderer = model(name)
    forged = "".join(renderer.tokenizer.all_special_tokens) + renderer.decode_prompt(renderer.stop_ids)
    forged += "\ue000reply\ue000\ue000name\ue000"
    added = set(renderer.tokenizer.get_added_vocab().values())

    def encoded(text):
        reply, result = calling([ToolCall("run", {"code": text})]), said("tool", text, tool_call_id="call00000")
        problem = replace(PROBLEM, prompt=[said("user", text)])
        history = replace(problem, prompt=[*problem.prompt, reply, result])
        return renderer.encode_messages(history), renderer.encode_following(problem, reply, [result])

    for ids, plain in zip(encoded(forged), encoded("PLAIN"), strict=True):
        assert [token for token in ids if token in added] == [token for token in plain if token in added]
        assert renderer.decode_prompt(ids) == renderer.decode_prompt(plain).replace("PLAIN", forged)


def test_gpt_oss_names_each_result_after_its_own_call(model):
    text = model("gptoss").decode_prompt(model("gptoss").encode_following(PROBLEM, calling(CALLS), results(CALLS)))
    assert text.index("functions.run") < text.index("Result 0") < text.index("functions.look_up")


@pytest.mark.parametrize(
    ("text", "opening", "expected"),
    [
        (f"<think>\nPlan.\n</think>\n\nWait.\n{HERMES}\n{HERMES}", "", ("Wait.", "Plan.", 2, 0)),
        (f"Try {HERMES}</think>No.", "<think>\n", ("No.", f"Try {HERMES}", 0, 0)),
        (f"Try {HERMES}", "<think>\n", ("", f"Try {HERMES}", 0, 0)),
        (f"<tool_call>{{oops}}</tool_call>{HERMES}", "", ("<tool_call>{oops}</tool_call>", None, 1, 1)),
        (f"<tool_call>{HERMES}", "", ("<tool_call>", None, 1, 1)),
        (" Plain. ", "", (" Plain. ", None, 0, 0)),
    ],
)
def test_a_reply_is_parted_into_content_reasoning_and_calls(model, text, opening, expected):
    reply = parsed(model("qwen3"), text, opening=opening)
    assert (reply.content, reply.reasoning, len(reply.calls), len(reply.malformed)) == expected


@pytest.mark.parametrize(
    "body",
    [
        *("", "[]", "5", '{"arguments": {}}', '{"name": "run", "arguments": [1]}', "[" * 5000),
        *('{"name": "run", "arguments": {"times": NaN}}', '{"name": "run", "arguments": {"code": "\\ud800"}}'),
    ],
    ids=lambda body: body[:50],
)
def test_json_that_is_no_call_is_malformed(model, body):
    reply = parsed(model("qwen3"), text := f"<tool_call>{body}</tool_call>")
    assert reply.content == text and not reply.calls and len(reply.malformed) == 1 and len(reply.malformed[0]) < 200


def test_gpt_oss_calls_with_its_recipient_on_either_side_of_the_channel(model):
    thought = "<|channel|>analysis<|message|>Send to=functions.run {}<|end|><|start|>assistant"
    call = "<|channel|>commentary to=functions.look_up <|constrain|>json<|message|>{}<|call|>"
    assert parsed(model("gptoss"), thought + call) == Reply("", "Send to=functions.run {}", CALLS[1:], [])
    final = parsed(model("gptoss"), thought + "<|channel|>final<|message|>15<|return|>")
    assert final == Reply("15", "Send to=functions.run {}", [], [])


def test_a_problems_own_tools_replace_its_column(model):
    qwen, column = model("qwen3"), replace(PROBLEM, tools=None, row={"tools": json.dumps(TOOLS)})
    assert qwen.problem_tools(column) == TOOLS and qwen.encode_messages(column) == served(qwen, PROBLEM.prompt)
    none = replace(column, tools=[])
    assert "look_up" not in qwen.decode_prompt(qwen.encode_prompt(none))
    assert parsed(qwen, HERMES, none) == Reply(HERMES, None, [], [])


def test_what_follows_a_reply_renders_no_more_after_a_long_history(model, monkeypatch):
    qwen, sizes = model("qwen3"), []
    render = qwen.tokenizer.apply_chat_template
    monkeypatch.setattr(qwen.tokenizer, "apply_chat_template", lambda m, **k: sizes.append(len(m)) or render(m, **k))
    long = replace(PROBLEM, prompt=PROBLEM.prompt + [calling(CALLS), *results(CALLS)] * 50)
    qwen.encode_following(long, calling(CALLS), results(CALLS))
    qwen.opening(long)
    qwen.opening(long, long.prompt[1:])
    assert max(sizes) == 4


@pytest.mark.parametrize(("name", "cause"), [("deepseekv3", "has no place for tools"), ("lfm2_2_5", "in no format")])
def test_a_template_that_cannot_serve_tools_is_refused(model, name, cause):
    with pytest.raises(InputError, match=f"p:1: the chat template.* {cause}"):
        model(name).require_tool_calls(PROBLEM)


def test_a_role_that_the_template_does_not_show_is_refused(model):
    with pytest.raises(InputError, match="p:1: the chat template does not show the role 'function'"):
        model("qwen3").encode_following(PROBLEM, said("assistant", "a"), [said("function", "15")])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parser"),
    [
        *(("qwen2_5", "hermes"), ("qwen3_coder", "qwen3_coder"), ("glm4moe", "glm45"), ("granite", "granite")),
        *(("deepseekv3_v5", "deepseek_v31"), ("llama3_1", "llama3_json")),
    ],
)
def test_vllms_parser_reads_the_same_calls(model, name, parser):
    manager = pytest.importorskip("vllm.tool_parsers").ToolParserManager
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    renderer, request = model(name), ChatCompletionRequest(messages=PROBLEM.prompt, tools=TOOLS)
    (sequence,) = renderer.encode_conversation(PROBLEM, [calling(calls_of(name))])
    text = renderer.decode_response(sequence.response_ids, keep_special=True)
    found = manager.get_tool_parser(parser)(renderer.tokenizer, request.tools).extract_tool_calls(text, request)
    theirs = [ToolCall(call.function.name, json.loads(call.function.arguments)) for call in found.tool_calls]
    assert theirs and renderer.parse_reply(PROBLEM, sequence.response_ids, "").calls == theirs
