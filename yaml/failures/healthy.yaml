# Nothing is wrong with this run. Each of the others breaks it, and `moerl doctor RUN` says what broke.
extends: quickstart
run_dir: runs/failures/healthy
rollout: {engine: transformers}
optimizer: {schedule: constant, lr: 1e-4, warmup_steps: 5}
train: {steps: 40}
eval: {every: 10}
checkpoint: {every: 10, keep: 5}
cluster: {trainer_ranks: 1}
