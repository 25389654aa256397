# So low a temperature makes the responses in a group alike, and leaves few advantages.
# Cure: rollout.temperature=1
extends: failures/healthy
run_dir: runs/failures/tied-groups
rollout: {temperature: 0.02}
