"""The table of verl's, TRL's and slime's settings, and what becomes of each in moerl.

It drives `moerl from-verl`, the tables of docs/migrating.md and the hint for an unknown key. verl's names are those of
release 0.9.1, less the `actor_rollout_ref.` before `actor`, `model`, `ref` and `rollout`. After a change here, run
`python tools/migration_page.py`.
"""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

VERL_RELEASE = "0.9.1"
WORKERS = "actor_rollout_ref"
WORKER_SECTIONS = ("actor", "model", "ref", "rollout")


@dataclass(frozen=True)
class Equivalent:
    """One of moerl's keys, with the settings that it stands for in the other trainers."""

    key: str
    verl: dict[str, Any] = field(default_factory=dict)
    """verl's settings, each with its default, or with its type if that default is null. `moerl/migration/rules.py` has
    the conversion, unless it is a copy of the only setting."""
    trl: str = ""
    """Arguments of `GRPOConfig` or `GRPOTrainer`, between spaces."""
    slime: str = ""
    note: str = ""


@dataclass(frozen=True)
class Unnecessary:
    """Settings of verl's that a moerl recipe does without, whatever their values."""

    patterns: str
    """Shell-style patterns, between spaces."""
    reason: str


@dataclass(frozen=True)
class Unsupported:
    """Settings of verl's for something that moerl lacks, or does in a way that does not translate."""

    patterns: str
    reason: str
    harmless: tuple[Any, ...] | None = (False,)
    """The values, beside null, that ask for nothing which moerl lacks. None if even null is passed on as a value."""
    switch: str | None = None
    """The setting without which verl ignores all of these too."""


_CORRECTION = "algorithm.rollout_correction"
_OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"
_LAYERS = "actor.megatron.override_transformer_config"
_HOST_ADAM = "actor.optim.override_optimizer_config"

# One row to a line, where it fits, reads better as a table.
# fmt: off
EQUIVALENTS = (
    Equivalent("run_dir", {"trainer.default_local_dir": str, "trainer.project_name": "verl_examples"},
               "output_dir", "--save --load", "It must not hold another trainer's checkpoints"),
    Equivalent("name", {"trainer.experiment_name": "gsm8k"}, "run_name", "--wandb-group"),
    Equivalent("seed", {"data.seed": int}, "seed", "--seed --rollout-seed"),
    Equivalent("model.path", {"model.path": "~/models/deepseek-llm-7b-chat"}, "model", "--hf-checkpoint"),
    Equivalent("data.train", {"data.train_files": ["~/data/rlhf/gsm8k/train.parquet"]},
               "train_dataset", "--prompt-data"),
    Equivalent("data.eval", {"data.val_files": ["~/data/rlhf/gsm8k/test.parquet"]},
               "eval_dataset", "--eval-prompt-data", "Each file is a named set"),
    Equivalent("data.columns", {"data.prompt_key": "prompt"}, slime="--input-key --label-key"),
    Equivalent("data.max_prompt_tokens", {"data.max_prompt_length": 512, "rollout.prompt_length": int},
               slime="--rollout-max-prompt-len"),
    Equivalent("data.skip", {"data.filter_overlong_prompts": False, "data.truncation": "error"},
               note="A prompt is never cut"),
    Equivalent("data.chat_template_kwargs", {"data.apply_chat_template_kwargs": {}},
               "chat_template_kwargs", "--apply-chat-template-kwargs"),
    Equivalent("reward.correctness",
               {"reward.custom_reward_function.path": str, "reward.custom_reward_function.name": "compute_score"},
               "reward_funcs", "--custom-rm-path --rm-type"),
    Equivalent("reward.auxiliary", trl="reward_weights", note="For every reward but the first"),
    Equivalent("environment.tools", trl="tools"),
    Equivalent("environment.agent", slime="--custom-generate-function-path"),
    Equivalent("rollout.prompts_per_step", {"data.train_batch_size": 1024},
               "generation_batch_size", "--rollout-batch-size", "TRL counts responses, so divide by the group's size"),
    Equivalent("rollout.group_size", {"rollout.n": 1}, "num_generations", "--n-samples-per-prompt"),
    Equivalent("rollout.max_new_tokens",
               {"data.max_response_length": 512, "rollout.response_length": int, "rollout.max_model_len": int},
               "max_completion_length", "--rollout-max-response-len", "verl's `max_model_len` also counts the prompt"),
    Equivalent("rollout.temperature", {"rollout.temperature": 1.0}, "temperature", "--rollout-temperature"),
    Equivalent("rollout.top_p", {"rollout.top_p": 1.0}, "top_p", "--rollout-top-p"),
    Equivalent("rollout.top_k", {"rollout.top_k": -1}, "top_k", "--rollout-top-k", "Off is `null`"),
    Equivalent("rollout.stop", slime="--rollout-stop"),
    Equivalent("rollout.max_staleness", slime="--partial-rollout"),
    Equivalent("rollout.quantization", {"rollout.quantization": str}),
    Equivalent("rollout.kv_cache_dtype", {"rollout.engine_kwargs.vllm.kv_cache_dtype": str}),
    Equivalent("objective.name", {"actor.policy_loss.loss_mode": "vanilla"},
               "loss_type importance_sampling_level", "--advantage-estimator",
               "verl's `vanilla` is `grpo`, or `dapo` with dynamic sampling"),
    Equivalent("objective.advantage", {"algorithm.adv_estimator": "gae", "algorithm.norm_adv_by_std_in_grpo": True},
               "scale_rewards", "--disable-grpo-std-normalization",
               "`zscore` divides by the group's standard deviation, and `mean` does not"),
    Equivalent("objective.aggregation", {"actor.loss_agg_mode": "token-mean"},
               "loss_type", "--calculate-per-token-loss",
               "`token-mean` is `token`, `seq-mean-token-mean` is `sequence`, `seq-mean-token-sum-norm` is `constant`"),
    Equivalent("objective.clip_low", {"actor.clip_ratio_low": 0.2, "actor.clip_ratio": 0.2}, "epsilon", "--eps-clip"),
    Equivalent("objective.clip_high", {"actor.clip_ratio_high": 0.2, "actor.clip_ratio": 0.2},
               "epsilon_high", "--eps-clip-high"),
    Equivalent("objective.dual_clip", {"actor.clip_ratio_c": 3.0}, "delta", "--eps-clip-c"),
    Equivalent("objective.tau_positive", {"actor.tau_pos": 1.0}, "sapo_temperature_pos"),
    Equivalent("objective.tau_negative", {"actor.tau_neg": 1.05}, "sapo_temperature_neg"),
    Equivalent("objective.dynamic_sampling_rounds",
               {"algorithm.filter_groups.enable": False, "algorithm.filter_groups.metric": "reward",
                "algorithm.filter_groups.max_num_gen_batches": 0, "data.gen_batch_size": int},
               slime="--dynamic-sampling-filter-path", note="Groups are filtered by correctness"),
    Equivalent("objective.overlong_buffer",
               {f"{_OVERLONG}.enable": bool, f"{_OVERLONG}.len": int, f"{_OVERLONG}.penalty_factor": float,
                "reward.reward_kwargs.max_resp_len": int},
               note="A share of the longest response"),
    Equivalent("objective.kl_coef",
               {"actor.use_kl_loss": False, "actor.kl_loss_coef": 0.001, "actor.kl_loss_type": "low_var_kl",
                "algorithm.kl_ctrl.kl_coef": 0.001, "algorithm.kl_ctrl.type": "fixed", "algorithm.kl_penalty": "kl"},
               "beta", "--kl-loss-coef --kl-coef", "The estimator is k3 in the loss, and k1 in the reward"),
    Equivalent("objective.kl_in", {"algorithm.use_kl_in_reward": False}, slime="--use-kl-loss"),
    Equivalent("entropy.bonus_coef", {"actor.entropy_coeff": 0.0}, "entropy_coef", "--entropy-coef"),
    Equivalent("entropy.bonus_target", trl="entropy_target use_adaptive_entropy"),
    Equivalent("entropy.clip_cov_fraction", {"actor.policy_loss.clip_cov_ratio": 0.0002}),
    Equivalent("entropy.clip_cov_min", {"actor.policy_loss.clip_cov_lb": 1.0}),
    Equivalent("entropy.clip_cov_max", {"actor.policy_loss.clip_cov_ub": 5.0}),
    Equivalent("entropy.kl_cov_fraction", {"actor.policy_loss.kl_cov_ratio": 0.0002}),
    Equivalent("entropy.kl_cov_coef", {"actor.policy_loss.ppo_kl_coef": 0.1}),
    Equivalent("mismatch.correction", {f"{_CORRECTION}.rollout_is": str, "actor.tis_imp_ratio_cap": float},
               "vllm_importance_sampling_mode vllm_importance_sampling_correction", "--use-tis"),
    Equivalent("mismatch.cap", {f"{_CORRECTION}.rollout_is_threshold": "2.0"},
               "vllm_importance_sampling_clip_max", "--tis-clip"),
    Equivalent("mismatch.floor", {f"{_CORRECTION}.rollout_is_threshold": "2.0"},
               note="verl's `LOWER_UPPER` is `icepop`"),
    Equivalent("mismatch.geometric_range",
               {f"{_CORRECTION}.rollout_rs": str, f"{_CORRECTION}.rollout_rs_threshold": str},
               note="For `seq_mean_k1`"),
    Equivalent("mismatch.score_centering", slime="--use-score-centering"),
    Equivalent("mismatch.centering_top_k", slime="--score-centering-top-k"),
    Equivalent("router.replay", {"actor.megatron.router_replay.mode": "disabled"},
               slime="--use-rollout-routing-replay --use-routing-replay", note="R3 is `rollout`, and R2 is `trainer`"),
    Equivalent("router.freeze_after", {"model.override_config.moe_config.freeze_moe_router": bool}),
    Equivalent("router.balance_coef", trl="router_aux_loss_coef"),
    Equivalent("optimizer.lr", {"actor.optim.lr": 1e-6}, "learning_rate", "--lr"),
    Equivalent("optimizer.schedule", {"actor.optim.lr_scheduler_type": "constant"},
               "lr_scheduler_type", "--lr-decay-style"),
    Equivalent("optimizer.warmup_steps", {"actor.optim.lr_warmup_steps": -1, "actor.optim.lr_warmup_steps_ratio": 0.0},
               "warmup_steps", note="TRL counts updates"),
    Equivalent("optimizer.min_lr", {"actor.optim.min_lr_ratio": 0.0, "actor.optim.min_lr": 0.0}),
    Equivalent("optimizer.weight_decay", {"actor.optim.weight_decay": 0.01}, "weight_decay", "--weight-decay"),
    Equivalent("optimizer.beta1", {"actor.optim.betas": [0.9, 0.999]}, "adam_beta1", "--adam-beta1"),
    Equivalent("optimizer.beta2", {"actor.optim.betas": [0.9, 0.999]}, "adam_beta2", "--adam-beta2"),
    Equivalent("optimizer.eps", {f"{_HOST_ADAM}.eps": float}, "adam_epsilon"),
    Equivalent("optimizer.max_grad_norm", {"actor.optim.clip_grad": 1.0}, "max_grad_norm", "--clip-grad"),
    Equivalent("train.steps", {"trainer.total_training_steps": int},
               "max_steps", "--num-rollout", "TRL counts updates"),
    Equivalent("train.epochs", {"trainer.total_epochs": 30}, "num_train_epochs", "--num-epoch",
               "verl drops each epoch's last, partial batch, and moerl does not"),
    Equivalent("train.updates_per_step", {"actor.ppo_mini_batch_size": 256},
               "steps_per_generation gradient_accumulation_steps", "--num-steps-per-rollout --global-batch-size",
               "The batch divided by verl's mini-batch, or the first of TRL's divided by the second"),
    Equivalent("train.passes", {"actor.ppo_epochs": 1}, "num_iterations"),
    Equivalent("train.max_tokens_per_microbatch",
               {"actor.ppo_max_token_len_per_gpu": 16384, "actor.use_dynamic_bsz": False},
               "per_device_train_batch_size", "--max-tokens-per-gpu",
               "In tokens, over all context-parallel ranks"),
    Equivalent("train.recompute", {"model.enable_gradient_checkpointing": True},
               "gradient_checkpointing", "--recompute-granularity"),
    Equivalent("distill.teacher", slime="--use-opd"),
    Equivalent("eval.every", {"trainer.test_freq": -1}, "eval_steps", "--eval-interval"),
    Equivalent("eval.at_start", {"trainer.val_before_train": True}, "eval_on_start", "--skip-eval-before-train"),
    Equivalent("eval.max_problems", {"data.val_max_samples": -1}),
    Equivalent("eval.samples", {"rollout.val_kwargs.n": 1}, "num_generations_eval", "--n-samples-per-eval-prompt"),
    Equivalent("eval.temperature", {"rollout.val_kwargs.temperature": 0.0}, slime="--eval-temperature"),
    Equivalent("eval.top_p", {"rollout.val_kwargs.top_p": 1.0}, slime="--eval-top-p"),
    Equivalent("eval.top_k", {"rollout.val_kwargs.top_k": -1}, slime="--eval-top-k"),
    Equivalent("eval.max_new_tokens", slime="--eval-max-response-len"),
    Equivalent("wandb.project", {"trainer.logger": ["console", "wandb"], "trainer.project_name": "verl_examples"},
               "report_to", "--use-wandb --wandb-project", "The console and TensorBoard are always on"),
    Equivalent("parallel.expert", {"actor.megatron.expert_model_parallel_size": 1},
               slime="--expert-model-parallel-size"),
    Equivalent("parallel.tensor", {"actor.megatron.tensor_model_parallel_size": 1},
               slime="--tensor-model-parallel-size"),
    Equivalent("parallel.pipeline", {"actor.megatron.pipeline_model_parallel_size": 1},
               slime="--pipeline-model-parallel-size"),
    Equivalent("parallel.context", {"actor.ulysses_sequence_parallel_size": 1}, slime="--context-parallel-size"),
    Equivalent("cluster.nodes", {"trainer.nnodes": 1}, slime="--actor-num-nodes"),
    Equivalent("cluster.max_gpus", {"trainer.n_gpus_per_node": 8}, slime="--num-gpus-per-node"),
    Equivalent("cluster.trainer_ranks", slime="--actor-num-gpus-per-node", note="Over all nodes"),
    Equivalent("cluster.rollout_ranks", slime="--rollout-num-gpus"),
    Equivalent("cluster.rollout_tensor", {"rollout.tensor_model_parallel_size": 2},
               "vllm_tensor_parallel_size", "--rollout-num-gpus-per-engine"),
    Equivalent("cluster.colocate", {f"{WORKERS}.hybrid_engine": True}, "vllm_mode", "--colocate"),
    Equivalent("lora.rank", {"model.lora_rank": 0, "model.lora.rank": 0}, "peft_config"),
    Equivalent("lora.alpha", {"model.lora_alpha": 16.0, "model.lora.alpha": 32.0}),
    Equivalent("lora.targets",
               {"model.target_modules": ["all-linear"],
                "model.lora.target_modules": ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]}),
    Equivalent("offload.optimizer",
               {f"{_HOST_ADAM}.optimizer_cpu_offload": bool, "actor.fsdp_config.offload_policy": False},
               slime="--optimizer-cpu-offload"),
    Equivalent("offload.activations", {"model.enable_activation_offload": False}),
    Equivalent("offload.trainer",
               {"actor.fsdp_config.param_offload": False, "actor.fsdp_config.optimizer_offload": False},
               "vllm_enable_sleep_mode", "--offload-train"),
    Equivalent("checkpoint.every", {"trainer.save_freq": -1}, "save_steps", "--save-interval"),
    Equivalent("checkpoint.keep", {"trainer.max_actor_ckpt_to_keep": int}, "save_total_limit"),
)

SYNONYMS = {
    "custom_reward_function.overlong_buffer": _OVERLONG,
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.overlong_buffer": _OVERLONG,
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.reward_manager.name": "reward.reward_manager.name",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.sandbox_fusion": "reward.sandbox_fusion",
    "reward_model": "reward.reward_model",
    "sandbox_fusion": "reward.sandbox_fusion",
    "actor.grad_clip": "actor.optim.clip_grad",
    "actor.optim.warmup_style": "actor.optim.lr_scheduler_type",
    "actor.optim.lr_decay_style": "actor.optim.lr_scheduler_type",
    "actor.router_replay": "actor.megatron.router_replay",
    "actor.megatron.context_parallel_size": "actor.ulysses_sequence_parallel_size",
    "actor.fsdp_config.ulysses_sequence_parallel_size": "actor.ulysses_sequence_parallel_size",
    "actor.megatron.param_offload": "actor.fsdp_config.param_offload",
    "actor.megatron.optimizer_offload": "actor.fsdp_config.optimizer_offload",
}
"""Names of settings or sections in verl's earlier releases or other back end, each with the one that the table uses."""

UNSUPPORTED = (
    Unsupported("reward.reward_model.*", "moerl serves no reward model. Call yours from a reward function",
                switch="reward.reward_model.enable"),
    Unsupported("reward.reward_manager.*", "moerl has no reward managers. It calls the function for each response",
                ("naive", "dapo", "prime", "register")),
    Unsupported("reward.custom_reward_function.reward_kwargs.*",
                "A reward function gets no extra arguments. Bind them in its file", None),
    Unsupported("reward.sandbox_fusion.*", "moerl has its own sandbox, for `reward.correctness=code`",
                switch="reward.sandbox_fusion.url"),
    Unsupported("rollout.multi_turn.*", "Tools need porting. Name plain functions in `environment.tools`",
                switch="rollout.multi_turn.enable"),
    Unsupported("data.tool_config_path data.function_tool_path",
                "Tools need porting. Name plain functions in `environment.tools`"),
    Unsupported("rollout.agent.default_agent_loop rollout.agent.agent_loop_config_path "
                "rollout.agent.custom_async_server.*",
                "An agent loop needs porting. Name yours in `environment.agent`", ("single_turn_agent",)),
    Unsupported("distillation.*", "moerl distils with a loss of its own. Set `distill.teacher`",
                switch="distillation.enabled"),
    Unsupported("trainer.v1.trainer_mode async_training.*",
                "Asynchronous RL is arranged differently. Set `rollout.max_staleness`", ("sync",)),
    Unsupported("rollout.name", "moerl samples with vLLM", ("vllm",)),
    Unsupported("rollout.engine_kwargs.*",
                "moerl sets its servers' options itself. It can attach to yours, through `rollout.servers`", ()),
    Unsupported("rollout.do_sample", "Training always samples", (True,)),
    Unsupported("rollout.ignore_eos rollout.over_sample_rate", "Every response runs to its stop token, and no further"),
    Unsupported("rollout.dtype actor.fsdp_config.dtype actor.megatron.dtype "
                "actor.fsdp_config.mixed_precision.param_dtype",
                "On a GPU, moerl computes in bfloat16", ("bfloat16", "bf16")),
    Unsupported(f"{_LAYERS}.fp8* {_HOST_ADAM}.fp8*", "moerl has no FP8 training"),
    Unsupported("actor.qat.* actor.fsdp_config.qat.* actor.megatron.qat.*", "moerl has no quantisation-aware training"),
    Unsupported("model.mtp.*", "moerl neither trains nor samples with prediction layers", switch="model.mtp.enable"),
    Unsupported("algorithm.gamma", "Rewards are not discounted", (1,)),
    Unsupported("algorithm.use_pf_ppo algorithm.pf_ppo.*", "moerl has no policy filtration",
                switch="algorithm.use_pf_ppo"),
    Unsupported(f"{_CORRECTION}.bypass_mode {_CORRECTION}.use_policy_gradient",
                "The old policy's log-probs always come from the trainer"),
    Unsupported(f"{_CORRECTION}.rollout_is_batch_normalize {_CORRECTION}.rollout_token_veto_threshold "
                f"{_CORRECTION}.rollout_rs_threshold_lower",
                "moerl has only the weights and masks of the `mismatch` section"),
    Unsupported("actor.loss_scale_factor", "The constant divisor is always `rollout.max_new_tokens`"),
    Unsupported("actor.shuffle", "An update always takes whole groups, in the same order in each pass"),
    Unsupported("actor.optim.optimizer", "The optimizer is AdamW", ("AdamW", "adamw", "adam")),
    Unsupported("actor.optim.num_cycles actor.optim.lr_decay_steps actor.optim.lr_warmup_init actor.optim.lr_wsd_* "
                "actor.optim.weight_decay_incr_style",
                "The rate rises from 0, and then stays or falls by half a cosine", (0, 0.5, "constant", "exponential")),
    Unsupported(f"{_LAYERS}.moe_aux_loss_coeff {_LAYERS}.moe_z_loss_coeff {_LAYERS}.moe_router_bias_update_rate "
                f"{_LAYERS}.moe_router_load_balancing_type",
                "moerl's router losses are scaled differently. See the `router` section", (0, "none")),
    Unsupported(f"model.override_config.*dropout model.override_config.*_pdrop model.lora.dropout {_LAYERS}.*dropout",
                "moerl trains without dropout"),
    Unsupported("model.override_config.*", "The config is that at `model.path`. Edit a copy of that folder", None),
    Unsupported("model.hf_config_path model.tokenizer_path model.custom_chat_template data.tokenizer",
                "The config, tokenizer and chat template are those at `model.path`. Edit a copy of that folder", ()),
    Unsupported("ref.model.path", "The reference is always the policy that RL began with"),
    Unsupported("model.lora_adapter_path model.lora.adapter_path",
                "LoRA starts from new adapters. Merge yours into the model first"),
    Unsupported("model.exclude_modules model.lora.exclude_modules model.lora.type",
                "moerl has plain LoRA, on the modules in `lora.targets`", ("lora", [])),
    Unsupported("data.shuffle", "Every epoch is shuffled", (True,)),
    Unsupported("data.train_max_samples", "Every row is trained on. Use a smaller file", (-1,)),
    Unsupported("data.custom_cls.* data.sampler.* data.datagen.* model.external_lib "
                "trainer.v1.sampler.custom_sampler.* trainer.checkpoint_callback_class",
                "moerl loads none of verl's plug-in classes"),
    Unsupported("data.reward_fn_key", "A reward function gets the column `data_source`", ("data_source",)),
    Unsupported("data.image_key data.video_key data.audio_key data.image_patch_size data.mm_processor_kwargs.* "
                "rollout.limit_images", "moerl trains on text only"),
    Unsupported("trainer.resume_mode trainer.resume_from_path",
                "A run in `run_dir` always resumes, and verl's checkpoints cannot be loaded", ("auto",)),
    Unsupported("trainer.critic_warmup", "The policy is updated from the first step", (0, 1)),
    Unsupported("trainer.val_only", "Give the recipe to `moerl eval` instead of `moerl train`"),
    Unsupported("trainer.default_hdfs_dir", "moerl writes only to `run_dir`"),
    Unsupported("trainer.device", "moerl runs on NVIDIA GPUs and on CPUs", ("cuda",)),
)

UNNECESSARY = (
    Unnecessary("critic.* trainer.max_critic_ckpt_to_keep algorithm.lam", "There is no critic"),
    Unnecessary("ray_kwargs.* ray_init.* hydra.* transfer_queue.* trainer.ray_* trainer.use_legacy_worker_impl "
                "trainer.use_v1 trainer.v1.* trainer.esi_redundant_time *nccl_timeout *.use_shm rollout.mode",
                "There is no Ray or Hydra. One supervisor starts and watches the processes"),
    Unnecessary("*profiler.* *.profile.* trainer.profile_* trainer.npu_profile.*",
                "`train.profile_steps` writes traces"),
    Unnecessary("ref.* *.log_prob_*", "The trainer itself scores the old and the reference policy"),
    Unnecessary("actor.ppo_micro_batch_size* *.use_remove_padding trainer.balance_batch *.pad_* "
                "actor.use_prefix_grouper",
                "Sequences are always packed by tokens, with shared prompts, and balanced over the ranks"),
    Unnecessary("*mbridge* *dist_checkpointing* *dist_ckpt* actor.load_weight rollout.load_format",
                "Hugging Face weights load as they are"),
    Unnecessary(f"{_LAYERS}.recompute_*", "`train.recompute=auto` recomputes what the memory plan cannot hold"),
    Unnecessary(f"{_LAYERS}.moe_router_dtype actor.fsdp_config.model_dtype actor.optim.*_dtype "
                "*.use_precision_aware_optimizer",
                "Routers' logits, master weights and Adam's state are always float32"),
    Unnecessary(f"*.grad_offload {_HOST_ADAM}.optimizer_offload_fraction {_HOST_ADAM}.overlap_*",
                "The `offload` keys move all of the state"),
    Unnecessary("model_engine actor.strategy actor.fsdp_config.* actor.megatron.expert_tensor_parallel_size "
                "actor.megatron.virtual_pipeline_* actor.megatron.sequence_parallel "
                "actor.megatron.use_distributed_optimizer actor.megatron.override_ddp_config.* "
                f"{_LAYERS}.num_layers_in_* {_LAYERS}.account_for_* {_LAYERS}.deallocate_pipeline_outputs",
                "The trainer is Megatron-core, and no layout changes a gradient"),
    Unnecessary("*fused_kernel* *use_torch_compile model.use_liger model.tiled_mlp.* actor.entropy_checkpointing "
                f"*.entropy_from_logits_* actor.optim.optimizer_impl {_LAYERS}.*_fusion {_LAYERS}.moe_grouped_gemm "
                f"{_LAYERS}.persist_layer_norm {_LAYERS}.attention_backend {_LAYERS}.use_flash_attn "
                f"{_LAYERS}.moe_token_dispatcher_type {_LAYERS}.moe_enable_deepep {_LAYERS}.moe_shared_expert_overlap "
                "model.override_config.attn_implementation",
                "moerl chooses its own kernels, and always computes logits in chunks"),
    Unnecessary("rollout.gpu_memory_utilization rollout.max_num_* rollout.free_cache_engine "
                "rollout.enforce_eager rollout.cudagraph_* rollout.enable_chunked_prefill "
                "rollout.enable_prefix_caching rollout.*_parallel_size rollout.n_gpus_per_node rollout.nnodes "
                "rollout.multi_stage_wake_up rollout.disable_log_stats rollout.skip_tokenizer_init "
                "rollout.scheduling_policy",
                "The memory plan sizes vLLM's cache and batches, and moerl sets up its servers"),
    Unnecessary("rollout.checkpoint_engine.* rollout.update_weights_bucket_megabytes rollout.layered_summon "
                "model.lora.merge", "Weights are synced in chunks, with any adapters merged"),
    Unnecessary("rollout.calculate_log_probs rollout.enable_rollout_routing_replay actor.calculate_entropy",
                "Log-probs, routes and entropy are always recorded"),
    Unnecessary("rollout.val_kwargs.do_sample",
                "The temperature decides, as in verl's asynchronous rollout. eval.temperature=0 is greedy"),
    Unnecessary("data.return_* data.*_workers data.val_batch_size data.validation_shuffle *.num_workers "
                "algorithm.filter_groups.max_inflight_gen_batches",
                "moerl reads the data once, renders the prompts, and sizes its own pools"),
    Unnecessary("*.seed actor.data_loader_seed", "One `seed` decides all that is random"),
    Unnecessary("*.trust_remote_code",
                "moerl runs no model's code. For a tokenizer's, see `model.trust_tokenizer_code`"),
    Unnecessary("*.freeze_vision_*", "A vision tower is never trained"),
    Unnecessary("model.lora.lora_?_init_method", "moerl draws an adapter's first matrix itself, and zeroes the second"),
    Unnecessary(f"algorithm.kl_ctrl.* {_CORRECTION}.loss_type",
                "These tune an adaptive KL or the bypass mode, and that is reported itself if it is on"),
    Unnecessary(f"trainer.log_val_generations trainer.*_data_dir rollout.trace.* {_OVERLONG}.log",
                "Every response is stored in `run_dir`, with its rewards"),
    Unnecessary("actor.checkpoint.* actor.optim.use_checkpoint_opt_param_scheduler trainer.del_local_ckpt_after_load",
                "A checkpoint always has all that resuming needs, and the last model is exported"),
)
# fmt: on

VERL_DEFAULTS = {name: default for row in EQUIVALENTS for name, default in row.verl.items()}


def full_name(name: str) -> str:
    """Return one of the table's names as verl's command line has it."""
    return f"{WORKERS}.{name}" if name.partition(".")[0] in WORKER_SECTIONS else name


def table_name(full: str) -> str:
    """Return the name under which the table would have a setting of verl's command line."""
    short = full.removeprefix(f"{WORKERS}.")
    if short.partition(".")[0] not in WORKER_SECTIONS:
        short = full
    elif short == full:  # verl's asynchronous recipes have a top-level `rollout`, which is another section
        return f"async_training.{full}" if full.startswith("rollout.") else f"/{full}"
    for synonym, name in SYNONYMS.items():
        if short == synonym or short.startswith(f"{synonym}."):
            return name + short.removeprefix(synonym)
    return short


def without_equivalent(name: str) -> Unnecessary | Unsupported | None:
    """Return the row for a setting that no key stands for. Of several, the most specific pattern wins."""
    rows: list[Unnecessary | Unsupported] = [*UNSUPPORTED, *UNNECESSARY]
    matches = [(row, pattern) for row in rows for pattern in row.patterns.split() if fnmatchcase(name, pattern)]
    return max(matches, key=lambda match: len(match[1].replace("*", "")))[0] if matches else None


def verl_hint(key: str) -> str | None:
    """Return what to tell a user who wrote one of verl's settings or sections in a recipe."""
    key = key.lstrip("+")
    name = table_name(full_name(key))
    if rows := [row for row in EQUIVALENTS if name in row.verl]:
        keys, note = " and ".join(row.key for row in rows), f" {rows[0].note}." if "verl" in rows[0].note else ""
        return f"That is verl's name. Here it is {keys}.{note} `moerl from-verl` translates a whole command."
    if key in (WORKERS, "algorithm", "trainer", "critic") or key.startswith((f"{WORKERS}.", "algorithm.", "trainer.")):
        row = without_equivalent(name)
        reason = f" {row.reason}." if row else ""
        return f"That is verl's.{reason} `moerl from-verl` translates a whole command."
    return None


def foreign_hint(key: str) -> str | None:
    """Return what to tell a user whose key ends in another trainer's name for a setting."""
    word = key.rpartition(".")[2].lstrip("-").replace("-", "_")
    for trainer in ("TRL", "slime", "verl"):
        rows = [row for row in EQUIVALENTS if word in _words(row, trainer)]
        if rows:
            note = f" {rows[0].note}." if len(rows) == 1 and trainer in rows[0].note else ""
            return f"{trainer}'s {word} is {' and '.join(row.key for row in rows)} here.{note}"
    return None


def _words(row: Equivalent, trainer: str) -> list[str]:
    if trainer == "verl":  # without their sections, only names of several words are verl's own
        return [word for name in row.verl if "_" in (word := name.rpartition(".")[2])]
    return [name.lstrip("-").replace("-", "_") for name in (row.trl if trainer == "TRL" else row.slime).split()]
