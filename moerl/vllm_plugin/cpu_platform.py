"""The platform that runs the official vLLM wheel on a CPU.

The server, scheduler, prefix cache, loaders and route capture stay vLLM's own.
"""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class TorchCpuPlatform(CpuPlatform):
    """vLLM's CPU platform, set up for `TorchCpuWorker` so that it needs no compiled kernels."""

    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing: the wheel has no CPU kernels, and the worker supplies them in PyTorch."""

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER  # selects the runner that needs no Triton

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.parallel_config.worker_cls = "moerl.vllm_plugin.cpu_worker.TorchCpuWorker"
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        _permit_route_capture(type(vllm_config))
        super().check_and_update_config(vllm_config)
        # Each saves a process from importing torch and vLLM again.
        if vllm_config.parallel_config.world_size == 1:
            vllm_config.parallel_config.distributed_executor_backend = "uni"
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"


def _permit_route_capture(config_class: Any) -> None:
    """Take route capture off vLLM's list of what its CPU runner lacks, since ours has it."""
    list_missing = config_class._get_standalone_cpu_model_runner_unsupported_features

    def without_route_capture(config: Any) -> list[str]:
        return [feature for feature in list_missing(config) if not feature.startswith("routed-expert")]

    config_class._get_standalone_cpu_model_runner_unsupported_features = without_route_capture
