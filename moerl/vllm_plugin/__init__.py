"""moerl's plugin for vLLM, and the only code that imports vLLM.

Begin at worker.py, which receives weights inside a server; broadcaster.py is the trainer's end. guard.py protects the
server's routes, model_fixes.py corrects its models, sampling_masks.py bounds the kept sets that it returns, and the
cpu_* modules run the official wheel on a CPU.

vLLM loads this module very early in each of its processes, so it stays light.
"""

import os
import sys
from pathlib import Path

TRANSFER_BACKEND = "moerl_files"
RESIDENT_NCCL_BACKEND = "moerl_resident_nccl"
CPU_VARIABLE = "MOERL_VLLM_CPU"

_ENTRY_POINTS = f"""\
[vllm.platform_plugins]
moerl = {__name__}:platform

[vllm.general_plugins]
moerl = {__name__}:register
"""


def advertise(folder: Path) -> None:
    """Make a vLLM with `folder` on its PYTHONPATH find this plugin.

    Unlike installed entry points, this works from a bare checkout and leaves the environment's other servers alone.
    """
    info = folder / "moerl_vllm_plugin-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: moerl-vllm-plugin\nVersion: 0\n")
    (info / "entry_points.txt").write_text(_ENTRY_POINTS)


def platform() -> str | None:
    """Name the CPU platform if it is asked for, and hide two kernel libraries before vLLM looks for them."""
    # FlashInfer compiles its kernels with nvcc on first use. vLLM takes them wherever it finds the package, for
    # some with no switch, such as DeepSeek's rope. Without the package it uses kernels of its own.
    sys.modules.setdefault("flashinfer", None)  # type: ignore[arg-type]
    # On a GPU every rotary embedding imports flash-attn, and dies of a broken one, although only ROCm uses it.
    sys.modules.setdefault("flash_attn", None)  # type: ignore[arg-type]
    return f"{__name__}.cpu_platform.TorchCpuPlatform" if os.environ.get(CPU_VARIABLE) == "1" else None


def register() -> None:
    """Register moerl's weight-transfer back ends with vLLM, and its corrections to vLLM's models."""
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory as Factory

    from moerl.vllm_plugin import model_fixes

    model_fixes.install()
    for backend, receiver in ((TRANSFER_BACKEND, "FileReceiver"), (RESIDENT_NCCL_BACKEND, "ResidentNcclReceiver")):
        if backend not in Factory._registry:  # a forked worker inherits the registration
            Factory.register_engine(backend, f"{__name__}.worker", receiver)
