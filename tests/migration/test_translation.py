"""`moerl from-verl` on command lines that are made up to show one thing each."""

import pyarrow
import pyarrow.parquet
import pytest

from moerl.config.loading import flatten, load_recipe
from moerl.migration.translation import translate

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{section}" for section in ("actor", "rollout", "model"))
CORRECTION = "algorithm.rollout_correction"
GRPO = ["algorithm.adv_estimator=grpo", f"{ROLLOUT}.n=4", "trainer.save_freq=5", "trainer.max_actor_ckpt_to_keep=2"]


@pytest.fixture
def translated(tmp_path):
    """translated(*arguments) is the printed recipe as moerl loads it, and each setting's account."""

    def run(*arguments, base=GRPO):
        translation = translate([*base, *arguments])
        (tmp_path / "recipe.yaml").write_text(translation.recipe())
        accounts = {account.setting.written: account for account in reversed(translation.accounts)}
        return flatten(load_recipe(tmp_path / "recipe.yaml")), accounts

    return run


def unsupported(accounts):
    return {name for name, account in accounts.items() if account.fate == "unsupported"}


def test_where_the_script_is_silent_verls_defaults_hold(translated):
    recipe, accounts = translated()
    expected = {
        "run_dir": "checkpoints/verl_examples/gsm8k",
        "data.max_prompt_tokens": 512,
        "rollout.prompts_per_step": 1024,
        "train.updates_per_step": 4,
        "train.epochs": 30,
        "objective.name": "grpo",
        "objective.aggregation": "token",
        "objective.dual_clip": 3,
        "objective.kl_coef": 0,  # moerl's grpo has a KL
        "optimizer.weight_decay": 0.01,
        "mismatch.correction": "none",
        "router.replay": "none",
        "cluster.rollout_tensor": 2,
        "wandb.project": "verl_examples",
    }
    assert {key: recipe[key] for key in expected} == expected and not unsupported(accounts)
    assert accounts[f"{ACTOR}.optim.weight_decay"].fate == "default" and f"{ACTOR}.optim.lr" not in accounts


def test_defaults_that_moerl_cannot_honour_are_reported_too(translated):
    _, accounts = translated("data.train_batch_size=256", base=[])
    assert unsupported(accounts) == {"algorithm.adv_estimator", f"{ROLLOUT}.n", "trainer.save_freq"}
    assert "(verl's default)" in str(accounts["algorithm.adv_estimator"])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("algorithm.filter_groups.enable=true", {"objective.name": "dapo", "objective.dynamic_sampling_rounds": 10}),
        ("algorithm.norm_adv_by_std_in_grpo=False", {"objective.advantage": "mean"}),
        (
            f"{ACTOR}.clip_ratio=0.3 {ACTOR}.clip_ratio_low=null",
            {"objective.clip_low": 0.3, "objective.clip_high": 0.2},
        ),
        (
            f"{ACTOR}.policy_loss.loss_mode=cispo {ACTOR}.clip_ratio_low=10",
            {"objective.name": "cispo", "objective.clip_low": None, "objective.dual_clip": None},
        ),
        (
            f"{ACTOR}.policy_loss.loss_mode=sapo {ACTOR}.tau_neg=2",
            {"objective.tau_negative": 2, "objective.aggregation": "sequence", "objective.clip_high": None},
        ),
        (
            f"{ACTOR}.policy_loss.loss_mode=kl_cov",
            {"entropy.kl_cov_fraction": 2e-4, "entropy.kl_cov_coef": 0.1, "objective.clip_low": None},
        ),
        (
            "algorithm.use_kl_in_reward=true algorithm.kl_ctrl.kl_coef=0.02",
            {"objective.kl_in": "reward", "objective.kl_coef": 0.02},
        ),
        (
            f"{CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_threshold='0.4_6.0'",
            {"mismatch.correction": "icepop", "mismatch.floor": 0.4, "mismatch.cap": 6},
        ),
        (
            f"{CORRECTION}.rollout_rs=seq_mean_k1 {CORRECTION}.rollout_rs_threshold='0.999_1.001'",
            {"mismatch.geometric_range": 0.001},
        ),
        (f"{ACTOR}.router_replay.mode=R3", {"router.replay": "rollout"}),
        (f"{ACTOR}.ppo_epochs=2 {ACTOR}.entropy_coeff=1e-3", {"train.passes": 2, "entropy.bonus_coef": 1e-3}),
        (f"{ROLLOUT}.top_p=0.9 {ROLLOUT}.top_k=50", {"rollout.top_p": 0.9, "rollout.top_k": 50}),
        (
            f"{ACTOR}.optim.warmup_style=cosine {ACTOR}.optim.min_lr_ratio=0.1 {ACTOR}.optim.betas=[0.8,0.95]",
            {"optimizer.schedule": "cosine", "optimizer.min_lr": 1e-7, "optimizer.beta2": 0.95},
        ),
        (
            f"{ACTOR}.optim.lr_warmup_steps_ratio=0.05 trainer.total_training_steps=200",
            {"optimizer.warmup_steps": 10, "train.steps": 200, "train.epochs": 30},
        ),
        (
            f"{ACTOR}.use_dynamic_bsz=true {ACTOR}.ulysses_sequence_parallel_size=2",
            {"train.max_tokens_per_microbatch": 32768, "parallel.context": 2},
        ),
        ("data.max_response_length=20000", {"train.max_tokens_per_microbatch": 20512}),
        (
            f"{MODEL}.lora_rank=8 {MODEL}.target_modules=[q_proj,v_proj]",
            {"lora.rank": 8, "lora.alpha": 16, "lora.targets": ["q_proj", "v_proj"]},
        ),
        (
            f"{MODEL}.lora.rank=8 {MODEL}.lora.target_modules=[linear_qkv]",
            {"lora.alpha": 32, "lora.targets": ["q_proj", "k_proj", "v_proj"]},
        ),
        ("custom_reward_function.path=my.py", {"reward.correctness": "my.py:compute_score"}),
        (
            "data.val_files=[a/test.parquet,b/a/test.parquet,c/aime.24.parquet]",
            {"data.eval": {"a": "a/test.parquet", "a-2": "b/a/test.parquet", "aime-24": "c/aime.24.parquet"}},
        ),
        ("trainer.logger=console ~data.val_files", {"wandb.project": None, "data.eval": {}}),
        # Hydra's grammar
        ("++data.train_batch_size=2_048 +data.seed=7 data.seed=9", {"rollout.prompts_per_step": 2048, "seed": 9}),
        ("trainer.experiment_name=1e-6 trainer.project_name='a,b'", {"run_dir": "checkpoints/a,b/1e-06"}),
        (
            "data.max_response_length=${data.max_prompt_length} data.max_prompt_length=99 "
            "trainer.experiment_name=n${actor_rollout_ref.rollout.n}_${oc.env:UNSET_BY_TESTS,x}_${trainer.nnodes}",
            {"rollout.max_new_tokens": 99, "name": "n4_x_1"},
        ),
        (
            "+data.apply_chat_template_kwargs={a:1} +data.apply_chat_template_kwargs.enable_thinking=False",
            {"data.chat_template_kwargs": {"a": 1, "enable_thinking": False}},
        ),
        (
            "data.train_files=[${trainer.experiment_name}/a,'b,${data.prompt_key}'] trainer.experiment_name=x",
            {"data.train": ["x/a", "b,prompt"]},
        ),
        ("trainer.experiment_name=run${now:%%}", {"name": "run%"}),
    ],
)
def test_settings_are_carried_over(translated, arguments, expected):
    recipe, accounts = translated(*arguments.split())
    assert {key: recipe[key] for key in expected} == expected and not unsupported(accounts)


@pytest.mark.parametrize(
    ("arguments", "lost", "reason"),
    [
        ("data.truncation=left", "data.truncation", "never cuts"),
        (f"{ACTOR}.policy_loss.loss_mode=geo_mean", f"{ACTOR}.policy_loss.loss_mode", "no such loss"),
        (f"{ACTOR}.policy_loss.loss_mode=gspo {ACTOR}.clip_ratio_low=3e-4", f"{ACTOR}.clip_ratio_high", "4e-4"),
        (f"{ACTOR}.use_kl_loss=true {ACTOR}.kl_loss_type=mse", f"{ACTOR}.kl_loss_type", "k3"),
        (f"{ACTOR}.use_kl_loss=true algorithm.use_kl_in_reward=true", "algorithm.use_kl_in_reward", "not both"),
        (f"{ACTOR}.optim.lr_decay_style=linear", f"{ACTOR}.optim.lr_decay_style", "optimizer.schedule=constant"),
        (
            f"{ACTOR}.optim.lr_warmup_steps_ratio=0.1 data.train_files=none",
            f"{ACTOR}.optim.lr_warmup_steps_ratio",
            "read",
        ),
        (f"{ROLLOUT}.val_kwargs.n=8", f"{ROLLOUT}.val_kwargs.n", "would all be the same"),
        (f"{ROLLOUT}.name=sglang", f"{ROLLOUT}.name", "vLLM"),
        ("trainer.logger=[console,mlflow]", "trainer.logger", "mlflow"),
        ("reward_model.enable=True", "reward_model.enable", "no reward model"),
        ("data.train_bach_size=4", "data.train_bach_size", "Did you mean data.train_batch_size?"),
        ("rollout.n=2", "rollout.n", "Asynchronous"),  # another section than actor_rollout_ref.rollout
    ],
)
def test_what_cannot_be_carried_over_is_reported(translated, arguments, lost, reason):
    _, accounts = translated(*arguments.split())
    assert unsupported(accounts) == {lost} and reason in accounts[lost].text


def test_a_setting_that_verl_would_ignore_is_not_called_carried_over(translated):
    ignored = [f"{ACTOR}.kl_loss_coef", f"{ROLLOUT}.val_kwargs.top_p", f"{MODEL}.lora_alpha", "reward_model.nnodes"]
    recipe, accounts = translated(*(f"{name}=0.5" for name in ignored))
    assert [accounts[name].fate for name in ignored] == ["unnecessary"] * 4 and recipe["objective.kl_coef"] == 0


def test_a_share_of_warm_up_is_counted_from_the_data(translated, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["x"] * 2100}), tmp_path / "t.parquet")
    recipe, _ = translated(f"data.train_files='{tmp_path}/t.parquet'", f"{ACTOR}.optim.lr_warmup_steps_ratio=0.1")
    assert recipe["optimizer.warmup_steps"] == 6  # of 30 epochs of two batches


def test_epochs_are_counted_as_verl_counts_them_or_the_difference_is_told(translated, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["x"] * 1500}), tmp_path / "t.parquet")
    given = [f"data.train_files='{tmp_path}/t.parquet'", "trainer.total_epochs=10"]
    recipe, accounts = translated(*given)
    assert recipe["train.epochs"] == 10 and "15 steps. verl drops each epoch's partial batch, and takes 10" in str(
        accounts
    )
    sampling = [*given, "algorithm.filter_groups.enable=true", "algorithm.filter_groups.max_num_gen_batches=1"]
    recipe, accounts = translated(*sampling, "data.gen_batch_size=2048")
    assert recipe["train.epochs"] == 10 and "train.epochs=5 at most" in accounts["trainer.total_epochs"].text
    recipe, _ = translated(*sampling, "data.gen_batch_size=1")  # as main_ppo itself sets it
    assert (recipe["train.epochs"], recipe["objective.dynamic_sampling_rounds"]) == (10, 2)


@pytest.mark.parametrize(
    ("arguments", "fate", "said"),
    [
        (f"{ROLLOUT}.top_p=0.9", "carried", "whole vocabulary"),
        (f"{ROLLOUT}.top_k=9", "carried", "whole vocabulary"),
        (f"{ROLLOUT}.max_model_len=1023", "unsupported", "prompt of any length"),
        (f"{ROLLOUT}.max_model_len=1024", "carried", "fits max_model_len"),
        (f"{ACTOR}.entropy_coeff=0.1 {ACTOR}.loss_agg_mode=seq-mean-token-mean", "carried", "mean over tokens"),
        (
            f"{ACTOR}.loss_agg_mode=token-mean {ACTOR}.policy_loss.loss_mode=sapo {ACTOR}.use_kl_loss=true",
            "unsupported",
            "KL and entropy",
        ),
        (f"trainer.total_training_steps=99 {ACTOR}.optim.lr_scheduler_type=cosine", "carried", "cosine"),
        ("trainer.critic_warmup=20", "unsupported", "first step"),
        (f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype=fp16", "unsupported", "bfloat16"),
        ("+custom_reward_function.reward_kwargs={}", "unnecessary", "empty"),
        (f"+{ACTOR}.optim.override_optimizer_config={{}}", "unnecessary", "empty"),
    ],
)
def test_where_the_runs_would_differ_that_is_said(translated, arguments, fate, said):
    account = translated(*arguments.split())[1][arguments.lstrip("+").partition("=")[0]]
    assert account.fate == fate and said in account.text


@pytest.mark.parametrize("value", ["0.0", "false", "null", "{}"])
def test_no_value_is_harmless_that_verl_hands_to_a_users_reward_or_config(translated, value):
    names = ["custom_reward_function.reward_kwargs.bonus", "actor_rollout_ref.model.override_config.rope_scaling"]
    _, accounts = translated(*(f"+{name}={value}" for name in names))
    assert set(unsupported(accounts)) == set(names)


def test_a_config_file_of_the_users_comes_between_the_defaults_and_the_overrides(translated, tmp_path):
    (tmp_path / "base.yaml").write_text("defaults: [ppo_trainer, _self_]\ntrainer: {nnodes: 2, test_freq: 3}")
    (tmp_path / "mine.yaml").write_text(
        "hydra: {searchpath: ['file://verl/trainer/config']}\n"
        "defaults: [base, {override model_engine: megatron}]\n"
        "trainer: {nnodes: 4, total_epochs: 2}\n"
        "data: {shuffle: false, seed: '${trainer.total_epochs}'}\n"
    )
    recipe, accounts = translated("--config-path", str(tmp_path), "trainer.total_epochs=5", "--config-name=mine.yaml")
    assert [recipe[key] for key in ("cluster.nodes", "eval.every", "train.epochs", "seed")] == [4, 3, 5, 5]
    assert unsupported(accounts) == {"data.shuffle"} and accounts["model_engine"].fate == "unnecessary"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("data.train_batch_size=many", "data.train_batch_size is 'many', but should be a valid integer"),
        ("trainer.nnodes=", "trainer.nnodes is ''"),
        ("data.train_batch_size=0", "must be above 0"),
        ("data.train_batch_size=300", "must divide data.train_batch_size"),
        ("data.train_files=[]", "data.train_files would give an invalid recipe"),
        ("data.seed=1,2", "sweeps and Hydra's functions are not read"),
        ("data.seed=[1", "data.seed='[1' is not one value"),
        ("data.train_files=[a,]", "is not one value"),
        ("verl.trainer.main_ppo", "is not KEY=VALUE"),
        ("data.seed=${nowhere}", "data.seed=${nowhere}: Interpolation key 'nowhere' not found"),
        ("--multirun", "unrecognized arguments: --multirun"),
        ("--config-name=absent", "There is no config absent.yaml"),
    ],
)
def test_bad_input_is_refused_with_no_recipe(moerl, argument, message):
    status, out, error = moerl("from-verl", *GRPO, argument)
    assert (status, out) == (2, "") and message in error, error


def test_the_users_text_stays_text_and_secrets_stay_out(moerl, tmp_path):
    hostile = ["+x.y='a\nseed: 5\u2028seed: 6\x1b[2J'", "+ray_kwargs.env.HF_TOKEN=hunter2", "+x.api_key=hunter3"]
    hostile += [f"+custom_reward_function.reward_kwargs.{each}" for each in ("judge_key=hunter4", "a={passwd:hunter5}")]
    status, out, error = moerl("from-verl", *GRPO, *hostile, "trainer.experiment_name='a: #b'")
    (path := tmp_path / "recipe.yaml").write_text(out)
    assert status == 0 and (load_recipe(path).seed, load_recipe(path).name) == (0, "a: #b")
    assert "# Unsupported: x.y=" in out and "x.api_key" in error and "ray_kwargs.env.HF_TOKEN" in error
    assert "hunter" not in out + error and "\x1b" not in out + error


def test_output_never_replaces_an_edited_recipe(moerl, tmp_path):
    path = tmp_path / "recipe.yaml"
    for _ in range(2):
        assert moerl("from-verl", *GRPO, "--output", path)[:2] == (0, "")
    assert path.read_text() == moerl("from-verl", *GRPO)[1]
    path.write_text("mine")
    assert moerl("from-verl", *GRPO, "--output", path)[0] == 2 and path.read_text() == "mine"


@pytest.mark.parametrize(("manager", "share"), [("dapo", 0.25), ("naive", 0)])
def test_only_the_dapo_reward_manager_has_an_overlong_penalty(translated, manager, share):
    buffer = "+reward.reward_kwargs.overlong_buffer_cfg={enable:true,len:128}"
    recipe, accounts = translated(buffer, f"reward.reward_manager.name={manager}")
    assert recipe["objective.overlong_buffer"] == share and not unsupported(accounts)
