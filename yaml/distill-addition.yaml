# A student with random weights is never right, so RL alone teaches it nothing (try distill.teacher=null).
# Run `moerl sft addition-sft` first.
extends: quickstart
run_dir: runs/distill-addition
seed: 1
warm_start: {max_updates: 0}
distill: {teacher: runs/addition-sft/model}
rollout: {engine: transformers, prompts_per_step: 128, group_size: 2}
optimizer: {lr: 1e-3, schedule: constant, warmup_steps: 5}
# Accuracy waits near 0.08 while the last digit is still a guess. That lasts 150 to 550 steps, depending on the seed.
train: {steps: 600, updates_per_step: 4}
cluster: {trainer_ranks: 1}
