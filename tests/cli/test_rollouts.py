"""`moerl rollouts`, on made-up runs."""

import json
import os
import pty
import re
import subprocess
import sys
import tracemalloc
from contextlib import suppress

import pytest

from moerl.analysis.responses import parts_of
from moerl.data.replies import opening_in, reasoning_and_content, with_opening
from moerl.runs import files
from tests.support.evaluations import write_evaluation
from tests.support.histories import episode_rows, long_episode, made_up_run

COMMAND = [sys.executable, "-c", "import sys; sys.modules['torch'] = None; from moerl.cli import main; main()"]
CODES = "\x1b[2J\x1b]0;title\x07\r\x08\x9b\u202e\ud800"
RESPONSES = [
    {"response": "It is \\boxed{7}.", "correctness": 1, "reward": 1.5},
    {"response": "Wait, wait", "correctness": 0, "reward": -1, "finish": "length"},
    {"response": "No idea (a+b)", "correctness": 0, "reward": 0.5, "extracted": False},
    {"response": "Half", "correctness": 0.5, "reward": 0.5},
    {"response": "Slow", "correctness": None, "reward": None, "fault": "timed out", "advantage": float("nan")},
]


def rows_of_step(step):
    plain = {"answer": "7", "finish": "stop", "response_ids": [5, 6, 7], "prompt_ids": [1], "advantage": 0.0}
    return [
        {"problem_id": f"train.jsonl:{problem}", "prompt": f"Question {problem}?", "group": problem} | plain | response
        for problem in (step, 10 + step)
        for response in RESPONSES
    ]


@pytest.fixture
def run(tmp_path):
    run = made_up_run(tmp_path / "my run", steps=3, settings=["train.steps=5"])
    for step in (1, 2, 3):
        files.write_jsonl(run.rollouts(step), rows_of_step(step))
    write_evaluation(run.evaluation("held", 0), [0, 1, 0])
    return run


@pytest.mark.parametrize(
    ("options", "steps", "problems", "responses"),
    [
        ("", [3], [3, 13], range(5)),
        ("--step 1", [1], [1, 11], range(5)),
        ("--step 2- --grade right", [2, 3], [2, 12, 3, 13], [0]),
        ("--step 1-2 --grade partial --grade fault", [1, 2], [1, 11, 2, 12], [3, 4]),
        ("--grade wrong --min-reward 0", [3], [3, 13], [2]),
        ("--max-reward -0.5", [3], [3, 13], [1]),
        ("--grade cut-off", [3], [3, 13], [1]),
        ("--grade unreadable", [3], [3, 13], [2]),
        ("--problem train.jsonl:1", [1], [1], range(5)),
        ("--problem *:1? --problem train.jsonl:2 --text (A+B)", [1, 2, 3], [11, 2, 12, 13], [2]),
        ("--text \\boxed{7} --step last", [3], [3, 13], [0]),
        ("--text ^(wait|timed) --regex --prompt n.2\\?", [2], [2], [1, 4]),
        ("--step all --limit 3", [1], [1], range(3)),
        ("--text question", [], [], []),
    ],
)
def test_each_filter_keeps_what_it_says(moerl, run, options, steps, problems, responses):
    status, output, _ = moerl("rollouts", run.path, "--json", *options.split())
    rows = list(map(json.loads, output.splitlines()))
    expected = [(f"train.jsonl:{problem}", RESPONSES[n]["response"]) for problem in problems for n in responses]
    assert status == 0 and [(row["problem_id"], row["response"]) for row in rows] == expected
    assert sorted({row["step"] for row in rows}) == steps
    assert all(row["tokens"] == 3 and "response_ids" not in row for row in rows)


def test_it_reads_evaluations_and_files_too(moerl, run, tmp_path):
    status, output, summary = moerl("rollouts", run.path, "--set", "held", "--grade", "right", "--brief")
    assert (status, output) == (0, "step 0  test.jsonl:1  right  correctness 1  | x\n")
    assert summary == "1 of 3 responses in step 0.\n"
    folder = tmp_path / "base/evaluations/1"
    files.write_json(folder / "manifest.json", {"format_version": 1, "task": "eval"})
    saved = write_evaluation(folder / "eval/test/step_000000.jsonl", [1, 1])
    saved.write_text("\ufeff" + saved.read_text().strip().replace("\n", "\r\n\r\n"))  # as an editor on Windows may
    for path in (folder, tmp_path / "base", saved):
        assert moerl("rollouts", path, "--text=x")[1].count("  right  ") == 2


def test_turns_and_calls_are_apart_and_control_codes_are_spelt_out(moerl, run):
    forged = f"{CODES}\nstep 9  forged  right"
    episode = episode_rows(1, problem_id=f"a{forged}", prompt=forged, answer=forged)[0] | long_episode(4, 20, forged)
    files.write_jsonl(run.rollouts(3), [episode | {"auxiliary": {forged: 1}}])
    output = moerl("rollouts", run.path)[1]
    turns = [f"turn {n}: reasoning, turn {n}: reply, turn {n}: call run_python, tool" for n in (1, 2, 3)]
    assert ", ".join(re.findall(r"(?m)^  (\S.*)", output)) == f"prompt, {', '.join(turns)}, turn 4: reply, gold answer"
    assert "code:\n      rows = load(2)\n      for row in rows:\n          print(row.total)\n    timeout: 5\n" in output
    assert len(re.findall(r"(?m)^\S", output)) == 1 and output.count(ascii(CODES)[1:-1]) == 7
    for options in ([], ["--brief", "--text=title"], ["--json"]):
        assert moerl("rollouts", run.path, *options)[1].replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("prompt", "response", "finish", "expected"),
    [
        ("Q", "<think>a</think>b</think>7", "stop", [("reasoning", "<think>a</think>b</think>"), ("text", "7")]),
        ("Q", "<think>a</think>7<think>no", "stop", [("reasoning", "<think>a</think>7<think>no")]),
        ("Q<think>\n", "a</think>7", "length", [("reasoning", "a</think>"), ("text", "7")]),
        ("Q<think>\n", "perhaps 7", "length", [("reasoning", "perhaps 7")]),
        ("Q", "perhaps 7", "length", [("text", "perhaps 7")]),
        ("Q", "", "stop", [("text", "")]),
    ],
)
def test_what_is_shown_as_the_reply_is_what_the_rewards_read(prompt, response, finish, expected):
    parts = parts_of({"prompt": prompt, "response": response, "finish": finish})
    assert [(part.kind, part.text) for part in parts] == expected
    read = reasoning_and_content(with_opening(opening_in(prompt), response))[1]
    assert "".join(part.text for part in parts if part.kind == "text") == read


def test_following_shows_each_step_once_and_again_after_a_rewind_and_ends_with_the_run(moerl, run, monkeypatch):
    def take(step):
        files.write_jsonl(run.rollouts(step), rows_of_step(step))
        run.append_metrics(step, {})

    events = [
        lambda: files.write_jsonl(run.rollouts(3), rows_of_step(3)),  # the trainer amends it
        lambda: files.partial_path(run.rollouts(4)).write_text('{"problem_id'),
        lambda: take(4),
        lambda: run.rewind(1),
        lambda: [take(2), take(3), run.rotate_records(2)],
        lambda: [take(4), take(5)],
    ]
    monkeypatch.setattr("moerl.cli.rollouts._wait", lambda: events.pop(0)())
    status, output, _ = moerl("rollouts", run.path, "--follow", "--brief", "--limit=1")
    assert (status, re.findall(r"(?m)^step (\d)", output), events) == (0, list("342345"), [])


def test_it_holds_one_response_at_a_time(moerl, run):
    files.write_jsonl(run.rollouts(3), [episode_rows(1)[0] | long_episode(4, 5000)] * 200)
    moerl("rollouts", run.path, "--step=1")  # for its imports
    tracemalloc.start()
    summary = moerl("rollouts", run.path, "--text=absent")[2]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert summary.startswith("0 of 220 responses in 3 steps") and peak < run.rollouts(3).stat().st_size / 5


@pytest.mark.integration
@pytest.mark.parametrize("options", [[], ["--follow", "--limit=1", "--brief"]])
def test_it_ends_quietly_once_its_reader_has_seen_enough(run, options):
    files.write_jsonl(run.rollouts(3), [episode_rows(1)[0] | long_episode(4, 5000)] * 50)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "rollouts", run.path, *options], **pipes) as process:
        assert process.stdout.readline().startswith(b"step 3")
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (0, b"")


@pytest.mark.integration
def test_a_terminal_gets_twenty_responses_with_their_matches_marked(run):
    files.write_jsonl(run.rollouts(1), [row | {"response": f"思考 wait{CODES}"} for row in rows_of_step(1) * 3])
    terminal, end = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "", "PYTHONIOENCODING": "ascii"}
    process = subprocess.Popen([*COMMAND, "rollouts", run.path, "--text=WAIT"], stdout=end, stderr=end, env=environment)
    os.close(end)
    shown = b""
    with os.fdopen(terminal, "rb", buffering=0) as stream, suppress(OSError):  # that is how a terminal ends
        while more := stream.read(2**16):
            shown += more
    assert process.wait() == 0 and shown.count(b"\\u601d\\u8003 \x1b[7mwait\x1b[0m\\x1b[2J") == 20
    assert b"Stopped at 20" in shown


def test_bad_input_is_named(moerl, run, tmp_path):
    (tmp_path / "cut.jsonl").write_text('{"problem_id": "a", "resp\n')
    for arguments, message in (
        ([tmp_path], "is not a run"),
        ([tmp_path / "absent"], "is not a run"),
        ([tmp_path / "cut.jsonl"], "cut.jsonl:1 is damaged"),
        ([run.metrics], "metrics.jsonl:1 is not a response"),
        ([run.rollouts(1), "--follow"], "this is a file"),
        ([run.path, "--step=9"], "no rollouts of step 9. It has 3 steps from 1 to 3"),
        ([run.path, "--step=3-1"], "a range such as 10-20"),
        ([run.path, "--set=other"], "has no set 'other'"),
        ([run.path, "--text=(", "--regex"], "is not a regular expression"),
        ([run.path, "--regex"], "give one of those"),
        ([run.path, "--brief", "--json"], "not both"),
        ([made_up_run(tmp_path / "new", steps=0).path], "no rollouts yet"),
    ):
        status, _, error = moerl("rollouts", *arguments)
        assert status == 2 and message in error, arguments
