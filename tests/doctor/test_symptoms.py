"""Each detector on made-up curves. test_failures.py has real runs."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from moerl.config.loading import load_recipe
from moerl.doctor.diagnosis import Alarms, diagnose, fatal_finding
from moerl.doctor.findings import next_command
from moerl.doctor.history import History
from tests.support.histories import NOTHING, STEADY, SYMPTOMS, add_records, later, made_up_run
from tests.support.jobs import ROOT


def findings_of(run):
    return diagnose(History.read(run.path))


# These raise no alarm while a run goes on, and have tests of their own.
NOTES = ("low entropy", "never clips", "unproven gain", "gain from format")


@pytest.mark.parametrize("symptom", SYMPTOMS)
def test_each_symptom_is_the_only_alarm_and_comes_with_a_command_that_loads(tmp_path, symptom):
    changes, onset, settings = SYMPTOMS[symptom]
    run = made_up_run(tmp_path / "my run", changes, onset, settings=settings)
    add_records(run, 60, "so 7")
    for step in (20, 30, 40):
        run.checkpoint(step).mkdir(parents=True)
    history = History.read(run.path)
    alarms = [finding for finding in diagnose(history) if finding.is_alarm]
    assert [alarm.symptom for alarm in alarms] == [symptom], "its curves must raise this alarm, and no other"
    (alarm,) = alarms
    assert "nan" not in alarm.evidence
    if symptom not in ("policy drift", "falling evaluation"):  # which begin after the best of several noisy scores
        assert (alarm.onset_step, alarm.checkpoint_step) == (onset, 30 if onset > 30 else None)
    assert fatal_finding(history) == (alarm if alarm.severity == "fatal" else None)
    assert (alarm.severity == "fatal") == (symptom in list(SYMPTOMS)[:2] or changes.get("reward/mean") == 0)
    overrides = [word for word in shlex.split(next_command(alarm, history)) if "=" in word]
    assert load_recipe(str(run.config), overrides)


def test_the_manual_has_a_section_for_exactly_the_symptoms():
    headings = re.findall(r"^### (.+)", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    tested = {*map(str.lower, SYMPTOMS), *NOTES}
    assert set(map(str.lower, headings)) == tested, "each needs a section, and curves in tests/support/histories.py"


@pytest.mark.parametrize("scale", [0.05, 1, 8])
def test_a_steady_run_raises_nothing_at_any_step_wherever_its_entropy_and_load_began(tmp_path, scale):
    start = {"policy/sampled_entropy": 0.5 * scale, "router/load_entropy": 0.5, "router/cold_experts": 0.4}
    history = History.read(made_up_run(tmp_path, start, onset=1, steps=100, seed=int(scale)).path)
    alarms = Alarms(History(history.run, history.recipe, []))
    assert not [finding for row in history.rows for finding in alarms.after(row)]


def test_low_entropy_is_no_alarm_while_the_evaluation_rises(tmp_path):
    (finding,) = findings_of(made_up_run(tmp_path, {"policy/sampled_entropy": 0.04, "eval/test/accuracy": 0.7}))
    assert (finding.symptom, finding.severity) == ("low entropy", "note")


@pytest.mark.parametrize(("rise", "is_hacking"), [(lambda step: 0.5 * (step > 100), False), (lambda _: 0.5, True)])
def test_a_fallen_evaluation_is_hacking_only_if_the_reward_was_up_by_then(tmp_path, rise, is_hacking):
    changes = {"eval/test/accuracy": 0.1, "reward/mean": lambda step: STEADY["reward/mean"] + rise(step)}
    history = History.read(made_up_run(tmp_path, changes, onset=81, steps=119).path)
    rows = [
        row if row["step"] <= 100 else {"step": row["step"], "reward/mean": row["reward/mean"]} for row in history.rows
    ]
    symptoms = [finding.symptom for finding in diagnose(History(history.run, history.recipe, rows))]
    assert ("reward hacking" in symptoms) == is_hacking


def test_the_quiet_start_of_a_reward_does_not_make_its_later_noise_a_rise(tmp_path):
    def reward(step):
        return 0.01 if step < 480 else 0.4 + 0.04 * (-1) ** step + 0.06 * (step > 500)

    changes = {"reward/mean": reward, "eval/test/accuracy": lambda step: {500: 0.5}.get(step, 0.2)}
    symptoms = [finding.symptom for finding in findings_of(made_up_run(tmp_path, changes, onset=0, steps=530))]
    assert "falling evaluation" in symptoms and "reward hacking" not in symptoms


def test_what_has_ended_is_a_note_although_the_health_monitor_warned_at_once(tmp_path):
    history = History.read(made_up_run(tmp_path, {"response/truncated": 0.6}, end=42).path)
    (finding,) = diagnose(history)
    assert (finding.severity, finding.onset_step) == ("note", 31) and "It ended after step" in finding.evidence
    alarms = Alarms(History(history.run, history.recipe, []))
    assert [row["step"] for row in history.rows for _ in alarms.after(row)] == [36]


def test_one_skipped_update_is_not_fatal_and_an_idle_clip_is_a_note(tmp_path):
    changes = {"policy/clip_fraction": 0, "optim/skipped_updates": lambda step: int(step == 9)}
    found = [
        (finding.symptom, finding.severity, finding.onset_step)
        for finding in findings_of(made_up_run(tmp_path, changes, 1))
    ]
    assert found == [("NaN gradient", "warning", 9), ("never clips", "note", 1)]


def test_a_fatal_consequence_takes_its_causes_cure_and_later_symptoms_point_to_that_cause(tmp_path):
    late = {"response/truncated": later(0.9)}
    changes = NOTHING | late | SYMPTOMS["router collapse"][0]
    found = {
        finding.symptom: finding
        for finding in findings_of(made_up_run(tmp_path, changes, settings=["router.freeze_after=null"]))
    }
    assert (found["reward collapse"].severity, found["reward collapse"].overrides) == (
        "fatal",
        ["router.freeze_after=0"],
    )
    assert all("from the router collapse" in found[name].cause for name in ("runaway length", "tied groups"))


def test_failures_of_the_policy_that_begin_together_are_all_alarms(tmp_path):
    changes = NOTHING | {"policy/sampled_entropy": 4, "response/truncated": 0.8, "router/load_entropy": 0.5}
    warnings = {
        finding.symptom for finding in findings_of(made_up_run(tmp_path, changes)) if finding.severity == "warning"
    }
    assert warnings == {"entropy explosion", "runaway length", "router collapse"}


def test_a_fall_that_retiring_explains_is_no_collapse_unless_the_held_out_sets_fall_too(tmp_path):
    retiring = {"reward/mean": 0.05, "reward/correctness": 0.05, "reward/retired_problems": 900}
    for name, changes, is_collapse in (("a", {}, False), ("b", {"eval/test/accuracy": 0.05}, True)):
        symptoms = [finding.symptom for finding in findings_of(made_up_run(tmp_path / name, retiring | changes))]
        assert ("reward collapse" in symptoms) == is_collapse


def test_retiring_is_no_hacking_and_a_set_that_falls_to_nothing_within_its_noise_is_no_excuse(tmp_path):
    harder = {"reward/mean": 0.9, "reward/correctness": 0.2}
    for name, retired in (("a", 900), ("b", 0)):
        run = made_up_run(tmp_path / name, harder | {"reward/retired_problems": retired})
        assert ("reward hacking" in [finding.symptom for finding in findings_of(run)]) == (not retired)
    collapse = {"reward/mean": 0.02, "reward/correctness": 0.02, "reward/retired_problems": 1}
    history = History.read(made_up_run(tmp_path / "c", collapse).path)
    scores = {"eval/test/accuracy_low": 0, "eval/test/accuracy_high": 0.3}
    for row in history.rows[::10]:
        row |= scores | {"eval/test/accuracy": 0.17 * (row["step"] < 31)}
    symptoms = [finding.symptom for finding in diagnose(History(history.run, history.recipe, history.rows))]
    assert "reward collapse" in symptoms and "falling evaluation" not in symptoms


def test_a_collapse_names_the_layers(tmp_path):
    run = made_up_run(tmp_path, SYMPTOMS["router collapse"][0])
    run.router_statistics(1).parent.mkdir()
    np.savez(run.router_statistics(1), load_entropy=[0.9, 0.3, 0.9, 0.9])
    np.savez(run.router_statistics(60), load_entropy=[0.8, 0.3, 0.4, 0.7])
    assert findings_of(run)[0].layers == [2, 3, 0]
    run.manifest.write_text('{"format_version": 1, "dense_layers": 1}')
    assert findings_of(run)[0].layers == [3, 4, 1]


def test_any_metric_may_be_missing_or_null(tmp_path):
    rng = np.random.default_rng(0)
    for symptom, (changes, onset, settings) in SYMPTOMS.items():
        history = History.read(made_up_run(tmp_path / symptom, changes, onset, settings=settings).path)
        for _ in range(8):
            gone, length = set(rng.choice(list(STEADY), 8)), rng.integers(62)
            rows = [
                {k: None if k != "step" and rng.random() < 0.05 else row[k] for k in row.keys() - gone}
                for row in history.rows
            ]
            assert all(
                finding.onset_step < length for finding in diagnose(History(history.run, history.recipe, rows[:length]))
            )


def test_the_command_reads_a_live_run_without_torch_and_keeps_control_codes_off_the_terminal(tmp_path):
    run = made_up_run(tmp_path, SYMPTOMS["runaway length"][0])
    add_records(run, 60, "\x1b[2J again")
    with run.metrics.open("a") as stream:
        stream.write('{"step": 61, "rew')
    script = "import sys; sys.modules['torch'] = None; from moerl.cli import main; main()"
    process = subprocess.run([sys.executable, "-c", script, "doctor", tmp_path], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "WARNING: runaway length, from step 31" in process.stdout and "'\\x1b[2J again'" in process.stdout


def test_bad_input_is_named(moerl, tmp_path):
    assert "is not a run" in moerl("doctor", tmp_path)[2]
    run = made_up_run(tmp_path)
    run.config.unlink()
    status, output, error = moerl("doctor", tmp_path, "--json")
    assert (status, json.loads(output)) == (0, []) and "as if it had the default settings" in error
    run.metrics.write_text('{"step": 1, "reward/mean": "0.5"}\n')
    assert "has no metrics with numbers" in moerl("doctor", tmp_path)[2]
    run.metrics.write_text('{"step": 1}\n{"ste\n')
    status, _, error = moerl("doctor", tmp_path)
    assert status == 2 and "metrics.jsonl:2 is damaged" in error
