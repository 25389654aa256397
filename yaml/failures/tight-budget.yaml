# Three tokens leave a three-digit sum no room to stop.
# Cure: rollout.max_new_tokens=5
extends: failures/healthy
run_dir: runs/failures/tight-budget
rollout: {max_new_tokens: 3}
train: {steps: 20}
