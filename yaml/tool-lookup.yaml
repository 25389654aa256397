# A tiny MoE learns to answer by calling a function tool. It needs no download and no GPU.
# A key's value is a hash, so the held-out keys cannot be answered in any other way.
run_dir: runs/tool-lookup
model: {path: "builtin:tiny-moe-chat"}
data:
  train: {path: "builtin:lookup", options: {size: 4000}}
  eval: {lookup: {path: "builtin:lookup", options: {size: 200}}}
environment: {tools: ["moerl.data.generated:lookup"]}
reward: {correctness: exact}

# Random weights never make a call, so RL would have nothing to reinforce. After this the model mostly guesses, and
# sometimes calls.
warm_start: {max_updates: 600, until_success: 0.1, batch_size: 32, lr: 1e-3}

rollout: {prompts_per_step: 16, group_size: 8, max_new_tokens: 40}
objective: {clip_low: 0.03, clip_high: 0.04}
optimizer: {lr: 2e-4, schedule: cosine, beta2: 0.95}
train: {steps: 20, updates_per_step: 2}
eval: {every: 5}
checkpoint: {every: 10}
cluster: {max_gpus: 2, colocate: true}
offload: {trainer: false}  # both are small enough to stay on the GPUs
