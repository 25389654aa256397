# Qwen3.5-35B-A3B with LoRA on one H100, with room to think for 8,192 tokens. The trainer and vLLM take turns on the GPU.
# Needs: 1 GPU, 85 GiB of host RAM, 140 GiB of disk. It has never run on a GPU.
extends: qwen3-30b-lora-1gpu
run_dir: runs/qwen3.5-35b-lora-1gpu
model: {path: Qwen/Qwen3.5-35B-A3B}
data: {chat_template_kwargs: {enable_thinking: true}}
rollout: {prompts_per_step: 8}  # each response holds recurrent states, and vLLM's cache has room for 80
# The weights take 65 GiB, which leaves no room to adapt the routed experts. For those, give it a second GPU:
# lora.targets=all cluster.max_gpus=2 cluster.rollout_tensor=2
lora: {rank: 16, targets: [attention, mlp]}  # attention includes Gated DeltaNet, and mlp is the shared experts
