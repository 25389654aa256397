"""The command line and environment of moerl's vLLM servers."""

import json
import os
import sys
from pathlib import Path

import torch

from moerl import vllm_plugin
from moerl.config.job import Placement
from moerl.config.schema import Recipe
from moerl.errors import InputError
from moerl.models import deepseek_v3
from moerl.models.architecture import Architecture
from moerl.models.spec import ModelSpec
from moerl.models.teacher import TeacherSpec

CARD_SHARE = 0.85
"""What vLLM takes of a card that it has to itself. The rest is for the weight sync, and a waiting trainer."""
_GIB = 2**30
_BLOCK_TOKENS = 32
_TEACHER_SEQUENCES = 16
# The default KV cache's ceiling, beside a trainer. On a card of its own, vLLM sizes the cache.
_SHARED_CACHE_CAP_GIB = {"cpu": 2, "cuda": 16}
_CPU_HEAD_SIZES = (32, 64, 80, 96, 112, 128, 192, 256)


def require_servable(arch: Architecture, recipe: Recipe, placement: Placement, max_length: int) -> None:
    rollout = recipe.rollout
    kv_cache_bytes(arch, recipe, placement, max_length)
    if placement.device == "cpu" and (rollout.quantization or rollout.kv_cache_dtype != "auto"):
        raise InputError(
            "rollout.quantization and rollout.kv_cache_dtype have no vLLM kernels on a CPU. "
            "Set rollout.engine=transformers, which imitates their rounding."
        )
    if placement.device == "cpu" and (arch.head_dim not in _CPU_HEAD_SIZES or arch.hidden % 32):
        raise InputError(
            f"On a CPU, vLLM needs a head size in {_CPU_HEAD_SIZES} and a hidden size that is a multiple of 32, "
            f"but this model has {arch.head_dim} and {arch.hidden}. Set rollout.engine=transformers."
        )


def server_command(spec: ModelSpec, recipe: Recipe, placement: Placement, port: int, max_length: int) -> list[str]:
    rollout, flags = recipe.rollout, ["--enable-return-routed-experts"] * bool(spec.arch.experts)
    options: dict[str, object] = {
        "dtype": placement.sampler_dtype,
        "max-model-len": max_length,
        "max-num-seqs": rollout.max_concurrent,
        # Weights only ever come from the trainer, so a resumed run cannot sample from the base model.
        "load-format": "dummy",
        "weight-transfer-config": json.dumps({"backend": vllm_plugin.TRANSFER_BACKEND}),
        "logprobs-mode": "processed_logprobs",  # the default ignores temperature
        "worker-extension-cls": f"{vllm_plugin.__name__}.inspection.Inspection",
        "kv-cache-dtype": rollout.kv_cache_dtype,
    }
    if rollout.quantization:
        options["quantization"] = "fp8_per_tensor"  # plain `fp8` is for checkpoints that are stored in it
    if (cache_bytes := kv_cache_bytes(spec.arch, recipe, placement, max_length)) is not None:
        options["kv-cache-memory-bytes"] = cache_bytes
    if spec.arch.latent:
        options["hf-overrides"] = json.dumps(deepseek_v3.ROUTING)
    if recipe.offload.trainer and placement.device == "cuda":  # on a CPU it sleeps in name only
        flags.append("--enable-sleep-mode")
    is_crowded = placement.sampler_shares_device and not recipe.offload.trainer
    return [*_command(spec.folder, port, options, placement, is_crowded), *flags]


def teacher_command(teacher: TeacherSpec, top_k: int, placement: Placement, port: int, max_length: int) -> list[str]:
    options: dict[str, object] = {"dtype": placement.dtype, "max-model-len": max_length + 1, "max-logprobs": top_k}
    is_shared = placement.device == "cpu" or placement.teacher_gpu == 0
    if is_shared:
        options["kv-cache-memory-bytes"] = teacher_cache_bytes(teacher.size.cached_values, placement, max_length)
    return _command(teacher.folder, port, options, placement, is_shared)


def _command(folder: Path, port: int, options: dict[str, object], placement: Placement, is_shared: bool) -> list[str]:
    # Or the checkpoint's own top-p applies unasked.
    options = {"host": "127.0.0.1", "port": port, "generation-config": "vllm"} | options
    flags = ["tokens-only", "enable-prefix-caching", "disable-uvicorn-access-log"]
    if placement.device == "cpu":
        options["block-size"] = _BLOCK_TOKENS
        flags.append("enforce-eager")
    else:  # with the cache's size given, this is only what must be free at start-up
        options["gpu-memory-utilization"] = 0.1 if is_shared else CARD_SHARE
    arguments = [f"--{name}={value}" for name, value in options.items()] + [f"--{flag}" for flag in flags]
    return [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), *arguments]


def server_environment(placement: Placement, scratch: Path, is_teacher: bool = False) -> dict[str, str]:
    """`scratch` must outlive the server."""
    vllm_plugin.advertise(scratch)
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")])),
        "VLLM_SERVER_DEV_MODE": "0" if is_teacher else "1",  # the weight routes
        "VLLM_HOST_IP": "127.0.0.1",  # or it opens a socket towards a public address to learn its own
        "VLLM_NO_USAGE_STATS": "1",
    }
    if placement.device == "cpu":
        return environment | {
            vllm_plugin.CPU_VARIABLE: "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_MLA_DISABLE": "1",  # latent attention then runs as ordinary heads
            "TORCHDYNAMO_DISABLE": "1",  # there may be no compiler
            "CUDA_VISIBLE_DEVICES": "-1",  # vLLM takes an empty value for a GPU worker's, and then calls Triton
        }
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    number = placement.teacher_gpu if is_teacher else placement.sampler_gpu
    card = visible.split(",")[number] if visible else str(number)
    return environment | {"CUDA_VISIBLE_DEVICES": card}


def sequence_cache_bytes(arch: Architecture, recipe: Recipe, placement: Placement, max_length: int) -> int:
    values = 2 * arch.kv_heads * arch.head_dim
    if arch.latent and placement.device == "cuda":
        values = arch.latent.key_value_rank + arch.rope_dim
    value_bytes = 1 if recipe.rollout.kv_cache_dtype == "fp8" else getattr(torch, placement.sampler_dtype).itemsize
    # With a part-filled block, and vLLM's reserved one.
    return (max_length + 2 * _BLOCK_TOKENS) * arch.layers * values * value_bytes


def kv_cache_bytes(arch: Architecture, recipe: Recipe, placement: Placement, max_length: int) -> int | None:
    """None where vLLM fills what is left of its `CARD_SHARE`."""
    rollout, sequence_bytes = recipe.rollout, sequence_cache_bytes(arch, recipe, placement, max_length)
    if rollout.kv_cache_gib is not None:
        if rollout.kv_cache_gib * _GIB < sequence_bytes:
            raise InputError(f"rollout.kv_cache_gib must be at least {sequence_bytes / _GIB:.2g} to hold one sequence.")
        return int(rollout.kv_cache_gib * _GIB)
    if placement.device == "cuda" and (recipe.offload.trainer or not placement.sampler_shares_device):
        return None
    cap = _SHARED_CACHE_CAP_GIB[placement.device] * _GIB
    return max(sequence_bytes, min(rollout.max_concurrent * sequence_bytes, cap))


def teacher_cache_bytes(cached_values: int, placement: Placement, max_length: int) -> int:
    """On a shared card. A teacher only reads, so a few sequences at a time keep it busy."""
    token_bytes = cached_values * getattr(torch, placement.dtype).itemsize
    return _TEACHER_SEQUENCES * (max_length + 2 * _BLOCK_TOKENS) * token_bytes
