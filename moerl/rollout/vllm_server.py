"""The command line and environment of moerl's vLLM servers."""

import json
import os
import sys
from pathlib import Path

import torch

from moerl import vllm_plugin
from moerl.config.job import Placement
from moerl.config.schema import RolloutConfig
from moerl.errors import InputError
from moerl.models.architecture import Architecture
from moerl.models.spec import ModelSpec
from moerl.models.teacher import TeacherSpec

_GIB = 2**30
_BLOCK_TOKENS = 32
_TEACHER_SEQUENCES = 16
# The default KV cache's ceiling, beside a trainer. On a card of its own, vLLM sizes the cache.
_SHARED_CACHE_CAP_GIB = {"cpu": 2, "cuda": 16}
_CPU_HEAD_SIZES = (32, 64, 80, 96, 112, 128, 192, 256)


def require_servable(arch: Architecture, rollout: RolloutConfig, placement: Placement, max_length: int) -> None:
    _kv_cache_bytes(arch, rollout, placement, max_length)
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


def server_command(
    spec: ModelSpec, rollout: RolloutConfig, placement: Placement, port: int, max_length: int
) -> list[str]:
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
    if (cache_bytes := _kv_cache_bytes(spec.arch, rollout, placement, max_length)) is not None:
        options["kv-cache-memory-bytes"] = cache_bytes
    command = _command(spec.folder, port, options, placement, placement.sampler_shares_device)
    return [*command, "--enable-return-routed-experts"]


def teacher_command(teacher: TeacherSpec, top_k: int, placement: Placement, port: int, max_length: int) -> list[str]:
    options: dict[str, object] = {"dtype": placement.dtype, "max-model-len": max_length + 1, "max-logprobs": top_k}
    is_shared = placement.device == "cpu" or placement.teacher_gpu == 0
    if is_shared:  # it only reads, so a few sequences at a time keep it busy
        token_bytes = teacher.cached_values * getattr(torch, placement.dtype).itemsize
        options["kv-cache-memory-bytes"] = _TEACHER_SEQUENCES * (max_length + 2 * _BLOCK_TOKENS) * token_bytes
    return _command(teacher.folder, port, options, placement, is_shared)


def _command(folder: Path, port: int, options: dict[str, object], placement: Placement, is_shared: bool) -> list[str]:
    # Or the checkpoint's own top-p applies unasked.
    options = {"host": "127.0.0.1", "port": port, "generation-config": "vllm"} | options
    flags = ["tokens-only", "enable-prefix-caching", "disable-uvicorn-access-log"]
    if placement.device == "cpu":
        options["block-size"] = _BLOCK_TOKENS
        flags.append("enforce-eager")
    elif is_shared:
        options["gpu-memory-utilization"] = 0.1  # with the cache's size given, only what must be free at start-up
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
            "TORCHDYNAMO_DISABLE": "1",  # there may be no compiler
            "CUDA_VISIBLE_DEVICES": "-1",  # vLLM takes an empty value for a GPU worker's, and then calls Triton
        }
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    number = placement.teacher_gpu if is_teacher else placement.sampler_gpu
    card = visible.split(",")[number] if visible else str(number)
    return environment | {"CUDA_VISIBLE_DEVICES": card}


def _kv_cache_bytes(arch: Architecture, rollout: RolloutConfig, placement: Placement, max_length: int) -> int | None:
    value_bytes = 1 if rollout.kv_cache_dtype == "fp8" else getattr(torch, placement.sampler_dtype).itemsize
    token_bytes = 2 * arch.layers * arch.kv_heads * arch.head_dim * value_bytes
    sequence_bytes = (max_length + 2 * _BLOCK_TOKENS) * token_bytes  # a part-filled block, and vLLM's reserved one
    if rollout.kv_cache_gib is not None:
        if rollout.kv_cache_gib * _GIB < sequence_bytes:
            raise InputError(f"rollout.kv_cache_gib must be at least {sequence_bytes / _GIB:.2g} to hold one sequence.")
        return int(rollout.kv_cache_gib * _GIB)
    if not placement.sampler_shares_device:
        return None
    cap = _SHARED_CACHE_CAP_GIB[placement.device] * _GIB
    return max(sequence_bytes, min(rollout.max_concurrent * sequence_bytes, cap))
