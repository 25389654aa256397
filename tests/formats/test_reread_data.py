"""`v1_reread/` holds two runs of the first release on files that are now read differently. Never regenerate it.

Each took two steps from `v1/base`, with promotion gates. `columns` left `context` and `Body` out of its prompts.
`answers` ignored a `system` column, took a heading for a gold answer, skipped a held-out row that `math` could not
parse, and has a backspace in its system prompt. Their logs and exports are left out, and the path of their base is
made relative.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import moerl as api
from moerl.supervisor.main import Supervisor
from moerl.tasks.rl import train

HERE = Path(__file__).parent


@pytest.fixture
def resume_as_told(moerl, tmp_path, monkeypatch, ranks):
    """Takes the last way out that each refusal offers, until the run goes on. Returns it, and those overrides."""
    shutil.copytree(HERE / "v1_reread", tmp_path / "runs")
    shutil.copytree(HERE / "v1/base", tmp_path / "runs/base")
    shutil.copy(HERE / "v1/reward.py", tmp_path / "runs")
    monkeypatch.chdir(tmp_path / "runs")
    monkeypatch.setattr(Supervisor, "run_trainer", lambda self: ranks(1).run(train, self.job))

    def resume(name):
        overrides = []
        for _ in range(4):
            status, _, error = moerl("train", f"{name}/config.yaml", "train.steps=3", *overrides)
            if status != 2:
                break
            advice = re.split("To leave out|go on without promotion:|or go on with", error)[-1]
            printed = re.findall(r"""'checkpoint[^']*'|[\w.]+="[^"]*"|promotion\.\w+=\w+""", advice)
            overrides += shlex.split(" ".join(printed))
        assert status == 0, error
        return api.read_run(name), overrides

    return resume


def test_a_run_goes_on_without_the_columns_that_it_never_saw_and_keeps_its_gates(resume_as_told):
    before = api.read_run("columns").manifest()
    run, overrides = resume_as_told("columns")
    assert {"data.train.prompt_template={question}", "data.eval.held.prompt_template={question}"} <= set(overrides)
    assert run.manifest()["hashes"]["data"] == before["hashes"]["data"]
    assert run.rollouts(3)[0]["prompt"] == run.rollouts(2)[0]["prompt"] and (run.path / "promotion.json").exists()


def test_a_run_whose_held_out_rows_are_read_differently_goes_on_without_a_verdict(resume_as_told, moerl):
    run, overrides = resume_as_told("answers")
    assert "promotion.validation=null" in overrides and "data" in run.manifest()["changes"][0]["contents"]
    assert "Add." in run.rollouts(3)[0]["prompt"] and "Add." not in run.rollouts(2)[0]["prompt"]
    assert [summary.problems for summary in run.evaluations("test").values()] == [3, 3, 4]
    assert not (run.path / "promotion.json").exists()
    assert moerl("doctor", run.path)[0] == moerl("report", run.path)[0] == 0
