# granite-gsm8k cut down to two cores and 24 GiB of RAM. It shows the real job working; it is too short to learn.
extends: granite-gsm8k
run_dir: runs/granite-gsm8k-cpu
# Experts and embeddings, 94% of the parameters, are FROZEN so that the job fits. Attention and norms train.
model:
  freeze: ["*.experts.*", model.embed_tokens.weight]
rollout: {prompts_per_step: 2, group_size: 4, max_new_tokens: 256, max_concurrent: 8}
train: {steps: 3, updates_per_step: 2, max_tokens_per_microbatch: 1024, recompute: true}
eval: {max_problems: 4}
cluster: {trainer_ranks: 1}
checkpoint: {keep: 1}
