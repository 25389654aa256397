# OLMoE-1B-7B in full on two H100s. The experts and Adam's state are divided between them, and stay on the GPUs.
# Needs: 2 GPUs, 125 GiB of host RAM, 300 GiB of disk. It has never run on a GPU.
extends: olmoe-1gpu
run_dir: runs/olmoe-2gpu
offload: {optimizer: false, trainer: true}
cluster: {max_gpus: 2}
