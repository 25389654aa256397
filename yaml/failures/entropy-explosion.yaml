# An entropy bonus with a target far too high grows until it outweighs the reward.
# Cure: entropy.bonus_target=0.2
extends: failures/healthy
run_dir: runs/failures/entropy-explosion
entropy: {bonus_target: 5, bonus_step: 0.05}
