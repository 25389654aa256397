"""Checks of this machine: its driver, its GPUs' compute mode, Triton's compiler and release, and its memory limit."""

import ctypes
import logging
import math
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pynvml
import torch

from moerl.errors import InputError

log = logging.getLogger(__name__)

_FIRST_DRIVER = {12: 525, 13: 580}
"""The oldest NVIDIA driver for each major version of CUDA."""
_MISCOMPILING_TRITONS = (3, 4, 0), (3, 7, 1)
"""The first Triton that miscompiles fla's gradients for Hopper GPUs, and the first that mends it."""
_OR_CPU = "To run on the CPU instead, set CUDA_VISIBLE_DEVICES to an empty string."
_CGROUP_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}
"""The hierarchy's folder and the memory limit's file, by controller, which is blank in cgroup v2."""


def require_usable_machine() -> None:
    """Raise if this machine has GPUs that a job could not use. With no driver or visible GPU, it is a CPU machine."""
    if torch.cuda.is_available():
        require_triton_compiler()
    elif os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and (supported := _cuda_of_driver()):
        raise InputError(f"{_why_torch_sees_no_gpu(supported)} {_OR_CPU}")


def require_triton_compiler() -> None:
    """Build a C extension with the compiler and headers that Triton will use before its first kernel, or raise."""
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if compiler is None or not shutil.which(compiler):
        lack = "neither gcc nor clang is on PATH" if compiler is None else f"CC='{compiler}' is not a program"
        raise InputError(
            f"Triton's GPU kernels need a C compiler, and {lack}. Install one (apt install gcc), or set CC to its path."
        )
    headers = Path(sysconfig.get_path("include", "posix_prefix"))
    if not (headers / "Python.h").is_file():
        raise InputError(
            f"Triton's GPU kernels need Python's headers, and {headers} has no Python.h. Install them "
            f"(apt install python3.{sys.version_info.minor}-dev)."
        )
    with tempfile.TemporaryDirectory(prefix="moerl-") as folder:
        Path(folder, "probe.c").write_text("#include <Python.h>\n")
        command = [compiler, f"{folder}/probe.c", "-shared", "-fPIC", f"-I{headers}", "-o", f"{folder}/probe.so"]
        built = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if built.returncode:
        raise InputError(
            f"Triton's GPU kernels need a C compiler, and {compiler} cannot build a Python extension. Install the C "
            f"library's headers (apt install libc6-dev), or set CC to another. It said:\n{built.stderr[-1000:]}"
        )


def require_sound_triton() -> None:
    """Raise if this machine's Triton would give a Gated DeltaNet or Mamba-2 layer wrong gradients.

    The fault is in `dot(trans(ds), q)` at 64 key columns, and spoils the keys' and the decays' gradients.
    Both kinds' backward kernels have that product, though fla refuses only Mamba-2's. Forward passes are sound.
    """
    if not torch.cuda.is_available():
        return
    import triton  # only a machine with a GPU needs to have it

    (first, mended), release = _MISCOMPILING_TRITONS, tuple(map(int, re.findall(r"\d+", triton.__version__)[:3]))
    gpus = range(torch.cuda.device_count())
    if first <= release < mended and any(torch.cuda.get_device_properties(gpu).major == 9 for gpu in gpus):
        raise InputError(
            f"This model has recurrent layers, and Triton {triton.__version__} computes wrong gradients for them on "
            "Hopper GPUs, such as the H100 and H200. Install a torch that brings Triton "
            f"{'.'.join(map(str, mended))} or later, as torch 2.14 does."
        )


def require_compute_mode(gpus: Iterable[int]) -> None:
    """Raise if a GPU's compute mode refuses its processes. `gpus` lists a GPU, by torch's number, once for each."""
    if not torch.cuda.is_available():
        return
    try:
        with _nvml():
            for gpu, processes in sorted(Counter(gpus).items()):
                if gpu < torch.cuda.device_count():  # whoever places the processes refuses too few GPUs
                    _require_room(gpu, processes)
    except pynvml.NVMLError as error:
        log.warning(f"The GPUs' compute mode was not checked ({error}). Processes that share a GPU need it at Default.")


def memory_limit(root: Path = Path("/")) -> float:
    """The bytes of RAM that a container or a Slurm job allows this process. The kernel kills a job that passes it.

    It is the least limit of the process's control group and those above it, or infinity.
    """
    limits = [math.inf]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for hierarchy, name in (_CGROUP_FILES[key] for key in controllers.split(",") if key in _CGROUP_FILES):
            # A container may see only its own group, at the top of the hierarchy.
            group = Path(path.lstrip("/"))
            files = (root / "sys/fs/cgroup" / hierarchy / folder / name for folder in (group, *group.parents))
            texts = (file.read_text().strip() for file in files if file.is_file())
            limits += [int(text) for text in texts if text != "max"]
    return min(limits)


def _require_room(gpu: int, processes: int) -> None:
    # By UUID, since CUDA_VISIBLE_DEVICES renumbers the GPUs for torch and not for NVML.
    handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(gpu).uuid}")
    mode = pynvml.nvmlDeviceGetComputeMode(handle)
    # The Multi-Process Service is the one process that an exclusive GPU admits, and it works for all others.
    has_service = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        fault = "Prohibited, so no process can use it"
    elif mode != pynvml.NVML_COMPUTEMODE_DEFAULT and processes > 1 and not has_service:
        fault = f"Exclusive_Process, and this job puts {processes} processes on it"
    else:
        return
    raise InputError(
        f"GPU {gpu}'s compute mode is {fault}. As root, run `nvidia-smi --id={pynvml.nvmlDeviceGetIndex(handle)} "
        "--compute-mode=DEFAULT`, or ask the machine's administrator to."
    )


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _cuda_of_driver() -> int | None:
    """The newest CUDA that the driver supports, such as 12040 for 12.4. None without a driver or a GPU."""
    try:
        with _nvml():
            return pynvml.nvmlSystemGetCudaDriverVersion_v2() if pynvml.nvmlDeviceGetCount() else None
    except pynvml.NVMLError_DriverNotLoaded:
        return None
    except pynvml.NVMLError_LibraryNotFound:
        return _cuda_of_driver_without_nvml()
    except pynvml.NVMLError as error:
        raise InputError(
            f"This machine's NVIDIA driver does not work ({error}), so torch sees no GPU. Reboot if the driver was "
            f"just updated, and check that `nvidia-smi` runs. {_OR_CPU}"
        ) from None


def _cuda_of_driver_without_nvml() -> int | None:
    """Ask the driver's CUDA library instead, which is all that a container may be given."""
    try:
        driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return None
    return None if driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version)) else version.value


def _why_torch_sees_no_gpu(supported: int) -> str:
    if torch.version.cuda is None:
        return "This machine has an NVIDIA GPU, but torch is built without CUDA. Install a CUDA build of it."
    needed = int(torch.version.cuda.partition(".")[0])
    if supported // 1000 < needed:
        driver = f"driver {_FIRST_DRIVER[needed]} or later" if needed in _FIRST_DRIVER else "a newer driver"
        return (
            f"This machine's NVIDIA driver supports CUDA {supported // 1000}.{supported % 1000 // 10}, which is too "
            f"old for torch's CUDA {torch.version.cuda}, so torch sees no GPU. Install {driver}."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    suspect = f"CUDA_VISIBLE_DEVICES={visible} names one that exists, and that " if visible else ""
    return (
        f"This machine has an NVIDIA GPU, but torch cannot use it. Check that {suspect}"
        "`python -c 'import torch; torch.cuda.init()'` runs; it prints CUDA's reason."
    )
