# With only 16 problems, the model grows sure of their answers. Held-out accuracy is near zero throughout.
# Cure: data.train=builtin:addition optimizer.lr=1e-4
extends: failures/healthy
run_dir: runs/failures/entropy-collapse
data:
  train: {path: "builtin:addition", options: {size: 16}}
optimizer: {lr: 8e-4}
