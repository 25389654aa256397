# GSPO's published bounds suit long responses. On three tokens, one update already leaves them.
# Cure: objective.clip_low=0.03 objective.clip_high=0.04
extends: failures/healthy
run_dir: runs/failures/over-clipping
objective: {clip_low: 3e-4, clip_high: 4e-4}
train: {steps: 30, updates_per_step: 4}
