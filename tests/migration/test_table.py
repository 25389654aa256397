"""The table of other trainers' settings, against their own sources, and what is made from it."""

import dataclasses
import inspect
import re

import pytest
from omegaconf import OmegaConf

from moerl.config import equivalents
from moerl.config.equivalents import EQUIVALENTS, UNNECESSARY, UNSUPPORTED, VERL_DEFAULTS, VERL_RELEASE, full_name
from moerl.config.loading import KEYS, SECTIONS, load_recipe
from moerl.errors import InputError
from moerl.migration.arguments import default_of
from moerl.migration.rules import RULES
from tools import migration_page


def test_the_page_is_current():
    assert migration_page.PAGE.read_text() == migration_page.render(), "run tools/migration_page.py"


def test_the_table_names_only_keys_that_exist_and_every_rule_has_its_row():
    keys = [row.key for row in EQUIVALENTS]
    assert len(set(keys)) == len(keys) and [key for key in keys if key not in KEYS] == []
    assert set(RULES) <= {row.key for row in EQUIVALENTS if row.verl}
    assert [row.key for row in EQUIVALENTS if len(row.verl) > 1 and row.key not in RULES] == []
    prose = " ".join(row.reason for row in (*UNNECESSARY, *UNSUPPORTED))
    assert [key for key in re.findall(rf"`((?:{'|'.join(SECTIONS)})\.\w+)", prose) if key not in KEYS] == []


@pytest.fixture
def verl_configs(shared_file):
    """verl's whole default configs for FSDP and Megatron, from its release's tag or its sdist."""
    folder = f"data/verl-project/verl/v{VERL_RELEASE}/verl/trainer/config"
    return [shared_file(f"{folder}/_generated_ppo_{kind}trainer.yaml") for kind in ("", "megatron_")]


def test_the_defaults_are_verls_own(verl_configs):
    configs = list(map(OmegaConf.load, verl_configs))
    derived = {"trainer.default_local_dir", "rollout.prompt_length", "rollout.response_length"}  # from other settings
    checked = 0
    for name in VERL_DEFAULTS.keys() - derived:
        found = (OmegaConf.select(config, full_name(name)) for config in configs)
        theirs, ours = next((value for value in found if value is not None), None), default_of(name)
        assert ours in (theirs, [theirs], str(theirs)), name
        checked += theirs is not None
    assert checked > 70


@pytest.mark.slow
def test_trls_names_are_in_the_installed_trl():
    trl = pytest.importorskip("trl")
    theirs = {field.name for field in dataclasses.fields(trl.GRPOConfig)}
    theirs |= set(inspect.signature(trl.GRPOTrainer.__init__).parameters)
    assert [name for row in EQUIVALENTS for name in row.trl.split() if name not in theirs] == []


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("actor.fsdp_config.fsdp_size", equivalents.Unnecessary),
        ("actor.fsdp_config.qat.enable", equivalents.Unsupported),
        ("actor.fsdp_config.dtype", equivalents.Unsupported),
        ("ref.megatron.param_offload", equivalents.Unnecessary),
        ("ref.model.path", equivalents.Unsupported),
        ("model.override_config.attn_implementation", equivalents.Unnecessary),
        ("model.override_config.rope_theta", equivalents.Unsupported),
        ("actor.megatron.override_transformer_config.rotary_base", type(None)),
    ],
)
def test_a_broad_pattern_hides_no_setting_that_matters(name, kind):
    assert isinstance(equivalents.without_equivalent(name), kind)


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("data.train_batch_size", "Here it is rollout.prompts_per_step."),
        ("rollout.n", "Here it is rollout.group_size."),
        ("+actor_rollout_ref.actor.optim.lr", "Here it is optimizer.lr."),
        ("actor_rollout_ref.actor.megatron.context_parallel_size", "Here it is parallel.context."),
        ("algorithm.lam", "There is no critic."),
        ("actor_rollout_ref", "`moerl from-verl`"),
        ("train.ppo_mini_batch_size", "verl's ppo_mini_batch_size is train.updates_per_step"),
        ("num_generations", "TRL's num_generations is rollout.group_size"),
        ("train.max_steps", "TRL's max_steps is train.steps here. TRL counts updates."),
        ("--rollout-batch-size", "slime's rollout_batch_size is rollout.prompts_per_step"),
    ],
)
def test_another_trainers_name_in_a_recipe_leads_to_ours(key, hint):
    with pytest.raises(InputError, match="unknown key") as error:
        load_recipe("quickstart", [f"{key}=4"])
    assert hint in str(error.value) and "sft.batch_size" not in str(error.value)
