"""A run under promotion goes on measuring what it measured at step 0, whether it is resumed or branched."""

import re

import pytest

from moerl.config.loading import dump_recipe, load_recipe
from moerl.doctor.findings import Finding, next_command
from moerl.doctor.history import History
from moerl.errors import InputError
from moerl.runs import files
from moerl.runs.directory import RunDirectory
from moerl.runs.resuming import branched_recipe, find_same_run

SETS = ["data.eval.dev=builtin:addition", "data.eval.test=builtin:arithmetic", "eval.samples=2"]


def stopped_run(folder, *overrides):
    run = RunDirectory(folder / "run")
    files.write_text(run.config, dump_recipe(load_recipe("quickstart", [f"run_dir={run.path}", *SETS, *overrides])))
    files.write_json(run.manifest, {"format_version": 1, "task": "train", "packages": {}})
    run.checkpoint(2).mkdir(parents=True)
    return run


def branch(run, *overrides):
    return branched_recipe(run, run.path.with_name("branch"), None, list(overrides))[0]


def resume(run, *overrides):
    allowed = f"checkpoint.allow_changes=[{','.join(each.partition('=')[0] for each in overrides)}]"
    recipe = load_recipe(run.config, [*overrides, allowed])
    assert find_same_run(run, recipe, "train").changes
    return recipe


@pytest.fixture
def run(tmp_path):
    return stopped_run(tmp_path, "promotion.validation=dev", "promotion.test=test")


@pytest.mark.parametrize("go_on", [branch, resume])
@pytest.mark.parametrize("change", ["data.system_prompt=Add", "reward.correctness=f1", "rollout.stop=[x]"])
def test_what_reaches_the_evaluations_is_refused_only_under_promotion(run, tmp_path, go_on, change):
    with pytest.raises(InputError, match=f"{change.partition('=')[0]} would change the evaluations"):
        go_on(run, change)
    go_on(stopped_run(tmp_path / "plain"), change)


@pytest.mark.parametrize("go_on", [branch, resume])
@pytest.mark.parametrize("change", ["rollout.max_new_tokens=40", "rollout.temperature=0.7"])
def test_the_refusal_prints_the_override_that_keeps_the_evaluations(run, go_on, change):
    with pytest.raises(InputError) as refusal:
        go_on(run, change)
    (pin,) = re.findall(r"with (eval\.\S+)\.$", str(refusal.value))
    assert go_on(run, change, pin).eval_protocol() == load_recipe(run.config).eval_protocol()
    with pytest.raises(InputError):
        go_on(run, change.replace("rollout", "eval"))


def test_sets_with_their_own_samples_are_pinned_only_if_one_value_serves_all(tmp_path):
    gates = ["promotion.validation=dev", "promotion.test=test", "eval.samples=1", "data.eval.dev.samples=4"]
    with pytest.raises(InputError, match=r"Start a new run\.$"):
        branch(stopped_run(tmp_path / "mixed", *gates), "rollout.temperature=0.7")
    sampled = stopped_run(tmp_path, *gates, "data.eval.test.samples=2", "data.eval.addition.samples=2")
    assert branch(sampled, "rollout.temperature=0.7", "eval.temperature=1").eval.temperature == 1


@pytest.mark.parametrize(
    ("change", "command"), [("rollout.max_new_tokens=40", "train"), ("rollout.temperature=2", "branch")]
)
def test_the_doctor_proposes_a_branch_only_where_one_is_allowed(tmp_path, change, command):
    run = stopped_run(tmp_path, "promotion.validation=dev", "promotion.test=test", "eval.samples=1")
    finding = Finding("warning", 3, "", "", "", overrides=[change], checkpoint_step=2)
    assert next_command(finding, History(run, load_recipe(run.config), [])).startswith(f"moerl {command} ")
