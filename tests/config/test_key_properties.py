"""A key's traits, and what follows from them."""

import re
from pathlib import Path
from typing import Annotated, get_args

import pytest

import moerl
from moerl.config.loading import KEYS, SECTIONS, dump_recipe, load_recipe, unused_by_sft
from moerl.config.schema import Recipe
from moerl.config.section import Section, Trait
from moerl.errors import InputError
from moerl.runs import files
from moerl.runs.directory import RunDirectory
from moerl.runs.resuming import find_resumable
from tools import config_reference


def test_a_trait_covers_its_key_or_its_whole_section_and_nothing_of_a_similar_name():
    class Inner(Section):
        every: Annotated[int, Trait.FREE_ON_RESUME] = 1
        every_minutes: int = 1

    class Outer(Section):
        seed: Annotated[int | None, Trait.READ_BY_SFT] = None
        plain: Inner = Inner()
        marked: Annotated[Inner, Trait.READ_BY_SFT] = Inner()

    assert Outer.keys_with(Trait.FREE_ON_RESUME) == ("plain.every", "marked.every")
    assert Outer.keys_with(Trait.READ_BY_SFT) == ("seed", "marked.every", "marked.every_minutes")
    assert len(Outer.keys_with(Trait.FREE_ON_RESUME, Trait.READ_BY_SFT)) == 4
    assert Outer.keys_with(Trait.VLLM_ONLY) == ()


def test_no_trait_is_inside_a_union_where_it_would_be_ignored():
    def hides_trait(annotation):
        return any(isinstance(part, Trait) or hides_trait(part) for part in get_args(annotation))

    assert hides_trait(Annotated[int, Trait.PROSE] | None)
    assert [key for key, field in KEYS.items() if hides_trait(field.annotation)] == []


def test_no_key_is_both_free_and_fixed():
    fixed = Recipe.keys_with(Trait.DEFINES_WEIGHTS, Trait.DEFINES_ROWS, Trait.NAMES_MODEL, Trait.FIXED_FOR_PROMOTION)
    assert set(fixed) & set(Recipe.keys_with(Trait.FREE_ON_RESUME)) == set()


@pytest.mark.parametrize(("trait", "section"), [(Trait.VLLM_ONLY, "rollout"), (Trait.BOUNDS_RATIO, "objective")])
def test_a_trait_that_one_section_checks_is_used_only_there(trait, section):
    assert Recipe.keys_with(trait) == tuple(f"{section}.{key}" for key in SECTIONS[section].keys_with(trait))


@pytest.mark.parametrize(
    ("override", "column", "resumes", "resumes_if_allowed"),
    [
        ("train.steps=999", "freely", True, True),
        ("checkpoint.keep=7", "freely", True, True),  # by its section's trait
        ("optimizer.beta1=0.5", "if allowed", False, True),  # no trait says anything of resuming
        ("eval.samples=3", "if allowed, without promotion", False, True),
        ("model.dtype=bfloat16", "never", False, False),
        ("warm_start.batch_size=3", "never", False, False),
    ],
)
def test_the_manual_says_what_resuming_does(tmp_path, override, column, resumes, resumes_if_allowed):
    run, key = RunDirectory(tmp_path), override.partition("=")[0]
    files.write_text(run.config, dump_recipe(load_recipe("quickstart")))
    files.write_json(run.manifest, {"format_version": 1, "packages": {}, "task": "train"})
    run.append_metrics(0, {})

    def accepts(*overrides):
        recipe = load_recipe("quickstart", overrides)
        try:
            return find_resumable(run, recipe, "train") is not None
        except InputError as error:
            assert "holds a different run" in str(error)
            return False

    assert accepts(override) == resumes
    assert accepts(override, f"checkpoint.allow_changes=[{key}]") == resumes_if_allowed
    section, name = key.split(".")
    table = config_reference.render().partition(config_reference.MARKER)[2].partition(f"### {section}\n")[2]
    row = next(line for line in table.splitlines() if line.startswith(f"| `{name}` |"))
    assert row.split(" | ")[2] == column and row.endswith(" |")


def test_sft_warns_only_of_keys_that_it_does_not_read(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text("{run_dir: r, model: {path: m}, data: {train: t}}")
    recipe = load_recipe(path, ["checkpoint.every_minutes=5", "checkpoint.keep_rollouts=5", "optimizer.lr=0.1"])
    (caution,) = unused_by_sft(recipe)
    assert caution.endswith("here: checkpoint.keep_rollouts.")


def test_some_code_names_every_key():
    """A key that nothing reads would be accepted and ignored."""
    source = "".join(path.read_text() for path in Path(moerl.__file__).parent.rglob("*.py"))
    read = set(re.findall(r'[."](\w+)', source))
    assert not [key for key in KEYS if key.rpartition(".")[2] not in read]
