# A sign error pays for length, so the model stops stopping.
# Cure: reward.auxiliary.brevity.gate=hard reward.auxiliary.brevity.weight=0.1
extends: failures/healthy
run_dir: runs/failures/runaway-length
reward:
  auxiliary:
    brevity: {weight: -20, gate: none}
rollout: {max_new_tokens: 8, temperature: 1.5}
objective: {advantage: mean}
optimizer: {lr: 2e-4}
