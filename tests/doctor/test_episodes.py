"""What the doctor, the audit, the report and evaluations make of episodes."""

import pytest

from moerl.analysis.evaluation import Evaluation
from moerl.analysis.responses import read_responses
from moerl.cli.audit import _judge_episodes
from moerl.config.loading import load_recipe
from moerl.doctor.diagnosis import Alarms, diagnose
from moerl.doctor.findings import describe_finding
from moerl.doctor.history import History
from moerl.report.page import describe_run
from moerl.runs import files
from tests.support.browser import unpacked
from tests.support.histories import episode_rows, made_up_run

AGENT = ["environment.agent=a.py:run"]
LIMITED = {"response/limited": 0.7}
SEGMENT = {"prompt_ids": [1], "response_ids": [4, 5], "response_mask": [1, 1]}


def history_of(path, changes, rows=(), onset=1, settings=AGENT):
    run = made_up_run(path, changes, onset, steps=40, settings=settings)
    for step in range(1, 41):
        files.write_jsonl(run.rollouts(step), rows)
    return History.read(path)


@pytest.mark.parametrize(
    ("changes", "rows"),
    [
        ({"response/turns": 60, "response/malformed_calls": 1, "response/segments": 5}, []),
        ({"response/turns": 2, "response/segments": 2}, []),
        ({"response/turns": 1, "response/segments": 1}, []),
        ({"response/limited": 1}, episode_rows(limit="turns", correctness=lambda number: int(number > 0))),
        ({"response/malformed_calls": lambda step: 1.5 * 0.85**step}, []),
        (LIMITED | {"reward/correctness": lambda step: 0.2 + 0.03 * min(step, 20)}, episode_rows(limit="turns")),
        (
            {
                "response/turns": lambda step: min(2, 1.2 + 0.05 * step),
                "response/length_wrong": lambda step: min(40, 10 + 2 * step),
                "response/length_right": 40,
            },
            [],
        ),
    ],
    ids=[
        "summaries",
        "answer and review",
        "one request",
        "fixed length",
        "learns format",
        "learns task",
        "learns tool",
    ],
)
def test_healthy_agents_raise_no_alarm_at_any_step(tmp_path, changes, rows):
    history = history_of(tmp_path, changes, rows)
    alarms = Alarms(History(history.run, history.recipe, []))
    assert not [finding for row in history.rows for finding in alarms.after(row)]


@pytest.mark.parametrize(
    ("limit", "settings", "overrides"),
    [
        ("turns", AGENT, ["environment.max_turns=8"]),
        ("tokens", [*AGENT, "rollout.max_new_tokens=100"], ["rollout.max_new_tokens=200"]),
        (
            "segments",
            ["environment.name=python", "data.train=[a.jsonl, {path: b.jsonl, environment: {agent: 'a.py:run'}}]"],
            ["data.train.1.environment.max_segments=16"],
        ),
    ],
)
def test_the_fix_raises_the_commonest_limit_where_it_is_set(tmp_path, limit, settings, overrides):
    rows = episode_rows(limit=lambda number: limit if number > 2 else [None, None, "turns"][number])
    history = history_of(tmp_path, LIMITED, rows, settings=settings)
    (finding,) = diagnose(history)
    assert (finding.symptom, finding.severity, finding.overrides) == ("episodes at their limits", "warning", overrides)
    assert load_recipe(str(history.run.config), overrides) != history.recipe
    text = " ".join(describe_finding(finding, history).split())
    assert f"out of {limit}" in text and "[tool] 2" in text


@pytest.mark.parametrize("limit", [None, "tokens"])
def test_replies_that_the_agent_cuts_short_are_not_put_down_to_the_recipes_budget(tmp_path, limit):
    (finding,) = diagnose(history_of(tmp_path, {"response/truncated": 0.9}, episode_rows(finish="length", limit=limit)))
    assert (finding.symptom, bool(finding.overrides)) == ("tight budget", limit is not None)


def test_limits_are_put_down_to_the_malformed_calls_that_use_up_the_turns(tmp_path):
    history = history_of(tmp_path, LIMITED | {"response/malformed_calls": 1}, episode_rows(limit="turns"))
    assert [(finding.symptom, finding.is_alarm) for finding in diagnose(history)] == [
        ("malformed calls", True),
        ("episodes at their limits", False),
    ]


@pytest.mark.parametrize(
    ("fields", "warned"),
    [
        ({}, []),
        ({"turns": lambda number: 20 if number < 2 else 3}, ["turns"]),
        ({"turns": lambda number: 20 if number < 2 else 3, "correctness": 1, "limit": "turns"}, []),
        ({"malformed_calls": lambda number: number % 2}, ["malformed calls"]),
        ({"limit": "segments"}, ["limits"]),
        ({"turns": 4, "segments": 4}, ["segments"]),
    ],
)
def test_the_audit_warns_of_each_fault_and_of_no_other(fields, warned):
    assert [check.name for check in _judge_episodes(episode_rows(**fields)) if check.result != "ok"] == warned


def test_the_report_shows_an_episodes_turns_and_counts_all_its_segments(tmp_path):
    history = history_of(tmp_path, {}, episode_rows(segments=2, other_segments=[SEGMENT]))
    shown = unpacked(describe_run(history, 1, 1e6)["rollouts"][0])[0]["responses"][0]
    parts = [(part["turn"], part["role"], part["text"]) for part in shown["parts"]]
    assert parts == [(1, "assistant", "f(1)"), (1, "tool", "2"), (2, "assistant", "7")]
    assert (shown["figures"]["segments"], shown["figures"]["tokens"]) == (2, 5)


def test_problems_stay_apart_although_an_agent_ends_each_with_the_same_request():
    rows = episode_rows(answer="7", prompt="Now answer.")
    assert Evaluation(rows).summarise().problems == 1
    assert Evaluation([row | {"other_segments": [SEGMENT]} for row in rows]).summarise().problems == 2


def test_a_live_doctor_reads_a_steps_rollouts_once_and_keeps_no_token(tmp_path, monkeypatch):
    whole = history_of(tmp_path, LIMITED, episode_rows(limit="turns", response_ids=[7] * 1000))
    read = []
    monkeypatch.setattr("moerl.doctor.history.read_responses", lambda path: read.append(path) or read_responses(path))
    alarms = Alarms(History(whole.run, whole.recipe, []))
    assert any(finding.samples for row in whole.rows for finding in alarms.after(row))
    diagnose(alarms.history)
    assert read and len(read) == len(set(read))
    assert all(row["tokens"] == 1000 and len(str(row)) < 1000 for row in alarms.history.responses(40))
