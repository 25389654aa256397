"""`v1/` holds two runs as the first release wrote them. Never change or regenerate it: users have such folders.

`full` trained every weight on two ranks, with a reference and promotion gates, and `lora` adapters on one. Each took
four steps from `base`. Their logs and TensorBoard files are left out.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import moerl as api
from moerl.supervisor.main import Supervisor
from moerl.tasks.rl import train
from tests.support.jobs import ONE_RANK
from tests.support.models import stored_tensors


@pytest.fixture(params=["full", "lora"])
def run(request, tmp_path, monkeypatch, ranks):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "v1"))
    monkeypatch.setattr(Supervisor, "run_trainer", lambda self: ranks(1).run(train, self.job))
    return api.read_run(request.param)


def test_it_is_read_reported_on_and_converted(moerl, run):
    assert [row["step"] for row in run.metrics()] == [0, 1, 2, 3, 4] and list(run.evaluations("held")) == [0, 2, 4]
    assert len(run.rollouts(4)) == 16 and run.manifest()["format_version"] == 1
    assert moerl("doctor", run.path)[0] == moerl("report", run.path)[0] == 0
    assert "reward/mean" in (run.path / "report.html").read_text()
    status, out, _ = moerl("compare", run.path / "eval/held/step_000000.jsonl", run.path, "--set=held", "--json")
    first, *_, last = (summary.accuracy.value for summary in run.evaluations("held").values())
    assert status == 0 and json.loads(out)["difference"] == pytest.approx(last - first)
    assert json.loads(out)["split"]["unreadable"][0] == 1
    assert len(moerl("rollouts", run.path, "--step=all", "--brief")[1].splitlines()) == 4 * 16
    assert moerl("convert", run.checkpoints()[4], "converted")[0] == 0
    torch.testing.assert_close(stored_tensors(Path("converted")), stored_tensors(run.model()))


def test_it_resumes_on_the_course_that_it_took(moerl, run):
    status, _, error = moerl("train", run.path / "config.yaml", ONE_RANK)
    assert status == 0 and "has finished" in error
    rollouts, weights = run.rollouts(4), stored_tensors(run.model().rename("finished"))
    shutil.rmtree(run.checkpoints()[4])
    status, _, error = moerl("train", run.path / "config.yaml", ONE_RANK)
    assert status == 0, error
    changes = json.loads((run.path / "manifest.json").read_text()).get("changes", [])
    # The files of the built-in rewards count as the reward's code.
    assert all(not change["keys"] and change["contents"] == ["reward_code"] for change in changes)
    assert [row["response_ids"] for row in run.rollouts(4)] == [row["response_ids"] for row in rollouts]
    torch.testing.assert_close(stored_tensors(run.model()), weights, atol=5e-5, rtol=0)  # a step moves them by 1e-3


@pytest.mark.parametrize("run", ["lora"], indirect=True)
def test_its_checkpoint_gives_an_adapter(moerl, run):
    assert moerl("convert", run.checkpoints()[4], "adapter", "--adapter")[0] == 0
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "adapter").merge_and_unload()
    merged = AutoModelForCausalLM.from_pretrained(run.model())
    torch.testing.assert_close(loaded.state_dict(), merged.state_dict(), atol=1e-6, rtol=0)  # a step moves them by 1e-3
    assert f"| `held` | 4 | {run.evaluations('held')[4].problems} |" in Path("adapter/README.md").read_text()
