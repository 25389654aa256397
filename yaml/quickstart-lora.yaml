# Goes on from the quickstart's model, training only adapters. Run `moerl train quickstart` first.
extends: quickstart
run_dir: runs/quickstart-lora
model: {path: runs/quickstart/model}
warm_start: {max_updates: 0}
lora: {rank: 16}
optimizer: {lr: 5e-4}
train: {recompute: true}
