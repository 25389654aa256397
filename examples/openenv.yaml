# The tiny model plays a guessing game, which `python examples/openenv_server.py` must be serving.
run_dir: runs/openenv
model: {path: "builtin:tiny-moe-chat"}
# The game draws its own numbers. These rows only show the warm start what a legal guess looks like.
data: {train: examples/openenv_moves.jsonl}
environment: {agent: "examples/openenv_agent.py:run", max_turns: 3}
reward: {correctness: exact}
warm_start: {max_updates: 60, until_success: 0.13, batch_size: 7, lr: 1e-3}

rollout: {engine: transformers, prompts_per_step: 16, group_size: 8, max_new_tokens: 48}
objective: {clip_low: 0.03, clip_high: 0.04}
optimizer: {lr: 5e-4, schedule: cosine, beta2: 0.95}
train: {steps: 40, updates_per_step: 2}
cluster: {trainer_ranks: 1}
