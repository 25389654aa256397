# Brevity pays whether or not the sum is right, so the model stops answering.
# Cure: reward.auxiliary.brevity.gate=hard reward.auxiliary.brevity.weight=0.1
extends: failures/healthy
run_dir: runs/failures/length-collapse
reward:
  auxiliary:
    brevity: {weight: 20, gate: none}
objective: {advantage: mean}
optimizer: {lr: 2e-4}
