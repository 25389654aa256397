# Qwen3-30B-A3B with LoRA on four H100s. The experts are divided among them, and two vLLM servers take turns with it.
# Needs: 4 GPUs, 125 GiB of host RAM, 170 GiB of disk. It has never run on a GPU.
extends: qwen3-30b-lora-1gpu
run_dir: runs/qwen3-30b-lora-4gpu
rollout: {prompts_per_step: 32}
lora: {rank: 32}
cluster: {max_gpus: 4, rollout_tensor: 2}
