import re

import numpy as np
import pytest

from moerl.config.loading import KEYS, SHIPPED, dump_recipe, load_recipe
from moerl.errors import InputError

MINIMAL = "run_dir: runs/x\nmodel: {path: a/b}\ndata: {train: t.jsonl}\n"
ONE_UPDATE = MINIMAL + "train: {updates_per_step: 1}\n"
EVERY_SECTION = """
extends: null
run_dir: runs/gsm8k
seed: 0
model: {path: a/b, dtype: auto}
data: {train: train.jsonl, eval: {gsm8k: test.jsonl}, system_prompt: null, chat_template_kwargs: {}}
reward: {correctness: math}
rollout: {engine: vllm, prompts_per_step: 64, group_size: 8, max_new_tokens: 512, temperature: 1.0, max_staleness: 0}
objective: {name: gspo}
router: {replay: rollout, freeze_after: null}
optimizer: {lr: 1e-6, weight_decay: 0.0}
train: {steps: 200, updates_per_step: 4, max_tokens_per_microbatch: 8192}
parallel: {expert: auto, tensor: 1, pipeline: 1}
cluster: {trainer_ranks: auto, rollout_ranks: auto, colocate: auto}
checkpoint: {every: 20, keep: 2}
"""


@pytest.fixture
def load(tmp_path):
    def load(text=MINIMAL, *overrides):
        (tmp_path / "r.yaml").write_text(text)
        return load_recipe(str(tmp_path / "r.yaml"), overrides)

    return load


def test_the_documented_defaults_are_the_real_ones(load):
    short = load(MINIMAL, "run_dir=runs/gsm8k", "data.train=train.jsonl", "data.eval.gsm8k=test.jsonl")
    assert load(EVERY_SECTION) == short
    assert (short.objective.clip_low, short.objective.clip_high, short.mismatch.upper_bound) == (3e-4, 4e-4, 2)


@pytest.mark.parametrize(("text", "value"), [("1e-6", 1e-6), ("3E-4", 3e-4), ("1.5e0", 1.5), (".5e-3", 5e-4), ("1", 1)])
def test_exponents_are_numbers_in_files_and_overrides(load, text, value):
    assert load(f"{MINIMAL}optimizer: {{lr: {text}}}").optimizer.lr == value
    assert load(MINIMAL, f"optimizer.lr={text}").optimizer.lr == value


@pytest.mark.parametrize("prompt", ["Answer: briefly", "End with #### and a number", r"Use \boxed{}", "a=b", "42"])
def test_a_text_override_is_taken_as_typed(load, prompt):
    assert load(MINIMAL, f"data.system_prompt={prompt}").data.system_prompt == prompt


def test_extends_merges_sections_and_replaces_values(load, tmp_path):
    parent = "run_dir: p\nmodel: {path: a/b, freeze: [x]}\ndata: {train: t, eval: {old: o}}\ntrain: {steps: 7}\n"
    (tmp_path / "parent.yaml").write_text(parent)
    child = load("extends: parent.yaml\nmodel: {freeze: [y]}\ndata: {eval: {new: n}}", "data.eval.more=m", "seed=3")
    assert (child.model.path, child.model.freeze, child.train.steps, child.seed) == ("a/b", ["y"], 7, 3)
    assert child.data.eval == {"new": "n", "more": "m"}


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.yaml")))
def test_shipped_recipes_load_and_their_resolved_form_loads_back(load, name):
    recipe = load_recipe(name)
    assert load(dump_recipe(recipe)) == recipe


def test_another_objective_brings_its_own_defaults_but_keeps_what_is_set_with_it(load):
    def clips(*arguments):
        objective = load(*arguments).objective
        return objective.clip_low, objective.clip_high

    assert clips("extends: quickstart", "objective.name=gspo") == (0.03, 0.04)
    assert clips("extends: quickstart", "objective.name=sapo") == (None, None)
    assert clips("extends: quickstart", "objective.clip_low=0.03", "objective.name=dapo") == (0.03, 0.28)
    assert clips("extends: quickstart\nobjective: {clip_high: 0.5, name: grpo}") == (0.2, 0.5)
    resolved = dump_recipe(load(MINIMAL, "objective.name=dapo"))
    assert load(resolved, "objective.name=grpo") == load(MINIMAL, "objective.name=grpo")


def test_another_objective_keeps_the_users_choices_and_says_what_it_drops(load, caplog):
    caplog.set_level("INFO", "moerl")
    chosen = {"kl_coef": 0.05, "kl_in": "reward", "advantage": "rloo", "overlong_buffer": 0.1}
    objective = load(f"{MINIMAL}objective: {chosen | {'clip_low': 0.01}}", "objective.name=dapo").objective
    assert objective.model_dump().items() >= (chosen | {"clip_low": 0.2, "aggregation": "token"}).items()
    (message,) = caplog.messages
    assert "r.yaml:4: objective.clip_low=0.01 was set for gspo" in message


def test_another_objective_drops_a_dual_clip_too(load):
    assert load(MINIMAL + "objective: {name: grpo, dual_clip: 3}", "objective.name=cispo").objective.dual_clip is None


def test_an_override_reaches_inside_a_source_or_an_auxiliary_reward(load):
    text = MINIMAL + "reward: {auxiliary: {brevity: {weight: 2, gate: none}}}"
    recipe = load(text, "data.train.columns.prompt=q", "data.columns.answer=a", "reward.auxiliary.brevity.gate=hard")
    (source,) = recipe.data.train_sources
    assert (source.path, source.columns) == ("t.jsonl", {"prompt": "q", "answer": "a"})
    assert (recipe.reward.auxiliary["brevity"].weight, recipe.reward.auxiliary["brevity"].gate) == (2, "hard")
    assert load(dump_recipe(recipe)) == recipe


def test_every_key_is_described():
    assert [key for key, field in KEYS.items() if not field.description] == []


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (
            MINIMAL + "rollout:\n  grup_size: 4",
            None,
            "r.yaml:5: unknown key 'rollout.grup_size'. Did you mean 'rollout.g",
        ),
        (MINIMAL, "lr=1", "Did you mean 'optimizer.lr' or 'warm_start.lr'"),
        (MINIMAL + "run_dir: y", None, "r.yaml:4: the key 'run_dir' is already set on line 1"),
        (MINIMAL + "train:\n  steps: 1\n  steps: 2", None, "r.yaml:6: the key 'steps' is already set on line 5"),
        (MINIMAL + "train:\n  steps: many", None, "r.yaml:5: train.steps is 'many', but should be a valid integer"),
        (MINIMAL, "train.steps=true", "override 'train.steps=true': train.steps is True"),
        (MINIMAL, "optimizer.lr=.nan", "finite"),
        (MINIMAL, "parallel.expert=0", "greater than 0 or should be 'auto'"),
        (MINIMAL, "rollout=4", "'rollout' is a section"),
        (MINIMAL, "train.steps", "is not an override"),
        (MINIMAL, "rollout.top_p=0", "greater than 0"),
        (MINIMAL, "rollout.top_k=-1", "Here, set it to null"),
        (MINIMAL, "rollout.top_k=5000", "less than or equal to 1024"),
        (MINIMAL, "objective.dual_clip=3", "would hardly ever reach"),
        (MINIMAL + "objective: {name: cispo}", "objective.dual_clip=3", "does nothing under objective.name=cispo"),
        (MINIMAL + "entropy: {bonus_target: 1}", "entropy.bonus_coef=0.1", "Set only one"),
        (MINIMAL, "mismatch.centering_top_k=4", "does nothing while mismatch.score_centering is off"),
        (MINIMAL + "mismatch: {correction: sequence}", "mismatch.score_centering=true", "on that token alone"),
        (MINIMAL + "mismatch: {geometric_range: 0.1}", "mismatch.score_centering=true", "on that token alone"),
        (MINIMAL + "objective: {name: 'a.py:f'}", "mismatch.score_centering=true", "needs a built-in objective"),
        (MINIMAL, "rollout.group_size=1", "greater than or equal to 2"),
        (MINIMAL + "mismatch: {correction: none}", "rollout.max_staleness=2", "needs a mismatch.correction"),
        (MINIMAL + "rollout: {engine: transformers}", "rollout.max_staleness=2", "applies only to"),
        (MINIMAL, "rollout.servers=[localhost]", "is not of the form http://HOST:PORT"),
        (MINIMAL + "cluster: {rollout_ranks: 3}", "cluster.rollout_tensor=2", "must divide"),
        (MINIMAL + "train: {recompute: false}", "offload.activations=true", "it needs train.recompute"),
        (MINIMAL, "train.updates_per_step=5", "must divide rollout.prompts_per_step"),
        (MINIMAL, "optimizer.min_lr=1e-7", "needs optimizer.schedule=cosine"),
        (MINIMAL, "data.eval={../up: x}", "should match pattern"),
        (MINIMAL + "rollout: {engine: transformers}", "rollout.kv_cache_gib=1", "applies only to"),
        (MINIMAL + "rollout: {engine: transformers}", "cluster.colocate=false", "inside the first trainer rank"),
        (ONE_UPDATE, "entropy.kl_cov_fraction=0.01", "override 'entropy.kl_cov_fraction=0.01': entropy.kl_cov_fr"),
        (ONE_UPDATE, "router.replay=trainer", "with train.updates_per_step=1 the policy being trained is the old one"),
        (ONE_UPDATE, "router.shift_coef=1", "so it would do nothing"),
        (ONE_UPDATE + "router: {kl_coef: 1}", "router.kl_anchor=old", "so it would do nothing"),
        (MINIMAL, "objective.clip_high=0.28", "is a range for one token's ratio"),
        (MINIMAL, "objective.name=ppo", "Use gspo, grpo, dr_grpo, dapo, cispo, sapo or FILE.py:FUNCTION"),
        (MINIMAL + "objective: {name: sapo}", "objective.clip_low=0.2", "does nothing under objective.name=sapo"),
        (MINIMAL + "objective: {name: sapo}", "objective.tau_positive=null", "must be a number for sapo"),
        (MINIMAL, "objective.tau_positive=1", "null for any other objective"),
        (MINIMAL, "objective.kl_in=reward", "does nothing while objective.kl_coef is off"),
        (MINIMAL, "entropy.bonus_step=0.1", "does nothing while entropy.bonus_target is off"),
        (MINIMAL + "entropy: {clip_cov_fraction: 0.1}", "entropy.clip_cov_min=6", "must be below"),
        (MINIMAL, "router.balance_scope=sequence", "does nothing while router.balance_coef is off"),
        (MINIMAL, "data.train.wieght=2", "unknown key 'data.train.wieght'. The keys there are path, weight"),
        (MINIMAL, "data.train=[a, {path: b, weight: 0}]", "data.train.1.weight: Input should be greater than 0"),
        (MINIMAL, "data.train=[a, {path: b, weight: 1}]", "Give one to all of them"),
        (MINIMAL, "data.train=[{weight: 1}]", "data.train.0.path: Field required"),
        (MINIMAL, "data.train=3", "data.train is 3"),
        (MINIMAL, "data.columns.question=q", "Input should be 'prompt', 'answer', 'response' or 'system'"),
        (MINIMAL, "data.eval.x={path: a, weight: 1}", "take no weight"),
        (MINIMAL, "reward.auxiliary.style.weight=1", "override 'reward.auxiliary.style.weight=1': reward.auxiliary.st"),
        (MINIMAL, "reward.auxiliary.format.pattern=(", "is not a regular expression"),
        (MINIMAL, "reward.auxiliary.brevity.pattern=a", "does nothing"),
        (MINIMAL, "reward.auxiliary.brevity.gate=soft", "reward.auxiliary.brevity.gate: Input should be 'hard'"),
        (MINIMAL, "reward.auxiliary.tool_use.weight=1", "has no tool to reward"),
        (MINIMAL, "environment.name=shell", "Use python, search or"),
        (MINIMAL, "environment.name=search", "environment.corpus must be a file"),
        (MINIMAL, "environment.max_turns=9", "does nothing while environment.name and environment.tools and"),
        (MINIMAL, "environment={agent: a.py:f, role: user}", "environment.role does nothing"),
        (MINIMAL, "environment={tools: [a.py:f], max_segments: 2}", "while environment.agent is off"),
        (MINIMAL, "data.train.environment.max_turns=9", "in data.train, environment.max_turns does nothing"),
        (MINIMAL, "data.train.environment.max_concurrent=256", "Set environment.max_concurrent"),
        (MINIMAL, "data.train.environment.tool=a.py:f", "The keys there are tools, agent"),
        (MINIMAL + "distill: {teacher: a/c}", "rollout.temperature=0.7", "must be 1 too"),
        (MINIMAL, "router.freeze=true", "'router.freeze_after'"),
        (MINIMAL, "mismatch.geometric_range=1.001", "less than 1"),
        (MINIMAL, "mismatch.floor=0.1", "needs mismatch.correction=icepop"),
        (MINIMAL + "mismatch: {correction: none}", "mismatch.cap=3", "does nothing under"),
        ("run_dir: x\ndata: {train: t}", None, "'model.path' is required"),
        ("", None, "a recipe is a mapping"),
        ("a: [", None, "r.yaml:1: "),
        ("extends: r.yaml", None, "leads back to this file"),
        ("extends: nothing", None, "granite-gsm8k, granite-gsm8k-cpu, "),
    ],
)
def test_a_bad_recipe_is_explained(load, text, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text, *filter(None, [override]))


def test_a_sweep_may_give_numpys_numbers():
    recipe = load_recipe("quickstart", {"seed": np.int64(2), "train.profile_steps": np.arange(1, 3)})
    assert (recipe.seed, list(recipe.train.profile_steps)) == (2, [1, 2])


@pytest.mark.parametrize(
    ("name", "cause", "meant"),
    [
        ("dq.yaml", r"reads the \b of \boxed as an escape", r"Put the final answer in \boxed{}."),
        ("comment.yaml", "drops '#### like this'", "Put the final answer after #### like this"),
    ],
)
def test_a_prompt_that_yaml_would_change_is_refused_with_the_quoting_that_mends_it(
    load, shared_file, name, cause, meant
):
    path = shared_file(f"cases/files/{name}")
    with pytest.raises(InputError, match=f"{name}:5: .*{re.escape(cause)}.*single quotes"):
        load_recipe(path)
    mended = path.read_text().partition("system_prompt:")[0] + f"system_prompt: '{meant}'"
    assert load(mended).data.system_prompt == meant


@pytest.mark.parametrize(
    "line",
    [
        *(
            r'data.system_prompt: "Use \text{a}"',
            r'data.system_prompt: "x \neq \frac12"',
            r'data.system_prompt: "\sqrt2"',
        ),
        *("data.system_prompt: Give the # of cats", "data.system_prompt: #### 42", "data.system_prompt: Use ####"),
        *("data.system_prompt: Say Answer: 1", r"data.prompt_template: {a}\n{b}", "data.prompt_template: {question}"),
        r'reward.auxiliary: {format: {pattern: "\bAnswer"}}',
    ],
)
def test_other_text_that_yaml_would_change_is_refused_too(load, line):
    with pytest.raises(InputError, match="in single quotes"):
        load(MINIMAL + line)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r'"a\nnext\tthen \\boxed{}"', "a\nnext\tthen \\boxed{}"),
        ("Be brief  # a comment", "Be brief"),
        ("'After ####' # a comment", "After ####"),
        ("|\n  After #### \\boxed{}\n", "After #### \\boxed{}\n"),
        ("null # a comment", None),
    ],
)
def test_escapes_and_comments_that_are_meant_still_work(load, typed, meant):
    assert load(f"{MINIMAL}seed: 1 #why not\ndata.system_prompt: {typed}").data.system_prompt == meant


def test_a_runs_stored_recipe_opens_with_whatever_it_was_trained_on(load, tmp_path):
    recipe = load(MINIMAL, "data.system_prompt=In \boxed{}")
    (tmp_path / "config.yaml").write_text(dump_recipe(recipe))
    (tmp_path / "manifest.json").write_text("{}")
    assert load_recipe(tmp_path / "config.yaml") == recipe


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_recipe_may_be_saved_as_windows_saves_it(tmp_path, encoding):
    text = f"\ufeff{MINIMAL}data.system_prompt: |\n  café\n  au lait\n".replace("\n", "\r\n")
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    assert load_recipe(tmp_path / "r.yaml").data.system_prompt == "café\nau lait\n"


def test_an_override_reaches_one_source_of_a_list(load):
    data = load(
        MINIMAL, "data.train=[a.csv, b]", "data.prompt_template={q}", "data.train.1.prompt_template={r}: #"
    ).data
    assert [(source.path, source.prompt_template) for source in data.train_sources] == [
        ("a.csv", "{q}"),
        ("b", "{r}: #"),
    ]


def test_an_override_that_a_later_one_replaces_is_named(caplog):
    with caplog.at_level("INFO", "moerl"):
        load_recipe("quickstart", ["data.train.pass_rate=[0.1,0.9]", "data.train=rates.jsonl"])
    assert "'data.train.pass_rate=[0.1,0.9]' came before data.train, which is set whole" in caplog.text
