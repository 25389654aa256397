# Random weights are never right, so there is nothing to reinforce. The run stops itself.
# Cure: warm_start.max_updates=1000
extends: failures/healthy
run_dir: runs/failures/cold-start
warm_start: {max_updates: 0}
