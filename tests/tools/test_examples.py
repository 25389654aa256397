"""The files of examples/, each under its recipe's environment and with a sampler that says what a test wants."""

import importlib.util
import socket
import subprocess
import sys
import time

import pytest

from moerl.config.loading import load_recipe
from moerl.data.generated import lookup
from moerl.data.rendering import load_tokenizer
from moerl.isolation.pool import WorkerPool
from moerl.models.sources import write_tiny_moe
from moerl.runs.directory import Progress
from moerl.supervisor.processes import free_ports
from tests.support.jobs import ROOT
from tests.support.scripted import Conversing, make_collector, rows_of


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"{package} is not installed")


def call(name, **arguments):
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{pairs}</tool_call>"


def outputs(row):
    return [message["content"] for message in row["messages"] if message["role"] != "assistant"]


@pytest.fixture
def play(tiny_model, tmp_path, monkeypatch):
    """Plays one group, whose answer is 12, with a script of replies for each member. Returns its rows."""
    monkeypatch.chdir(ROOT)
    write_tiny_moe(tmp_path / "chat", is_chat=True)
    tokenizer = load_tokenizer(tmp_path / "chat")

    def run(example, *scripts):
        environment = load_recipe(f"examples/{example}.yaml", []).environment.model_dump(exclude_defaults=True)
        engine = Conversing(*([tokenizer.encode(f"{turn}<eos>") for turn in script] for script in scripts))
        sections = {"environment": environment, "rollout": {"prompts_per_step": 1}, "train": {"updates_per_step": 1}}
        with WorkerPool(1, seconds=60) as pool:  # its worker must start in this folder
            collector = make_collector(tiny_model(), tmp_path, pool, engine, 200, "6+6", tmp_path / "chat", **sections)
            collector.collect(Progress())
        rows = rows_of(tmp_path)
        assert all(row["segments"] == 1 and "fault" not in row for row in rows)
        return rows

    return run


def test_the_async_and_the_plain_function_tool_both_answer(play):
    both, guess = play("function_tools", [call("lookup", key=1234) + call("add", a=5, b=7), "12"], ["7"])
    assert (outputs(both), both["reward"], guess["reward"]) == ([lookup(1234), "12"], 1, 0)


@needs("agents")
def test_the_agents_sdk_runs_the_tool_and_the_models_mistakes_are_no_faults(play):
    right, unknown, endless, mistyped, silent = play(
        "agents_sdk",
        [call("lookup", key=1234), "12"],
        [call("find", key=1)],
        [call("lookup", key=1)],
        [call("lookup", key="x"), "7"],
        [""],
    )
    assert (outputs(right), right["reward"], endless["limit"]) == ([lookup(1234)], 1, "turns")
    assert [row["reward"] for row in (unknown, endless, mistyped, silent)] == [0] * 4


@pytest.fixture
def game(monkeypatch):
    (port,) = free_ports(1)
    monkeypatch.setenv("GAME_URL", f"http://127.0.0.1:{port}")
    with subprocess.Popen([sys.executable, ROOT / "examples/openenv_server.py", f"--port={port}"]) as server:
        try:
            while not is_listening(port):
                assert server.poll() is None
                time.sleep(0.2)
            yield
        finally:
            server.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@needs("openenv")
def test_a_group_plays_one_openenv_game_over_separate_connections_and_gets_its_rewards(play, game):
    *rows, illegal = play("openenv", *([str(guess)] for guess in range(1, 8)), ["<tool_call>"])
    (secret,) = [guess for guess, row in enumerate(rows, 1) if row["reward"] == 1]
    hints = [["Higher."] * 2] * (secret - 1) + [[]] + [["Lower."] * 2] * (7 - secret)
    assert list(map(outputs, rows)) == hints
    assert (outputs(illegal), illegal["reward"]) == (["From 1 to 7."] * 2, 0)
