# Granite 3.1 1B learns to answer arithmetic as asked, with LoRA, in half an hour or more on two cores. It needs no data files.
run_dir: runs/granite-arithmetic-cpu
model: {path: ibm-granite/granite-3.1-1b-a400m-instruct}
data:
  train: {path: "builtin:arithmetic", options: {numbers: 2}}
  eval: {arithmetic: {path: "builtin:arithmetic", options: {numbers: 2}}}
  system_prompt: Do not explain. Reply only with \boxed{number}.
reward: {correctness: exact}

rollout: {engine: transformers, prompts_per_step: 16, group_size: 8, max_new_tokens: 12, max_concurrent: 128}
# Responses this short move their mean log-ratio far more than the long ones behind GSPO's defaults.
objective: {clip_low: 0.03, clip_high: 0.04}
lora: {rank: 16, targets: [attention]}
optimizer: {lr: 1e-4, warmup_steps: 2}
train: {steps: 20, updates_per_step: 2, max_tokens_per_microbatch: 1024}
eval: {every: 1000}
checkpoint: {every: 10}
cluster: {trainer_ranks: 1}
