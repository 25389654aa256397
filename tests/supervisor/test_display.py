"""The line that a run shows for each step."""

from moerl.runs.directory import RunDirectory
from moerl.supervisor.display import Display


def test_a_step_shows_length_truncation_and_the_time_left_with_its_evaluations(tmp_path, capsys):
    run = RunDirectory(tmp_path)
    run.logs.mkdir()
    run.append_metrics(0, {"time/eval": 1800})  # before the job was resumed
    shown = {"reward/mean": 0.5, "response/length": 12345.6, "response/truncated": 0.07}
    with Display(run, 0, 100, [], lambda step: step % 50 == 0):
        for step, seconds in ((1, 3600), (2, 600), (3, 1200), (99, 900), (100, 900)):
            run.append_metrics(step, shown | {"time/step": seconds})
    figures = "reward 0.500  length 12,346  truncated 7%"
    assert capsys.readouterr().err.splitlines() == [
        f"step 1  {figures}  3600.0 s  4 d 4 h left",
        f"step 2  {figures}  600.0 s  17 h 20 min left",  # the first step no longer counts
        f"step 3  {figures}  1200.0 s  25 h 15 min left",
        f"step 99  {figures}  900.0 s  45 min left",
        f"step 100  {figures}  900.0 s",
    ]
