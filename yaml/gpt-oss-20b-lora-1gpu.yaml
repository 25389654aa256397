# gpt-oss-20b with LoRA on one H100, with room to reason for 8,192 tokens. The trainer and vLLM take turns on the GPU.
# Needs: 1 GPU, 60 GiB of host RAM, 60 GiB of disk. It has never run on a GPU.
# Its MXFP4 experts are dequantised as they are loaded, so the trainer, the sampler and the export hold bfloat16.
extends: qwen3-30b-lora-1gpu
run_dir: runs/gpt-oss-20b-lora-1gpu
model: {path: openai/gpt-oss-20b}
data: {chat_template_kwargs: {reasoning_effort: medium}}  # or low or high; the reward reads only the final channel
lora: {rank: 16}
