run_dir: columns
seed: 0
model:
  path: base
  init: auto
  dtype: auto
  freeze: []
  backend: torch
  trust_tokenizer_code: false
data:
  train: context.jsonl
  eval:
    held: body.jsonl
    test: plain.jsonl
  columns: {}
  max_prompt_tokens: null
  skip: []
  system_prompt: null
  chat_template_kwargs: {}
reward:
  correctness: reward.py:score
  auxiliary: {}
  control: null
  timeout: 30.0
  max_fault_rate: 0.05
  workers: auto
environment:
  name: null
  max_turns: 4
  max_output_tokens: 256
  role: tool
  corpus: null
sandbox:
  kind: bubblewrap
  timeout: 10.0
  memory_mib: 1024
rollout:
  engine: transformers
  prompts_per_step: 2
  group_size: 2
  max_new_tokens: 4
  temperature: 1.0
  max_staleness: 0
  dtype: auto
  quantization: null
  kv_cache_dtype: auto
  max_concurrent: 256
  kv_cache_gib: null
  sync_chunk_mib: 256.0
  transport: auto
  servers: []
  max_restarts: 3
  hang_seconds: 300.0
objective:
  name: gspo
  advantage: zscore
  aggregation: sequence
  clip_low: 0.0003
  clip_high: 0.0004
  tau_positive: null
  tau_negative: null
  dynamic_sampling_rounds: 1
  overlong_buffer: 0.0
  kl_coef: 0.0
  kl_in: loss
entropy:
  clip_cov_fraction: 0.0
  clip_cov_min: 1.0
  clip_cov_max: 5.0
  kl_cov_fraction: 0.0
  kl_cov_coef: 1.0
  bonus_target: null
  bonus_step: 0.005
mismatch:
  correction: token
  cap: auto
  floor: 0.5
  geometric_range: null
  max_kl: auto
  check_at_start: true
router:
  replay: rollout
  freeze_after: null
  jitter: 0.0
  balance_coef: 0.0
  balance_scope: global
  bias_update: 0.0
  z_coef: 0.0
  kl_coef: 0.0
  kl_anchor: initial
  shift_coef: 0.0
  shift_floor: 0.8
  probe_every: 1
optimizer:
  lr: 1.0e-06
  schedule: constant
  warmup_steps: 0
  min_lr: 0.0
  weight_decay: 0.0
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  max_grad_norm: 1.0
train:
  steps: 2
  updates_per_step: 1
  max_tokens_per_microbatch: 8192
  recompute: false
  logit_chunk: 4096
  share_prompts: auto
  skip_tied: true
  profile_steps: []
warm_start:
  max_updates: 0
  until_success: 0.3
  batch_size: 128
  lr: 1.0e-05
sft:
  batch_size: 64
distill:
  teacher: null
  top_k: 16
  coef: 1.0
eval:
  every: 20
  max_problems: null
  samples: 1
  temperature: auto
promotion:
  validation: held
  test: test
  min_gain: 0.0
  min_problems: 2
  max_tied_groups: 0.9
  max_drift_kl: 0.5
  max_format_errors: 0.05
doctor:
  stop_on_fatal: true
  zero_reward_steps: 20
wandb:
  project: null
parallel:
  expert: auto
  tensor: 1
  pipeline: 1
cluster:
  nodes: 1
  trainer_ranks: 1
  rollout_ranks: auto
  rollout_tensor: 1
  colocate: auto
  max_gpus: null
  hang_seconds: 900.0
  require_fit: true
lora:
  rank: 2
  alpha: 32.0
  targets: all
offload:
  optimizer: false
  trainer: auto
checkpoint:
  every: 20
  keep: 2
  keep_rollouts: null
  allow_changes: []
  background: true
