# Granite 3.1 1B learns to find the largest of five decimals, with LoRA, on a CPU. It needs no data files.
# The base model already answers with a bare number, so there is no format to learn.
extends: granite-arithmetic-cpu
run_dir: runs/granite-decimals-cpu
data:
  train: builtin:decimals
  eval: {decimals: "builtin:decimals"}
  system_prompt: Reply with the number alone.
train: {steps: 30}
