# Three digits are paid for whether or not they are the sum.
# Cure: reward.auxiliary.format.gate=hard reward.auxiliary.format.weight=0.1
extends: failures/healthy
run_dir: runs/failures/reward-hacking
reward:
  auxiliary:
    format: {pattern: '^\d{3}$', weight: 5, gate: none}
objective: {advantage: mean}
optimizer: {lr: 2e-4}
