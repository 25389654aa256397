# Qwen3-30B-A3B in full on eight H100s. Adam steps in host memory, and the trainer takes turns with four vLLM servers.
# Needs: 8 GPUs, 540 GiB of host RAM, 920 GiB of disk. It has never run on a GPU.
extends: qwen3-30b-lora-1gpu
run_dir: runs/qwen3-30b-8gpu
rollout: {prompts_per_step: 32}
lora: {rank: 0}
optimizer: {lr: 1e-6}
offload: {optimizer: true}
cluster: {max_gpus: 8, rollout_tensor: 2}
checkpoint: {keep: 1}
