# A tiny MoE learns two-digit addition. It needs no download and no GPU.
run_dir: runs/quickstart
model: {path: "builtin:tiny-moe"}
data:
  train: builtin:addition
  eval: {addition: "builtin:addition"}
reward: {correctness: exact}

# Random weights are never right, so RL would have nothing to reinforce.
warm_start: {max_updates: 1000, until_success: 0.3, lr: 1e-3}

rollout: {prompts_per_step: 64, group_size: 4, max_new_tokens: 5}
# Responses of three or four tokens move their mean log-ratio far more than the long ones behind GSPO's defaults.
objective: {clip_low: 0.03, clip_high: 0.04}
optimizer: {lr: 2e-4, schedule: cosine, beta2: 0.95}
train: {steps: 150, updates_per_step: 2}
eval: {every: 25}
checkpoint: {every: 50}
cluster: {max_gpus: 2, colocate: true}
offload: {trainer: false}  # both are small enough to stay on the GPUs
