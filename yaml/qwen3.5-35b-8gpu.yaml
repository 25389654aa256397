# Qwen3.5-35B-A3B in full on eight H100s. Adam steps in host memory, and the trainer takes turns with four vLLM servers.
# Needs: 8 GPUs, 600 GiB of host RAM, 1,050 GiB of disk. It has never run on a GPU.
extends: qwen3-30b-8gpu
run_dir: runs/qwen3.5-35b-8gpu
model: {path: Qwen/Qwen3.5-35B-A3B}
data: {chat_template_kwargs: {enable_thinking: true}}
