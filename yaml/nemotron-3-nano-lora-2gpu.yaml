# Nemotron-3-Nano with LoRA on two H100s. They divide its experts, and the trainer takes turns with one vLLM server.
# Needs: 2 GPUs, 100 GiB of host RAM, 140 GiB of disk. It has never run on a GPU.
extends: qwen3-30b-lora-1gpu
run_dir: runs/nemotron-3-nano-lora-2gpu
model: {path: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16}
data: {chat_template_kwargs: {enable_thinking: true}}
rollout: {prompts_per_step: 32}
lora: {rank: 16}
cluster: {max_gpus: 2, rollout_tensor: 2}
