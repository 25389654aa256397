"""The command line and environment of moerl's vLLM servers."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from moerl import vllm_plugin
from moerl.config.schema import Recipe
from moerl.config.section import STOP_TEXTS
from moerl.errors import InputError
from moerl.inference import speculation
from moerl.inference.kv_cache import (
    CPU_BLOCK_TOKENS,
    TEACHER_CONCURRENCY,
    is_crowded,
    kv_cache_bytes,
    teacher_cache_bytes,
)
from moerl.inference.weight_sync import resent_weights
from moerl.models.architecture import Architecture
from moerl.models.blocks import Block, DeltaNet, LatentAttention, Mamba
from moerl.models.families import deepseek_v3
from moerl.models.spec import ModelSpec, TeacherSize
from moerl.runtime.job import Placement

TEACHER_SHARE = 0.85
"""A teacher's `gpu-memory-utilization` on a GPU that it has to itself. The rest is for a long prompt's log-probs."""
_SHARE_BESIDE_OTHERS = 0.1  # with the cache's size given, this is only what must be free at start-up
_CPU_HEAD_SIZES = (32, 64, 80, 96, 112, 128, 192, 256)
_FLOAT32_LOGITS = {"head_dtype": "float32"}  # as the trainer's are
_UNROUNDED = ["*.mlp.gate", "*.in_proj_ba", "*.in_proj_b", "*.in_proj_a"]
"""The routers and Gated DeltaNet's narrow projections, which vLLM would otherwise quantise with the large matrices."""
# These would compile with nvcc as a server starts. The plugin hides FlashInfer from the uses that have no switch.
_WITHOUT_NVCC = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0", "VLLM_USE_DEEP_GEMM": "0"}


def require_servable(arch: Architecture, recipe: Recipe, placement: Placement, max_length: int) -> None:
    """Raise `InputError` if vLLM cannot serve this model with this recipe on this device."""
    rollout = recipe.rollout
    kv_cache_bytes(arch, recipe, placement, max_length)  # refuses a cache that is too small
    if placement.device == "cpu" and (rollout.quantization or rollout.kv_cache_dtype != "auto"):
        raise InputError(
            "rollout.quantization and rollout.kv_cache_dtype have no vLLM kernels on a CPU. "
            "Set rollout.engine=transformers, which imitates their rounding."
        )
    if rollout.kv_cache_dtype == "fp8_per_token_head" and any(isinstance(b, LatentAttention) for b in arch.blocks):
        raise InputError(
            "vLLM has no kernel for latent attention with rollout.kv_cache_dtype=fp8_per_token_head. Set it to fp8."
        )
    if rollout.speculative_tokens and placement.device == "cpu":
        raise InputError("vLLM's n-gram speculation has no kernels on a CPU. Set rollout.speculative_tokens=0.")
    if rollout.speculative_tokens and any(isinstance(block, DeltaNet | Mamba) for block in arch.blocks):
        raise InputError(
            "Speculation is not supported for a model with recurrent layers, which would keep a state for each drafted "
            "token. Set rollout.speculative_tokens=0."
        )
    for head_dim in (block.head_dim for block in arch.attentions if placement.device == "cpu"):
        if head_dim not in _CPU_HEAD_SIZES or arch.hidden % 32:
            raise InputError(
                f"On a CPU, vLLM needs a head size in {_CPU_HEAD_SIZES} and a hidden size that is a multiple of 32, "
                f"but this model has {head_dim} and {arch.hidden}. Set rollout.engine=transformers."
            )


def server_command(
    spec: ModelSpec, recipe: Recipe, placement: Placement, gpus: tuple[int, ...], url: str, max_length: int
) -> list[str]:
    """The command that starts a sampling server on `gpus`."""
    rollout = recipe.rollout
    # Both open the route that takes token ids. Only stop texts need a tokenizer in the server.
    flags = ["--enable-scale-out", "--tokenizer-mode=hf"] if rollout.stop else ["--tokens-only"]
    if spec.arch.experts:
        flags.append("--enable-return-routed-experts")
    if rollout.most_kept:
        flags.append("--return-sampling-mask")
    options: dict[str, object] = {
        "dtype": placement.sampler_dtype,
        "max-model-len": max_length,
        "max-num-seqs": placement.concurrency,
        "tensor-parallel-size": len(gpus),
        # Weights only ever come from the trainer, so a resumed run cannot sample from the base model.
        "load-format": "dummy",
        "weight-transfer-config": json.dumps({"backend": _transport(recipe, placement, gpus)}),
        "logprobs-mode": "processed_logprobs",  # the default ignores temperature
        "worker-extension-cls": f"{vllm_plugin.__name__}.worker.WorkerExtension",
        "kv-cache-dtype": rollout.kv_cache_dtype,
        "hf-overrides": json.dumps(_config_overrides(spec)),
    }
    options |= _recurrent_options(spec.arch.blocks, placement)
    if rollout.quantization:
        # Plain `fp8` is for checkpoints that are stored in it. `fp8_per_tensor` gives a whole batch's activations one
        # scale, so that a response's log-probs depend on its neighbours.
        options["quantization"] = "fp8_per_channel"
        options["quantization-config"] = json.dumps({"ignore": _UNROUNDED})
    if rollout.speculative_tokens:
        options["speculative-config"] = json.dumps(speculation.server_config(rollout.speculative_tokens))
    if (cache_bytes := kv_cache_bytes(spec.arch, recipe, placement, max_length)) is not None:
        options["kv-cache-memory-bytes"] = cache_bytes
    if placement.time_shared and placement.device == "cuda":  # on a CPU it frees nothing when it sleeps
        flags.append("--enable-sleep-mode")
    share = _SHARE_BESIDE_OTHERS if is_crowded(recipe, placement) else placement.vllm_share
    return [*_command(spec.folder, url, options, placement, share), *flags]


def server_environment(
    spec: ModelSpec, recipe: Recipe, placement: Placement, gpus: tuple[int, ...], scratch: Path
) -> dict[str, str]:
    """The environment variables of a sampling server, apart from its secret."""
    environment = base_environment(placement, gpus, scratch) | {"VLLM_SERVER_DEV_MODE": "1"}  # the weight routes
    if recipe.rollout.stop:
        environment["VLLM_MAX_STOP_STRINGS"] = str(STOP_TEXTS)  # it is 4 otherwise
    if not placement.time_shared and resent_weights(spec, recipe) != spec.weights:
        environment["VLLM_RELOAD_MODE"] = "layerwise"
    if _transport(recipe, placement, gpus) == "ipc":  # its handles are pickled; only the secret's holder can send any
        environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    return environment


def teacher_command(folder: Path, top_k: int, placement: Placement, url: str, max_length: int) -> list[str]:
    """The command that starts the server of a distillation teacher."""
    options: dict[str, object] = {"dtype": placement.dtype, "max-model-len": max_length + 1, "max-logprobs": top_k}
    options["hf-overrides"] = json.dumps(_FLOAT32_LOGITS)
    options["max-num-seqs"] = TEACHER_CONCURRENCY
    teacher = TeacherSize.read(folder)
    options |= _recurrent_options(teacher.blocks, placement)
    is_shared = placement.device == "cpu" or placement.teacher_gpu == 0
    if is_shared:
        options["kv-cache-memory-bytes"] = teacher_cache_bytes(teacher, placement, max_length)
    share = _SHARE_BESIDE_OTHERS if is_shared else TEACHER_SHARE
    return [*_command(folder, url, options, placement, share), "--tokens-only"]


def base_environment(placement: Placement, gpus: tuple[int, ...], scratch: Path) -> dict[str, str]:
    """The environment variables that every server gets, apart from its secret.

    `scratch` must have the plugin advertised, and outlive the server.
    """
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")])),
        "VLLM_SERVER_DEV_MODE": "0",
        "VLLM_HOST_IP": "127.0.0.1",  # or it opens a socket towards a public address to learn its own
        "VLLM_NO_USAGE_STATS": "1",
    }
    if placement.device == "cpu":
        return environment | {
            vllm_plugin.CPU_VARIABLE: "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_MLA_DISABLE": "1",  # multi-head latent attention (MLA) then runs as ordinary heads
            "TORCHDYNAMO_DISABLE": "1",  # there may be no compiler
            "CUDA_VISIBLE_DEVICES": "-1",  # vLLM takes an empty value for a GPU worker's, and then calls Triton
        }
    visible, numbers = os.environ.get("CUDA_VISIBLE_DEVICES"), [gpu % placement.gpus_per_node for gpu in gpus]
    names = [visible.split(",")[number] if visible else str(number) for number in numbers]
    return environment | {"CUDA_VISIBLE_DEVICES": ",".join(names)} | _WITHOUT_NVCC


def _stored_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_bytes())


def _config_overrides(spec: ModelSpec) -> dict[str, Any]:
    """What a sampler must read differently in the model's config.json."""
    overrides: dict[str, Any] = _FLOAT32_LOGITS | (
        deepseek_v3.ROUTING if spec.config.model_type == "deepseek_v3" else {}
    )
    # Whatever the files hold, the trainer sends plain weights.
    stored, plain = _stored_config(spec.folder), {"quantization_config": None}
    if "quantization_config" in stored:
        overrides |= plain
    if "quantization_config" in stored.get("text_config", {}):
        overrides["text_config"] = plain
    return overrides


def _recurrent_options(blocks: Iterable[Block], placement: Placement) -> dict[str, object]:
    """The options for a model's recurrent blocks, which vLLM refuses for a model without any."""
    kinds = set(map(type, blocks))
    if not kinds & {DeltaNet, Mamba}:
        return {}
    options: dict[str, object] = {
        "mamba-ssm-cache-dtype": "float32",  # as the trainer's state is
        # A cache block can be over 1,000 tokens, and without this a shorter prompt is prefilled for every response.
        "prefix-match-unit": CPU_BLOCK_TOKENS,
    }
    if placement.device == "cuda":
        options["prefix-match-unit"] = 64 if DeltaNet in kinds else 16  # the grid on which the kernels save states
        if DeltaNet in kinds:
            options["gdn-prefill-backend"] = "triton"  # FlashInfer's would be compiled at its first use
    return options


def _transport(recipe: Recipe, placement: Placement, gpus: tuple[int, ...]) -> str:
    """The name of the weight-transfer back end for the server on `gpus`."""
    if placement.device == "cpu" or recipe.rollout.transport == "files":
        return vllm_plugin.TRANSFER_BACKEND
    if placement.sampler_shares_device and 0 in gpus:
        return "ipc"
    has_trainer = placement.sampler_shares_device and not placement.time_shared
    return vllm_plugin.RESIDENT_NCCL_BACKEND if has_trainer else "nccl"


def _command(folder: Path, url: str, options: dict[str, object], placement: Placement, share: float) -> list[str]:
    """A `vllm serve` command with `options`, and with those that samplers and teachers have in common."""
    options = options | {
        "host": urlsplit(url).hostname,
        "port": urlsplit(url).port,
        "middleware": f"{vllm_plugin.__name__}.guard.Guard",
        "generation-config": "vllm",  # or the checkpoint's own top-p applies unasked
    }
    flags = ["enable-prefix-caching", "disable-uvicorn-access-log"]
    if "vision_config" in _stored_config(folder):
        flags.append("language-model-only")
    if placement.device == "cpu":
        options["block-size"] = CPU_BLOCK_TOKENS
        flags.append("enforce-eager")
    else:
        options["gpu-memory-utilization"] = share
        options["moe-backend"] = "triton"  # FlashInfer's would be downloaded and compiled as the server starts
        options["compilation-config"] = json.dumps({"pass_config": {"fuse_allreduce_rms": False}})  # FlashInfer's too
    arguments = [f"--{name}={value}" for name, value in options.items()] + [f"--{flag}" for flag in flags]
    return [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), *arguments]
