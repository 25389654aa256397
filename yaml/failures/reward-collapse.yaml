# Six times the rate, with no clipping and eight updates on each batch, wrecks the policy.
# Cure: optimizer.lr=2e-5
extends: failures/healthy
run_dir: runs/failures/reward-collapse
objective: {clip_low: null, clip_high: null}
optimizer: {lr: 6e-4}
train: {steps: 30, updates_per_step: 8}
