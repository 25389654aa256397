"""All that imports vLLM. It loads this module very early in each of its processes, so it stays light."""

import os
from pathlib import Path

TRANSFER_BACKEND = "moerl_files"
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
    return f"{__name__}.cpu_platform.TorchCpuPlatform" if os.environ.get(CPU_VARIABLE) == "1" else None


def register() -> None:
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory as Factory

    if TRANSFER_BACKEND not in Factory._registry:  # a forked worker inherits the registration
        Factory.register_engine(TRANSFER_BACKEND, f"{__name__}.receiver", "FileReceiver")
