# Qwen3-30B-A3B with LoRA on one H100, with room to think for 8,192 tokens. The trainer and vLLM take turns on the GPU.
# Needs: 1 GPU, 85 GiB of host RAM, 130 GiB of disk. It has never run on a GPU.
extends: granite-gsm8k
run_dir: runs/qwen3-30b-lora-1gpu
model: {path: Qwen/Qwen3-30B-A3B}
rollout: {prompts_per_step: 16, max_new_tokens: 8192}
lora: {rank: 8}
optimizer: {lr: 1e-5}
train: {max_tokens_per_microbatch: 9216}
eval: {max_problems: 128}  # all 1,319 would take about as long as ten steps
offload: {trainer: true}
