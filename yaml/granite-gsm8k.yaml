# Granite 3.1 1B (32 experts, 400M active) on GSM8K, with the trainer and vLLM sharing one H100.
# The data is OpenAI's train.jsonl and test.jsonl; the README says where to get them.
run_dir: runs/granite-gsm8k
model: {path: ibm-granite/granite-3.1-1b-a400m-instruct}
data:
  train: data/gsm8k/train.jsonl
  eval: {gsm8k: data/gsm8k/test.jsonl}
  system_prompt: Solve the problem in a few short steps. Put the final answer in \boxed{}.
reward: {correctness: math}

rollout: {prompts_per_step: 64, group_size: 8, max_new_tokens: 512}
objective: {name: gspo}
# docs/results.md gives the evidence, and the alternative: freeze_after: null with kl_coef: 1.
router: {replay: rollout, freeze_after: 0}
# Adam's first updates move this model far, so the rate starts low.
optimizer: {lr: 1e-6, warmup_steps: 10}
train: {steps: 200, updates_per_step: 4, max_tokens_per_microbatch: 8192}
cluster: {max_gpus: 1}
