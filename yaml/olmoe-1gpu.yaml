# OLMoE-1B-7B in full on one H100. Adam steps in host memory, and the trainer and vLLM both stay on the GPU.
# Needs: 1 GPU, 100 GiB of host RAM, 300 GiB of disk. It has never run on a GPU.
extends: granite-gsm8k
run_dir: runs/olmoe-1gpu
model: {path: allenai/OLMoE-1B-7B-0125-Instruct}
rollout: {max_new_tokens: 1024}
offload: {optimizer: true, trainer: false}
