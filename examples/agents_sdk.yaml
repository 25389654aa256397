# tool-lookup, with the OpenAI Agents SDK running the loop. The warm start cannot see an agent's tools, so first run:
#   moerl train tool-lookup run_dir=runs/lookup-start train.steps=1 rollout.engine=transformers cluster.trainer_ranks=1
extends: tool-lookup
run_dir: runs/agents-sdk
model: {path: runs/lookup-start/model}
environment: {tools: [], agent: "examples/agents_sdk.py:run"}
warm_start: {max_updates: 0}
rollout: {max_new_tokens: 80}  # the agent's list of tools counts too
