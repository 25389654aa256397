# GLM-4.7-Flash with LoRA on one H100, with room to think for 8,192 tokens. The trainer and vLLM take turns on the GPU.
# Needs: 1 GPU, 80 GiB of host RAM, 130 GiB of disk. It has never run on a GPU.
extends: qwen3-30b-lora-1gpu
run_dir: runs/glm-4.7-flash-lora-1gpu
model: {path: zai-org/GLM-4.7-Flash}
data: {chat_template_kwargs: {enable_thinking: true}}
