"""How the values of verl's settings become those of moerl's keys, wherever that is more than a copy.

A rule must read a setting only if verl would use it too, because those that it leaves unread are reported as unused.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moerl.config.equivalents import full_name
from moerl.config.section import ENDLESS
from moerl.errors import InputError
from moerl.migration.arguments import Setting, default_of

KEEP: Any = object()
"""The value that leaves a key at moerl's default."""

_CORRECTION = "algorithm.rollout_correction"
_OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"
_AGGREGATIONS = {"token-mean": "token", "seq-mean-token-mean": "sequence", "seq-mean-token-sum-norm": "constant"}
_MEGATRON_MODULES = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}
_UNLIMITED_ROUNDS = 10
_KEPT_SET = "The trainer normalises over the tokens that the sampler kept. verl's uses the whole vocabulary"


class Verl:
    """verl's settings: the user's, or else the defaults. It notes which are read."""

    def __init__(self, settings: list[Setting]) -> None:
        self.given = {setting.name: setting for setting in sorted(settings, key=lambda each: each.value is not None)}
        """The user's settings by their names in the table. Of synonyms, it has the last that is not null."""
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return default_of(name) if name not in self.given or self.is_null(name) else self.given[name].value

    def is_null(self, name: str) -> bool:
        """Return whether the user set this to null or deleted it."""
        return name in self.given and self.given[name].value is None

    def positive(self, name: str) -> int:
        if (value := self[name]) <= 0:
            raise InputError(f"{full_name(name)} is {value}, but must be above 0.")
        return value


@dataclass(frozen=True)
class Outcome:
    """A key's value, with what the user should know about it."""

    value: Any
    remark: str | None = None
    lost: tuple[str, ...] = ()
    """The settings that the value does not honour. The remark then says why."""


Rule = Callable[[Verl], Any]
"""A function that returns a key's value, `KEEP` or an `Outcome`."""
RULES: dict[str, Rule] = {}


def _rule(key: str) -> Callable[[Rule], Rule]:
    return lambda rule: RULES.setdefault(key, rule)


def _lost(name: str, reason: str, instead: Any = KEEP) -> Outcome:
    return Outcome(instead, reason, (name,))


def _only_for(mode: str, name: str) -> Rule:
    """The rule that copies a setting which only one of verl's losses uses."""
    return lambda verl: verl[name] if _loss(verl) == mode else KEEP


def _loss(verl: Verl) -> str:
    return verl["actor.policy_loss.loss_mode"]


def _prompt_tokens(verl: Verl) -> int:
    limit = verl.positive("data.max_prompt_length")
    return min(limit, verl["rollout.prompt_length"] or limit)


def _response_tokens(verl: Verl) -> int:
    usual = verl.positive("data.max_response_length")
    return verl["rollout.response_length"] or usual


@_rule("run_dir")
def _run_dir(verl: Verl) -> str:
    return (
        verl["trainer.default_local_dir"]
        or f"checkpoints/{verl['trainer.project_name']}/{verl['trainer.experiment_name']}"
    )


@_rule("data.train")
def _training_files(verl: Verl) -> str | list[str]:
    files = verl["data.train_files"]
    return files[0] if len(files) == 1 else files


@_rule("data.eval")
def _held_out_sets(verl: Verl) -> dict[str, str]:
    """Name each set after its file, or after its folder where the file has only a split's name."""
    files, sets = verl["data.val_files"], dict[str, str]()
    for file in [] if verl.is_null("data.val_files") else files:
        path = Path(file)
        is_split = path.stem in ("train", "test", "val", "valid", "validation", "dev")
        stem = re.sub(r"\W+", "-", path.parent.name if is_split else path.stem).strip("-") or "test"
        names = (stem, *(f"{stem}-{number}" for number in range(2, len(files) + 1)))
        sets[next(name for name in names if name not in sets)] = file
    return sets


@_rule("data.skip")
def _overlong_prompts(verl: Verl) -> Any:
    if verl["data.filter_overlong_prompts"]:
        return ["overlong"]
    if verl["data.truncation"] == "error":
        return []
    return _lost("data.truncation", "moerl never cuts a prompt, so overlong ones are left out", ["overlong"])


@_rule("reward.correctness")
def _reward(verl: Verl) -> Any:
    if path := verl["reward.custom_reward_function.path"]:
        place = path.removeprefix("pkg://").replace("/", ".") if path.startswith("pkg://") else path
        return f"{place.removeprefix('file://')}:{verl['reward.custom_reward_function.name']}"
    remark = (
        "verl chooses a grader by each row's data_source. moerl's math pays 1 for a right, marked answer and otherwise "
        "0. For other tasks or scores, name code, exact, or your function as FILE.py:FUNCTION"
    )
    return Outcome("math", remark)


@_rule("rollout.group_size")
def _group_size(verl: Verl) -> Any:
    if (size := verl.positive("rollout.n")) == 1:
        return _lost("rollout.n", "Advantages come from comparing a group's responses, so it needs at least two")
    return size


@_rule("rollout.max_new_tokens")
def _max_new_tokens(verl: Verl) -> Any:
    tokens = _response_tokens(verl)
    if (whole := verl["rollout.max_model_len"]) and whole < _prompt_tokens(verl) + tokens:
        return _lost("rollout.max_model_len", "A response's limit is the same after a prompt of any length", tokens)
    return Outcome(tokens, "With the longest prompt, that fits max_model_len") if whole else tokens


@_rule("objective.name")
def _objective(verl: Verl) -> Any:
    if (mode := _loss(verl)) in ("gspo", "cispo", "sapo"):
        return mode
    if mode in ("vanilla", "clip_cov", "kl_cov"):
        return "dapo" if verl["algorithm.filter_groups.enable"] else "grpo"
    reason = "moerl has no such loss. You can name your own as FILE.py:FUNCTION"
    return _lost("actor.policy_loss.loss_mode", reason, "grpo")


@_rule("objective.advantage")
def _advantage(verl: Verl) -> Any:
    estimator = verl["algorithm.adv_estimator"].removesuffix("_vectorized")
    if estimator == "grpo":
        return "zscore" if verl["algorithm.norm_adv_by_std_in_grpo"] else "mean"
    if estimator == "rloo":
        return "rloo"
    return _lost("algorithm.adv_estimator", "moerl has no critic, and only the estimators grpo and rloo", "zscore")


@_rule("objective.aggregation")
def _aggregation(verl: Verl) -> Any:
    if _loss(verl) == "sapo":
        has_terms = (verl["actor.use_kl_loss"] and verl["actor.kl_loss_coef"]) or verl["actor.entropy_coeff"]
        if has_terms and verl["actor.loss_agg_mode"] != "seq-mean-token-mean":
            return _lost("actor.loss_agg_mode", "Under SAPO, verl applies it to the KL and entropy alone", "sequence")
        return "sequence"
    if (mode := verl["actor.loss_agg_mode"]) not in _AGGREGATIONS:
        reason = "moerl does not sum losses. Dividing by a constant differs only in the gradient's scale"
        return _lost("actor.loss_agg_mode", reason, "constant")
    if _loss(verl) == "gspo" and mode != "seq-mean-token-mean":
        return Outcome(_AGGREGATIONS[mode], "The paper's GSPO, like that of verl 0.6, has sequence here")
    return _AGGREGATIONS[mode]


def _clip(verl: Verl, side: str) -> Any:
    if _loss(verl) in ("sapo", "kl_cov"):
        return None
    name = f"actor.clip_ratio_{side}"
    if verl.is_null(name):
        verl.read.add(name)
        name = "actor.clip_ratio"
    clip = verl[name]
    if _loss(verl) == "gspo" and clip >= 0.1:
        reason = "GSPO's ratio would hardly ever reach so wide a clip. The published ones are 3e-4 and 4e-4"
        return _lost(name, reason, None)
    return None if side == "low" and clip >= 1 else clip  # a ratio is never below 0


@_rule("objective.dynamic_sampling_rounds")
def _dynamic_sampling(verl: Verl) -> Any:
    if not verl["algorithm.filter_groups.enable"]:
        return 1
    batch, most = verl.positive("data.train_batch_size"), verl["algorithm.filter_groups.max_num_gen_batches"]
    drawn = max(verl["data.gen_batch_size"] or batch, batch)
    rounds = max(2, math.ceil(most * drawn / batch)) if most > 0 else _UNLIMITED_ROUNDS
    # The whole reward is the correctness unless it has a penalty.
    whole = () if verl[f"{_OVERLONG}.enable"] else ("reward", "seq_reward")
    if verl["algorithm.filter_groups.metric"] not in ("acc", "score", *whole):
        reason = "Groups are filtered by correctness, before any penalty or auxiliary reward"
        return _lost("algorithm.filter_groups.metric", reason, rounds)
    who = "verl's main_ppo" if most > 0 else "verl"
    return Outcome(rounds, f"{who} has no limit. At moerl's, tied groups fill the batch")


@_rule("objective.overlong_buffer")
def _overlong_buffer(verl: Verl) -> Any:
    if not verl[f"{_OVERLONG}.enable"] or (factor := verl[f"{_OVERLONG}.penalty_factor"]) == 0:
        return 0.0
    if (manager := verl.given.get("reward.reward_manager.name")) and manager.value not in ("dapo", None):
        return Outcome(0.0, "Only verl's dapo reward manager applies the penalty")
    longest = _response_tokens(verl)
    share = (verl[f"{_OVERLONG}.len"] or 0) / longest
    if factor not in (None, 1):
        return _lost(f"{_OVERLONG}.penalty_factor", "The penalty always grows to 1", share)
    if verl["reward.reward_kwargs.max_resp_len"] not in (None, longest):
        return _lost("reward.reward_kwargs.max_resp_len", "The buffer always ends at rollout.max_new_tokens", share)
    unless = "verl applies it only under the dapo reward manager, which main_dapo has by default and main_ppo has not"
    return share if manager else Outcome(share, unless)


@_rule("objective.kl_coef")
def _kl_coef(verl: Verl) -> Any:
    if verl["actor.use_kl_loss"] and (coef := verl["actor.kl_loss_coef"]):
        if verl["actor.kl_loss_type"] not in ("low_var_kl", "k3"):
            return _lost("actor.kl_loss_type", "In the loss, the estimator is always k3", coef)
        return coef
    if not (verl["algorithm.use_kl_in_reward"] and (coef := verl["algorithm.kl_ctrl.kl_coef"])):
        return 0.0
    lost = tuple(
        name
        for name, usual in (("algorithm.kl_ctrl.type", ("fixed",)), ("algorithm.kl_penalty", ("kl", "k1")))
        if verl[name] not in usual
    )
    return Outcome(coef, "In the reward, the KL is k1 with a fixed weight", lost) if lost else coef


@_rule("objective.kl_in")
def _kl_in(verl: Verl) -> Any:
    if not (verl["algorithm.use_kl_in_reward"] and verl["algorithm.kl_ctrl.kl_coef"]):
        return "loss"
    if verl["actor.use_kl_loss"] and verl["actor.kl_loss_coef"]:
        return _lost("algorithm.use_kl_in_reward", "The KL goes into the loss or the reward, but not both", "loss")
    return "reward"


def _bounds(verl: Verl, name: str) -> list[float]:
    """A threshold of verl's, which is one upper bound or LOWER_UPPER."""
    try:
        bounds = [float(bound) for bound in str(verl[name]).split("_", 1)]
    except ValueError:
        bounds = []
    if not bounds or not all(0 <= bound < math.inf for bound in bounds) or not bounds[-1]:
        raise InputError(f"{name} is {verl[name]!r}, but must be a positive number, or two as in 0.5_5.0.")
    return bounds


def _ratio_bounds(verl: Verl) -> list[float]:
    """The bounds of the importance weights, or none if there is no correction."""
    if verl[f"{_CORRECTION}.rollout_is"]:
        return _bounds(verl, f"{_CORRECTION}.rollout_is_threshold")
    return [cap] if (cap := verl["actor.tis_imp_ratio_cap"] or 0) > 0 else []


@_rule("mismatch.correction")
def _correction(verl: Verl) -> Any:
    if not (bounds := _ratio_bounds(verl)):
        return Outcome("none", "moerl's own default is token, which corrects for the sampler's other probabilities")
    level = verl[f"{_CORRECTION}.rollout_is"] or "token"
    if len(bounds) == 1:
        return level
    if level != "token":
        return _lost(f"{_CORRECTION}.rollout_is", "Masking between two bounds works on tokens only", "icepop")
    return "icepop"


@_rule("mismatch.geometric_range")
def _geometric_range(verl: Verl) -> Any:
    if not (criterion := verl[f"{_CORRECTION}.rollout_rs"]):
        return None
    if criterion not in ("seq_mean_k1", "geometric"):
        return _lost(f"{_CORRECTION}.rollout_rs", "Of the masks on whole responses, moerl has only seq_mean_k1")
    bounds = _bounds(verl, f"{_CORRECTION}.rollout_rs_threshold")
    low, high = bounds if len(bounds) == 2 else (1 / bounds[0], bounds[0])
    if not math.isclose(high - 1, 1 - low, rel_tol=0.05):
        reason = "The range is always the same on both sides of 1"
        return _lost(f"{_CORRECTION}.rollout_rs_threshold", reason, round(high - 1, 9))
    return round(high - 1, 9)


@_rule("entropy.bonus_coef")
def _entropy_bonus(verl: Verl) -> Any:
    if (coef := verl["actor.entropy_coeff"]) and (mode := verl["actor.loss_agg_mode"]) != "token-mean":
        return Outcome(coef, f"It weighs the mean over tokens. verl averages entropy by {mode}")
    return coef


@_rule("router.replay")
def _replay(verl: Verl) -> Any:
    if (mode := verl["actor.megatron.router_replay.mode"]) == "disabled":
        return Outcome("none", "moerl's own default is rollout (R3), which keeps a mixture of experts more stable")
    return {"R3": "rollout", "R2": "trainer"}.get(mode, mode)


@_rule("optimizer.warmup_steps")
def _warmup_steps(verl: Verl) -> Any:
    if (steps := verl["actor.optim.lr_warmup_steps"]) > 0:
        return steps
    if not (ratio := verl["actor.optim.lr_warmup_steps_ratio"]):
        return 0
    if total := verl["trainer.total_training_steps"]:
        return int(ratio * total)
    if (rows := _count_rows(verl["data.train_files"])) is None:
        reason = "The steps depend on data.train_files, which could not be read. Set optimizer.warmup_steps yourself"
        return _lost("actor.optim.lr_warmup_steps_ratio", reason)
    total = rows // verl.positive("data.train_batch_size") * verl["trainer.total_epochs"]
    return Outcome(int(ratio * total), f"That share of main_ppo's {total:,} steps, for the {rows:,} rows in the files")


@_rule("train.epochs")
def _epochs(verl: Verl) -> Any:
    epochs, batch = verl["trainer.total_epochs"], verl.positive("data.train_batch_size")
    if verl["algorithm.filter_groups.enable"] and (drawn := verl["data.gen_batch_size"] or batch) > batch:
        remark = f"As in main_ppo. main_dapo counts the {drawn:,} problems that it draws for a step"
        return Outcome(epochs, f"{remark}, which comes to train.epochs={epochs * batch / drawn:.3g} at most")
    if (rows := _count_rows(verl["data.train_files"])) and rows % batch:
        ours, theirs = math.ceil(rows * epochs / batch), rows // batch * epochs
        if (ours := min(ours, verl["trainer.total_training_steps"] or ours)) > theirs:
            remark = f"That is {ours:,} steps. verl drops each epoch's partial batch, and takes {theirs:,}"
            return Outcome(epochs, remark)
    return epochs


@_rule("train.steps")
def _steps(verl: Verl) -> Any:
    if (steps := verl["trainer.total_training_steps"]) is None:
        return KEEP
    if verl["actor.optim.lr_scheduler_type"] == "cosine":
        return Outcome(steps, "If train.epochs ends the run first, so does the cosine. verl's would still span these")
    return steps


def _count_rows(files: list[str]) -> int | None:
    import pyarrow
    import pyarrow.parquet

    try:  # a Path, so that a name is never taken for an address
        return sum(pyarrow.parquet.read_metadata(Path(file).expanduser().absolute()).num_rows for file in files)
    except (OSError, RuntimeError, pyarrow.ArrowException):
        return None


@_rule("optimizer.min_lr")
def _min_lr(verl: Verl) -> Any:
    if verl["actor.optim.lr_scheduler_type"] != "cosine":
        return KEEP
    return verl["actor.optim.min_lr"] or float(f"{verl['actor.optim.min_lr_ratio'] * verl['actor.optim.lr']:.9g}")


def _betas(verl: Verl) -> list[float]:
    if len(betas := verl["actor.optim.betas"]) != 2:
        raise InputError(f"{full_name('actor.optim.betas')} is {betas}, but must be two numbers.")
    return betas


@_rule("train.updates_per_step")
def _updates_per_step(verl: Verl) -> int:
    batch, mini_batch = verl.positive("data.train_batch_size"), verl.positive("actor.ppo_mini_batch_size")
    if batch % mini_batch:
        name = full_name("actor.ppo_mini_batch_size")
        raise InputError(f"{name} is {mini_batch}, but must divide data.train_batch_size, which is {batch}.")
    return batch // mini_batch


@_rule("train.max_tokens_per_microbatch")
def _micro_batch(verl: Verl) -> Any:
    longest = _prompt_tokens(verl) + _response_tokens(verl)
    if not verl["actor.use_dynamic_bsz"]:
        return max(longest, 8192)
    # verl's budget is for one of the ranks that share a sequence.
    return max(longest, verl["actor.ppo_max_token_len_per_gpu"] * verl["actor.ulysses_sequence_parallel_size"])


@_rule("eval.every")
def _evaluation_interval(verl: Verl) -> Any:
    if (steps := verl["trainer.test_freq"]) > 0:
        return steps
    return Outcome(ENDLESS, "moerl still evaluates after the last step") if _held_out_sets(verl) else KEEP


def _if_evaluation_samples(name: str, convert: Callable[[Any], Any]) -> Rule:
    """The rule for a setting that greedy decoding does not use."""
    return lambda verl: convert(verl[name]) if verl["rollout.val_kwargs.temperature"] else KEEP


@_rule("wandb.project")
def _wandb_project(verl: Verl) -> Any:
    loggers = verl["trainer.logger"]
    project = verl["trainer.project_name"] if "wandb" in loggers else None
    if others := sorted(set(loggers) - {"console", "tensorboard", "file", "wandb"}):
        return _lost("trainer.logger", f"moerl cannot log to {' or '.join(others)}", project)
    return project


@_rule("parallel.expert")
def _expert_parallel(verl: Verl) -> Any:
    name = "actor.megatron.expert_model_parallel_size"
    return verl[name] if name in verl.given else KEEP  # FSDP shards the experts too


def _lora_rank(verl: Verl) -> int:
    return verl["model.lora.rank"] or verl["model.lora_rank"]


@_rule("lora.alpha")
def _lora_alpha(verl: Verl) -> Any:
    return verl["model.lora.alpha" if verl["model.lora.rank"] else "model.lora_alpha"] if _lora_rank(verl) else KEEP


@_rule("lora.targets")
def _lora_targets(verl: Verl) -> Any:
    if not _lora_rank(verl):
        return KEEP
    if not verl["model.lora.rank"]:
        targets = verl["model.target_modules"]
        return "all-linear" if targets == ["all-linear"] else targets
    if set(modules := verl["model.lora.target_modules"]) == set(_MEGATRON_MODULES):
        return "all"
    if not set(modules) <= set(_MEGATRON_MODULES):
        reason = f"Of Megatron's names, only {', '.join(_MEGATRON_MODULES)} translate. Use transformers' names"
        return _lost("model.lora.target_modules", reason)
    return [target for module in modules for target in _MEGATRON_MODULES[module]]


@_rule("offload.optimizer")
def _host_adam(verl: Verl) -> bool:
    return any(
        [verl["actor.optim.override_optimizer_config.optimizer_cpu_offload"], verl["actor.fsdp_config.offload_policy"]]
    )


@_rule("offload.trainer")
def _time_sharing(verl: Verl) -> Any:
    offloads = [verl["actor.fsdp_config.param_offload"], verl["actor.fsdp_config.optimizer_offload"]]
    return True if any(offloads) and verl["actor_rollout_ref.hybrid_engine"] else "auto"


@_rule("checkpoint.every")
def _checkpoint_interval(verl: Verl) -> Any:
    if (steps := verl["trainer.save_freq"]) > 0:
        return steps
    return _lost("trainer.save_freq", "moerl always saves checkpoints, so that a run can resume")


@_rule("checkpoint.keep")
def _kept_checkpoints(verl: Verl) -> Any:
    if verl["trainer.save_freq"] <= 0:
        return KEEP
    if (kept := verl["trainer.max_actor_ckpt_to_keep"] or 0) > 0:
        return kept
    return _lost("trainer.max_actor_ckpt_to_keep", "moerl keeps only the newest checkpoints. Raise checkpoint.keep")


def _or_none(value: int) -> int | None:
    """verl's -1 and 0 mean off."""
    return value if value > 0 else None


RULES |= {
    "data.columns": lambda verl: {} if (column := verl["data.prompt_key"]) == "prompt" else {"prompt": column},
    "data.max_prompt_tokens": _prompt_tokens,
    "rollout.top_p": lambda verl: top_p if (top_p := verl["rollout.top_p"]) == 1 else Outcome(top_p, _KEPT_SET),
    "rollout.top_k": lambda verl: (top_k := _or_none(verl["rollout.top_k"])) and Outcome(top_k, _KEPT_SET),
    "objective.clip_low": lambda verl: _clip(verl, "low"),
    "objective.clip_high": lambda verl: _clip(verl, "high"),
    "objective.dual_clip": _only_for("vanilla", "actor.clip_ratio_c"),
    "objective.tau_positive": _only_for("sapo", "actor.tau_pos"),
    "objective.tau_negative": _only_for("sapo", "actor.tau_neg"),
    "entropy.clip_cov_fraction": _only_for("clip_cov", "actor.policy_loss.clip_cov_ratio"),
    "entropy.clip_cov_min": _only_for("clip_cov", "actor.policy_loss.clip_cov_lb"),
    "entropy.clip_cov_max": _only_for("clip_cov", "actor.policy_loss.clip_cov_ub"),
    "entropy.kl_cov_fraction": _only_for("kl_cov", "actor.policy_loss.kl_cov_ratio"),
    "entropy.kl_cov_coef": _only_for("kl_cov", "actor.policy_loss.ppo_kl_coef"),
    "mismatch.cap": lambda verl: bounds[-1] if (bounds := _ratio_bounds(verl)) else KEEP,
    "mismatch.floor": lambda verl: bounds[0] if len(bounds := _ratio_bounds(verl)) == 2 else KEEP,
    "router.freeze_after": lambda verl: 0 if verl["model.override_config.moe_config.freeze_moe_router"] else None,
    "optimizer.beta1": lambda verl: _betas(verl)[0],
    "optimizer.beta2": lambda verl: _betas(verl)[1],
    "train.recompute": lambda verl: "auto" if verl["model.enable_gradient_checkpointing"] else False,
    "eval.max_problems": lambda verl: _or_none(verl["data.val_max_samples"]),
    "eval.top_p": _if_evaluation_samples("rollout.val_kwargs.top_p", float),
    "eval.top_k": _if_evaluation_samples("rollout.val_kwargs.top_k", _or_none),
    "lora.rank": _lora_rank,
    "offload.activations": lambda verl: verl["model.enable_activation_offload"] or "auto",
}
