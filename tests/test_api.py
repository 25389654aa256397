import inspect
import re
import subprocess
import sys
from dataclasses import fields

import pytest

import moerl
from moerl import launchers
from moerl.environments.steps import OFFERED
from moerl.objectives.policy import Tokens
from moerl.rewards import user_function
from moerl.supervisor.main import Supervisor
from moerl.tasks.evaluate import evaluate as evaluate_on_ranks
from moerl.tasks.rl import train
from tests.support.jobs import ROOT


def test_the_documented_names_are_the_exported_ones_and_need_no_torch():
    documented = re.findall(r"^\| `(\w+)", (ROOT / "docs/python.md").read_text().partition("## A run")[0], re.M)
    assert sorted(documented) == sorted([*moerl.__all__, *launchers.__all__])
    script = "import sys; from moerl import *; from moerl.launchers import *; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("protocol", "offered"),
    [
        (moerl.Reward, list(user_function._VERL)),
        (moerl.Environment, list(OFFERED)),
        (moerl.Loss, [field.name for field in fields(Tokens)]),
    ],
)
def test_a_protocol_names_what_a_function_is_offered(protocol, offered):
    assert list(inspect.signature(protocol.__call__).parameters)[1:] == offered


def test_a_program_trains_evaluates_and_reads(ranks, tiny_job, monkeypatch):
    work = {"train": train, "eval": evaluate_on_ranks}
    monkeypatch.setattr(Supervisor, "run_trainer", lambda self: ranks(1).run(work[self.job.task], self.job))
    job, settings = tiny_job(), {"train.steps": 2, "cluster.trainer_ranks": 1, "rollout": {"max_new_tokens": 3}}
    recipe = moerl.load_recipe(job.recipe, settings)
    run = moerl.train(recipe)
    assert run.recipe() == recipe and recipe.rollout.group_size == 4 and list(run.checkpoints()) == [2]
    assert run.metrics() == job.run.read_metrics() and run.rollouts(2) == job.rollouts(2)
    assert not [finding for finding in run.findings() if finding.severity == "fatal"]
    again = moerl.evaluate(moerl.load_recipe(job.recipe, settings | {"model.path": run.model()}))
    assert again == {"held": run.evaluations("held")[2]}

    for mistake in (lambda: run.rollouts(3), lambda: run.evaluations("other"), lambda: moerl.read_run(job.folder)):
        with pytest.raises(moerl.InputError):
            mistake()
    for mistake in (lambda: moerl.train("quickstart"), lambda: moerl.load_recipe("quickstart", "seed=1")):
        with pytest.raises(TypeError):
            mistake()
