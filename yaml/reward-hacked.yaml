# A reward that gets gamed. Brevity pays whether or not the sum is right, so the model stops answering:
# reward/mean rises while held-out accuracy collapses. reward-gated is the cure.
extends: quickstart
run_dir: runs/reward-hacked
reward:
  auxiliary:
    brevity: {weight: 10, gate: none}
rollout: {engine: transformers}
train: {steps: 100}
cluster: {trainer_ranks: 1}
