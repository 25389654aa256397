# For `moerl sft`: the tiny MoE learns addition from worked answers. It is distill-addition's teacher.
run_dir: runs/addition-sft
model: {path: "builtin:tiny-moe"}
data:
  train: builtin:addition
  eval: {addition: "builtin:addition"}
sft: {batch_size: 128}
optimizer: {lr: 1e-3, schedule: cosine, warmup_steps: 20, beta2: 0.95}
train: {steps: 2000}
eval: {every: 500}
checkpoint: {every: 500}
cluster: {trainer_ranks: 1}
