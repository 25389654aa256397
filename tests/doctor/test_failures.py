"""Failures induced in real runs. tools/failure_study.py has them all, on several seeds."""

import subprocess
import sys

import pytest

from moerl.config.loading import SHIPPED, load_recipe
from moerl.doctor.diagnosis import diagnose
from moerl.doctor.history import History
from moerl.supervisor.main import supervising
from moerl.tasks.rl import train
from tests.support.jobs import ROOT

# On 16 problems the warm start takes seconds.
SMALL = ["data.train.options.size=16", "rollout.prompts_per_step=16", "eval.max_problems=32", "checkpoint.every=50"]


@pytest.mark.parametrize(
    ("recipe", "overrides", "symptom"),
    [
        ("entropy-collapse", ["rollout.prompts_per_step=32", "train.steps=36"], "entropy collapse"),
        ("tied-groups", ["rollout.temperature=0.01", "optimizer.lr=1e-6", "train.steps=10"], "tied groups"),
        ("cold-start", ["train.steps=10"], "cold start"),
    ],
)
def test_the_doctor_names_it_while_it_happens_and_afterwards(ranks, tmp_path, capsys, recipe, overrides, symptom):
    with supervising(load_recipe(f"failures/{recipe}", [f"run_dir={tmp_path}/run", *SMALL, *overrides])) as supervisor:
        ranks(1).run(train, supervisor.job)
    assert f"WARNING: {symptom}, from step" in capsys.readouterr().err
    first = diagnose(History.read(tmp_path / "run"))[0]
    assert (first.symptom, first.severity) == (symptom, "warning")


def test_every_failure_has_a_cure_that_changes_it():
    for path in set(SHIPPED.glob("failures/*.yaml")) - {SHIPPED / "failures/healthy.yaml"}:
        cure = path.read_text().splitlines()[1].removeprefix("# Cure: ").split()
        assert load_recipe(str(path), cure) != load_recipe(str(path))


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_study_meets_its_targets_on_one_seed(tmp_path):
    command = [sys.executable, "tools/failure_study.py", "--seeds=5", f"--folder={tmp_path}"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
