"""Scripts that launch verl: three that are written for these tests, and verl's own, which are not in the project."""

import re
from dataclasses import dataclass, field
from typing import Any

LAUNCHER = re.compile(r"(RAY_ADDRESS=\S+ ray job submit .*\n-- )?python3 -m \S+\.main_\w+")
KEEPS_ALL = "trainer.max_actor_ckpt_to_keep"  # by default verl does, and moerl does not


@dataclass(frozen=True)
class Example:
    """A script, and what a reader of it expects of its recipe."""

    expected: dict[str, Any]
    unsupported: set[str] = field(default_factory=set)
    text: str = ""
    upstream: str = ""
    """GitHub's OWNER/REPOSITORY/COMMIT/PATH of a script with no `text`. Its copy is under MOERL_TEST_DATA/data."""
    is_dense: bool = False
    fits: bool = True
    """Whether the job fits its GPUs as it is translated."""


def _script(settings):
    common = """
        algorithm.adv_estimator=grpo "$W.model.path=$HOME/base" $W.rollout.name=vllm $W.actor.use_dynamic_bsz=true
        data.train_files="['$HOME/sums/train.parquet']" data.val_files=$HOME/sums/test.parquet
        trainer.logger='["console"]' trainer.save_freq=25 trainer.max_actor_ckpt_to_keep=3 trainer.test_freq=25
    """
    return f"W=actor_rollout_ref\npython3 -m verl.trainer.main_ppo {' '.join(f'{common} {settings}'.split())}"


OWN = {
    "gspo": Example(
        text=_script("""
            $W.actor.policy_loss.loss_mode=gspo $W.actor.clip_ratio_low=2e-4 $W.actor.clip_ratio_high=5e-4
            $W.actor.loss_agg_mode=seq-mean-token-mean data.train_batch_size=64 $W.actor.ppo_mini_batch_size=32
            $W.rollout.n=6 data.max_response_length=3000 trainer.total_epochs=2 trainer.val_before_train=false
            model_engine=megatron $W.actor.megatron.expert_model_parallel_size=8 $W.actor.megatron.param_offload=true
            $W.actor.megatron.tensor_model_parallel_size=2 $W.rollout.tensor_model_parallel_size=4
            $W.rollout.val_kwargs.temperature=0.7 $W.rollout.val_kwargs.top_p=0.8 trainer.experiment_name=sums
        """),
        expected={
            "objective.name": "gspo",
            "objective.clip_low": 2e-4,
            "objective.clip_high": 5e-4,
            "objective.aggregation": "sequence",
            "train.updates_per_step": 2,
            "train.epochs": 2,
            "eval.at_start": False,
            "eval.top_p": 0.8,
            "parallel.expert": 8,
            "offload.trainer": True,
            "name": "sums",
        },
    ),
    "dapo": Example(
        text=_script("""
            $W.actor.clip_ratio_high=0.3 $W.actor.clip_ratio_c=5 data.train_batch_size=48 data.gen_batch_size=96
            $W.actor.ppo_mini_batch_size=48 $W.rollout.n=4 data.max_response_length=4000 data.truncation=right
            algorithm.filter_groups.enable=true algorithm.filter_groups.metric=acc
            algorithm.filter_groups.max_num_gen_batches=2 algorithm.rollout_correction.rollout_is=token
            +reward.reward_kwargs.overlong_buffer_cfg='{enable:true,len:1000,penalty_factor:1}'
            +$W.rollout.quantization=fp8 $W.actor.fsdp_config.optimizer_offload=true trainer.nnodes=2
        """),
        expected={
            "objective.name": "dapo",
            "objective.clip_high": 0.3,
            "objective.dual_clip": 5,
            "objective.dynamic_sampling_rounds": 4,
            "objective.overlong_buffer": 0.25,
            "mismatch.correction": "token",
            "rollout.quantization": "fp8",
            "cluster.nodes": 2,
        },
        unsupported={"data.truncation"},
    ),
    "grpo": Example(
        text=_script("""
            data.train_batch_size=32 $W.actor.ppo_mini_batch_size=32 $W.actor.ppo_epochs=2 $W.rollout.n=4
            $W.actor.use_kl_loss=true $W.actor.kl_loss_coef=0.02 $W.actor.entropy_coeff=0.001
            $W.model.lora_rank=4 $W.model.target_modules=[q_proj,v_proj] trainer.n_gpus_per_node=4
        """),
        expected={
            "objective.name": "grpo",
            "objective.kl_coef": 0.02,
            "entropy.bonus_coef": 0.001,
            "train.passes": 2,
            "lora.targets": ["q_proj", "v_proj"],
            "cluster.max_gpus": 4,
        },
        is_dense=True,
    ),
}

UPSTREAM = {
    "verl-gspo": Example(
        upstream="verl-project/verl/73e25e8b987c/examples/gspo_trainer/run_qwen3_30b_a3b_megatron.sh",
        expected={
            "objective.name": "gspo",
            "objective.clip_high": 4e-4,
            "objective.aggregation": "sequence",
            "objective.dual_clip": None,
            "rollout.prompts_per_step": 256,
            "rollout.group_size": 16,
            "train.updates_per_step": 8,
            "train.epochs": 10,
            "eval.at_start": False,
            "eval.top_p": 0.7,
            "parallel.expert": 8,
            "cluster.rollout_tensor": 4,
            "name": "qwen3_30b_a3b_vllm_megatron",
        },
        unsupported={KEEPS_ALL},
    ),
    "verl-gspo-older": Example(
        upstream="verl-project/verl/90c69e4de467/examples/gspo_trainer/test_gspo_qwen30b_a3b_ep.sh",
        expected={
            "objective.aggregation": "token",
            "objective.overlong_buffer": 0.5,
            "objective.kl_coef": 0,
            "optimizer.warmup_steps": 10,
            "train.steps": 300,
            "parallel.tensor": 4,
        },
        unsupported={KEEPS_ALL, "data.truncation"},
    ),
    "verl-dapo": Example(
        upstream="verl-project/verl-recipe/23267bd46864/dapo/run_dapo_qwen3_moe_30b_vllm_fp8_rollout.sh",
        expected={
            "objective.name": "dapo",
            "objective.clip_high": 0.28,
            "objective.dual_clip": 10,
            "objective.dynamic_sampling_rounds": 30,
            "objective.overlong_buffer": 512 / 20480,
            "mismatch.correction": "token",
            "rollout.quantization": "fp8",
            "train.max_tokens_per_microbatch": 4 * 21504,
            "eval.temperature": 0.6,
            "cluster.nodes": 2,
            "checkpoint.keep": 5,
        },
    ),
    "verl-grpo": Example(
        upstream="verl-project/verl/cfc788bb3c76/examples/grpo_trainer/run_qwen3_8b_fsdp.sh",
        expected={"objective.name": "grpo", "objective.kl_coef": 0.001, "rollout.group_size": 5, "train.epochs": 15},
        unsupported={KEEPS_ALL},
        is_dense=True,
        fits=False,  # FSDP shards the weights, the gradients and the reference model, and data parallelism does not
    ),
    "verl-grpo-lora": Example(
        upstream="verl-project/verl/cfc788bb3c76/examples/tuning/lora/run_qwen3_30b_a3b_megatron.sh",
        expected={"lora.rank": 32, "lora.alpha": 64, "lora.targets": "all", "parallel.context": 2},
        unsupported={KEEPS_ALL},
    ),
}
