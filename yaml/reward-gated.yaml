# reward-hacked with the default gate: brevity pays only for a right answer.
extends: reward-hacked
run_dir: runs/reward-gated
reward:
  auxiliary:
    brevity: {weight: 10, gate: hard}
