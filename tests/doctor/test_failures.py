"""Failures induced in real runs. tools/failure_study.py has them all, on several seeds."""

import subprocess
import sys

import pytest
from failures.cases import HEALTHY, SHIPPED_FAILURES, cure_of

from moerl.config.loading import load_recipe
from moerl.doctor.diagnosis import diagnose
from moerl.doctor.history import History
from moerl.supervisor.main import supervising
from moerl.tasks.rl import train
from tests.support.jobs import ROOT

# On 16 problems the warm start takes seconds.
SMALL = ["data.train.options.size=16", "rollout.prompts_per_step=16", "eval.max_problems=32", "checkpoint.every=50"]
# Each shipped failure's overrides for a short run, and the symptom that it then has.
SHORT = {
    "entropy-collapse": (["rollout.prompts_per_step=32", "train.steps=36"], "entropy collapse"),
    "tied-groups": (["rollout.temperature=0.01", "optimizer.lr=1e-6", "train.steps=10"], "tied groups"),
    "cold-start": (["train.steps=10"], "cold start"),
}


def pays_wrong_answers(recipe):
    return any(term.gate == "none" for term in recipe.reward.auxiliary.values())


# Whether a recipe has the cause that each shipped failure plants.
CAUSES = {
    "cold-start": lambda recipe: recipe.warm_start.max_updates == 0,
    "entropy-collapse": lambda recipe: "size" in getattr(recipe.data.train, "options", {}),
    "entropy-explosion": lambda recipe: (recipe.entropy.bonus_target or 0) > 1,
    "length-collapse": pays_wrong_answers,
    "over-clipping": lambda recipe: any(
        0 < (clip or 0) < 0.01 for clip in (recipe.objective.clip_low, recipe.objective.clip_high)
    ),
    "reward-collapse": lambda recipe: recipe.optimizer.lr * recipe.train.updates_per_step > 1e-3,
    "reward-hacking": pays_wrong_answers,
    "router-collapse": lambda recipe: recipe.router.z_coef > 1e-3,
    "runaway-length": pays_wrong_answers,
    "tied-groups": lambda recipe: recipe.rollout.temperature < 0.5,
    "tight-budget": lambda recipe: recipe.rollout.max_new_tokens < 4,  # three digits and the stop token
}


@pytest.fixture
def findings_of(ranks, tmp_path):
    """findings_of(failure, folder, *overrides) makes its short run, and returns what the doctor then finds."""

    def run(failure, folder, *overrides):
        settings = [f"run_dir={tmp_path / folder}", *SMALL, *SHORT[failure][0], *overrides]
        with supervising(load_recipe(f"failures/{failure}", settings)) as supervisor:
            ranks(1).run(train, supervisor.job)
        return diagnose(History.read(tmp_path / folder))

    return run


@pytest.mark.parametrize("failure", SHORT)
def test_the_doctor_names_it_while_it_happens_and_afterwards(findings_of, capsys, failure):
    first, symptom = findings_of(failure, "run")[0], SHORT[failure][1]
    assert f"WARNING: {symptom}, from step" in capsys.readouterr().err
    assert (first.symptom, first.severity) == (symptom, "warning")


@pytest.mark.parametrize("case", SHIPPED_FAILURES, ids=lambda case: case.name)
def test_a_recipes_cure_removes_the_cause_that_it_plants(case):
    has_cause = CAUSES[case.name]
    assert has_cause(load_recipe(case.recipe)) and not has_cause(load_recipe(HEALTHY))
    assert not has_cause(load_recipe(case.recipe, cure_of(case.recipe)))


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["tied-groups", "cold-start"])
def test_a_run_that_takes_the_doctors_advice_no_longer_has_the_finding(findings_of, failure):
    first = findings_of(failure, "failing")[0]
    assert first.symptom == SHORT[failure][1]
    assert first.symptom not in [finding.symptom for finding in findings_of(failure, "cured", *first.overrides)]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_study_meets_its_targets_on_one_seed_and_no_cured_run_has_an_alarm(tmp_path):
    command = [sys.executable, "tools/failure_study.py", "--seeds=5", f"--folder={tmp_path}"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    for case in SHIPPED_FAILURES:
        findings = diagnose(History.read(tmp_path / f"{case.name}-cured-5"))
        assert not [finding.symptom for finding in findings if finding.is_alarm], case.name
