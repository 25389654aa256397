import pytest

from moerl.config.loading import cautions, load_recipe, unused_sandbox


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("objective.kl_coef=1 objective.kl_in=reward", "z-scoring"),
        ("objective.kl_coef=1 objective.kl_in=reward objective.advantage=rloo", None),
        ("train.updates_per_step=1", "objective.clip_low and objective.clip_high can have no effect"),
        ("train.updates_per_step=1 objective.name=sapo objective.tau_negative=2", "so objective.tau_negative can"),
        ("train.updates_per_step=1 objective.name=dapo", None),
        ("router.freeze_after=150", "too late"),
        ("router.freeze_after=149", None),
    ],
)
def test_a_setting_that_misleads_gets_one_caution(overrides, words):
    found = list(cautions(load_recipe("quickstart", overrides.split())))
    assert [words in caution for caution in found] == ([True] if words else [])


def test_sandbox_keys_get_no_caution_where_code_runs_in_it():
    recipe = load_recipe("quickstart", ["sandbox.timeout=3"])
    assert list(unused_sandbox(recipe, ["exact", "mine.py:score"]))
    assert not list(unused_sandbox(recipe, ["exact", "code"]))
    assert not list(unused_sandbox(recipe.with_changes(environment={"name": "python"}), ["exact"]))
