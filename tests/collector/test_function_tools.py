"""Function tools through Qwen3's real template, given a sampler that says exactly what a test wants."""

import json

import pytest
from transformers.utils import get_json_schema

from moerl.config.user_code import import_function
from moerl.environments.function_tools import FunctionTool
from moerl.errors import InputError
from moerl.runs.directory import Progress
from tests.support.scripted import Conversing, rows_of
from tests.support.templates import save_model

TOOLS = '''
import asyncio, functools, os, pathlib, time
from typing import Annotated, Literal

HERE = pathlib.Path(__file__).parent

def divide(top: float, bottom: float = 1.0, rounding: Literal["up", "none"] = "none") -> float:
    """Divide two numbers.

    Args:
        top: The dividend.
        bottom: The divisor.
        rounding: How to round.
    """
    return top / bottom

async def describe(schema: str):
    return {"schema": schema, "é": [1, None]}

def _arrive():
    with (HERE / "arrivals").open("a") as stream:
        stream.write(".")

def _all_there(count):
    return (HERE / "arrivals").stat().st_size >= count

def meet(count: int):
    _arrive()
    while not _all_there(count):
        time.sleep(0.5)

async def meet_async(count: int):
    _arrive()
    while not _all_there(count):
        await asyncio.sleep(0.2)

def crash():
    os._exit(3)

def leave():
    raise SystemExit(2)

def binary():
    return b"\\xff"

def weather(city: Annotated[str, "The city."]): ...
halve = functools.partial(divide, bottom=2)

def variadic(*numbers): ...
def opaque(path: os.PathLike | asyncio.Lock): ...
'''


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    return lambda *names: [f"{tmp_path}/tools.py:{name}" for name in names]


@pytest.fixture
def play(collector, tools, tmp_path):
    tokenizer = save_model(tmp_path / "model", "qwen3_instruct_2507")

    def run(names, *scripts, environment=None, **sections):
        engine = Conversing(*([tokenizer.encode(turn + "<|im_end|>") for turn in script] for script in scripts))
        environment = {"tools": tools(*names)} | (environment or {})
        playing = collector(engine, 4000, tokenizer=tmp_path / "model", environment=environment, **sections)
        return playing.collect(Progress()), rows_of(tmp_path), engine

    run.tokenizer = tokenizer
    return run


def outputs(row):
    return [message["content"] for message in row["messages"] if message["role"] == "tool"]


def test_a_schema_says_what_transformers_reads_from_the_function(tools):
    (label,) = tools("divide")
    ours, theirs = FunctionTool(label).schema["function"], get_json_schema(import_function("", label))["function"]
    assert [each.pop("default", None) for each in ours["parameters"]["properties"].values()] == [None, 1.0, "none"]
    assert ours == {key: theirs[key] for key in ("name", "description", "parameters")}


def test_an_annotation_may_describe_a_parameter(tools):
    properties = FunctionTool(*tools("weather")).schema["function"]["parameters"]["properties"]
    assert properties == {"city": {"type": "string", "description": "The city."}}


def test_an_exit_or_a_result_that_is_no_json_is_the_tools_error(play):
    _, rows, _ = play(["leave", "binary"], [call("leave"), "12"], [call("binary"), "7"])
    assert [outputs(row)[0].split(":")[1] for row in rows[:2]] == [" SystemExit", " UnicodeDecodeError"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("variadic", "only named arguments"), ("opaque", "a type that JSON"), ("halve", "is not a function")],
)
def test_a_function_that_the_model_could_not_call_is_refused(tools, name, message):
    with pytest.raises(InputError, match=message):
        FunctionTool(*tools(name))


def test_parallel_calls_are_answered_as_the_template_would_show_them(play, tools):
    calls = [
        {"name": "divide", "arguments": {"top": 24, "bottom": 2}},
        {"name": "describe", "arguments": {"schema": "a"}},
    ]
    reply = "\n".join(call(each["name"], **each["arguments"]) for each in calls)
    rollouts, rows, _ = play(["divide", "describe"], [reply, "12"], ["7"])
    conversation = [
        {"role": "user", "content": "6+6"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "12.0"},
        {"role": "tool", "content": '{"schema": "a", "é": [1, null]}'},
        {"role": "assistant", "content": "12"},
    ]
    schemas = [FunctionTool(label).schema for label in tools("divide", "describe")]
    expected = play.tokenizer.apply_chat_template(conversation, tools=schemas, tokenize=False)
    first = rollouts.groups[0][0]
    assert play.tokenizer.decode(first.prompt_ids + first.response_ids) == expected.rstrip()
    assert (first.reward, rows[0]["tool_calls"], rows[0]["malformed_calls"], rows[0]["turns"]) == (1, 2, 0, 2)
    assert [each["function"] for each in rows[0]["messages"][0]["tool_calls"]] == calls


def test_what_is_wrong_with_a_call_goes_back_to_the_model(play):
    attempts = ["<tool_call>\n{oops\n</tool_call>", call("multiply"), call("divide", top="x", extra=1)]
    rollouts, rows, _ = play(["divide"], [*attempts, "12"], [call("divide", top=1, bottom=0), "7"])
    unparsed, unknown, invalid = outputs(rows[0])
    assert unparsed.startswith("Error: ") and "no tool named 'multiply'. Use one of: divide" in unknown
    assert "top: Input should be a valid number" in invalid and "extra: Extra inputs" in invalid
    assert outputs(rows[1]) == ["Error: ZeroDivisionError: float division by zero"]
    expected = {"response/malformed_calls": 1.5, "response/tool_errors": 0.5, "reward/faults": 0, "reward/mean": 0.5}
    assert rollouts.metrics.items() >= expected.items()


@pytest.mark.parametrize("name", ["meet", "meet_async"])
def test_256_calls_are_in_flight_at_once(play, name):
    scripts = [[call(name, count=256), "12"]] * 8
    rollouts, _, _ = play(
        [name], *scripts, rollout={"prompts_per_step": 32}, reward={"correctness": "exact", "timeout": 120}
    )
    assert rollouts.metrics.items() >= {"reward/faults": 0, "reward/mean": 1, "response/turns": 2}.items()


def test_a_tool_that_ends_its_process_costs_only_its_own_episode(play):
    scripts = [call("crash")], [call("divide", top=12), "12"], [call("divide", top=7), "7"]
    reward = {"correctness": "exact", "max_fault_rate": 0.5}
    _, rows, _ = play(
        ["divide", "crash"], *scripts, reward=reward, rollout={"prompts_per_step": 2}, train={"updates_per_step": 1}
    )
    assert [(row["reward"], row["advantage"] > 0) for row in rows] == [(None, False), (1, True), (0, False)] * 2
    assert "environment.tools failed on p:1: its process ended with status 3" in rows[0]["fault"]


def test_each_route_is_sent_once_in_64_turns(play):
    script = [call("divide", top=1)]
    settings = {
        "rollout": {"prompts_per_step": 1, "max_new_tokens": 20000},
        "train": {"updates_per_step": 1, "max_tokens_per_microbatch": 30000},
    }
    rollouts, rows, engine = play(["divide"], script, script, environment={"max_turns": 64}, **settings)
    assert [(row["turns"], row["limit"]) for row in rows] == [(64, "turns")] * 2
    assert engine.routes_sent == sum(each.input_length for each in rollouts.groups[0])
