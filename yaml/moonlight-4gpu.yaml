# Moonlight-16B-A3B in full on four H100s. Adam steps in host memory, and the trainer takes turns with four vLLM servers.
# Needs: 4 GPUs, 280 GiB of host RAM, 700 GiB of disk. It has never run on a GPU.
# Its tokenizer is a Python file that needs tiktoken. Read it, then add model.trust_tokenizer_code=true.
extends: granite-gsm8k
run_dir: runs/moonlight-4gpu
model: {path: moonshotai/Moonlight-16B-A3B-Instruct}
rollout: {max_new_tokens: 2048}
offload: {optimizer: true, trainer: true}
cluster: {max_gpus: 4}
