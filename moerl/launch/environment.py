"""Which of the user's environment variables reach a job's processes.

A shell or a container that was set up for other work has many that would break a job, or quietly change its numbers.
"""

import logging
import os
import re

from moerl import vllm_plugin

log = logging.getLogger(__name__)

_OF_THE_ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")

# vLLM has hundreds of variables and adds more, so the harmless ones are listed. They describe the machine, or the log.
_VLLM_HARMLESS = {
    *("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "VLLM_DISABLE_COMPILE_CACHE", "VLLM_TUNED_CONFIG_FOLDER"),
    *("VLLM_NCCL_SO_PATH", "VLLM_CUDART_SO_PATH", "VLLM_ENABLE_CUDA_COMPATIBILITY", "VLLM_CUDA_COMPATIBILITY_PATH"),
    *("VLLM_SKIP_P2P_CHECK", "VLLM_ALLREDUCE_USE_SYMM_MEM", "VLLM_WSL2_ENABLE_PIN_MEMORY", "VLLM_RPC_BASE_PATH"),
    *("VLLM_ENGINE_READY_TIMEOUT_S", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"),
    *("VLLM_LOGGING_LEVEL", "VLLM_LOG_STATS_INTERVAL"),
}
_HARMFUL = {
    "TRITON_INTERPRET",  # every kernel would run in Python
    "PYTORCH_NO_CUDA_MEMORY_CACHING",  # CUDA graphs and IPC need the caching allocator
    "NCCL_COMM_ID",  # every group would meet at that one address
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),  # float32 would not be float32
    vllm_plugin.CPU_VARIABLE,
}
_NOT_FOR_SERVERS = {
    *_OF_THE_ALLOCATOR,  # vLLM maps its own memory to sleep, and shares it between its ranks
    *("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"),  # its CUDA graphs are cut from the compiled model
    "PROMETHEUS_MULTIPROC_DIR",  # another service's folder
}
# A child that saw the variables of a torchrun around us would try to join it. `PET_` ones are torchrun's own options.
_OF_TORCHRUN = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|(TORCHELASTIC|MASTER|GROUP|ROLE|PET)_.*")


def harmful() -> list[str]:
    """The variables of this process that none of a job's may have. A trainer too runs vLLM's code, to send weights."""
    return sorted(
        name for name in os.environ if name in _HARMFUL or (name.startswith("VLLM_") and name not in _VLLM_HARMLESS)
    )


def announce(ignored: list[str]) -> None:
    if ignored:
        log.info(f"Ignoring {', '.join(ignored)} from the environment; docs/running.md says why.")


def inherited(is_server: bool) -> dict[str, str]:
    """What a child gets of this process's environment."""
    withheld = {*harmful(), *(_NOT_FOR_SERVERS if is_server else ())}
    return {
        name: _on_native_allocator(value) if name in _OF_THE_ALLOCATOR else value
        for name, value in os.environ.items()
        if name not in withheld and not _OF_TORCHRUN.fullmatch(name)
    }


def _on_native_allocator(settings: str) -> str:
    """The other back end, `cudaMallocAsync`, cannot share memory with a server."""
    return ",".join(field for field in settings.split(",") if field.partition(":")[0].strip() != "backend")
