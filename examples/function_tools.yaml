# The tiny model is offered two tools, and learns to call the one that its task needs.
extends: tool-lookup
run_dir: runs/function-tools
environment: {tools: ["examples/function_tools.py:lookup", "examples/function_tools.py:add"]}
rollout: {engine: transformers}
cluster: {trainer_ranks: 1}
