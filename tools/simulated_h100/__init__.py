"""A simulated H100: real `cuda` tensors, autograd threads and caching allocator, computed by the CPU.

It shows wrong use of a GPU and what a job holds and copies. It shows nothing of a real kernel's speed or rounding.

    Simulation(gpus=2).install()                        # in this process, before torch is imported
    subprocess.run(command, env=os.environ | Simulation(gpus=2).environment())

Begin with `Simulation` here. `runtime.c` stands in for the CUDA runtime, and `device` holds the memory, the queue of
copies and the counts. `operators`, `cuda_only`, `collectives` and `triton_kernels` compute. `full_size` is the body of
tools/simulate_h100.py.
"""

import ctypes
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

VARIABLE = "SIMULATED_H100"
_HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Simulation:
    """The settings of a set of simulated GPUs, which can be given to this process or to its children."""

    gpus: int = 1
    gib: float = 79.0
    """The GiB of GPU memory that one process may allocate."""
    hollow: bool = False
    """Whether only integers are computed. Floats then have shapes and addresses but no values, and take no RAM."""
    disk: str | None = None
    """A folder for files that back the GPUs' memory, if that is more than the RAM."""

    def environment(self) -> dict[str, str]:
        """Variables that give every Python process started with them these GPUs."""
        paths = [str(_HERE / "startup"), str(_HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {VARIABLE: json.dumps(asdict(self)), "PYTHONPATH": os.pathsep.join(paths)}

    def install(self) -> None:
        """Give this process these GPUs. It must not have imported torch yet."""
        if "torch" in sys.modules:
            raise ImportError("The simulated H100 must be installed before torch loads the real CUDA runtime.")
        sys.meta_path.insert(0, _OnImport("torch", self._around_torch))
        sys.meta_path.insert(0, _OnImport("moerl.backend.ops", self._around_ops))
        sys.meta_path.insert(0, _OnImport("moerl.backend.recurrence", self._around_recurrence))

    def _around_torch(self, load: Callable[[], None]) -> None:
        os.environ["TRITON_INTERPRET"] = "0" if self.hollow else "1"
        runtime = ctypes.CDLL(str(_compiled_runtime()), ctypes.RTLD_GLOBAL)
        disk = self.disk.encode() if self.disk else None
        runtime.simulate(self.gpus, ctypes.c_size_t(int(self.gib * 2**30)), disk)
        load()
        from simulated_h100 import collectives, device, operators, triton_kernels

        device.install(runtime, self.hollow)
        for part in (operators, collectives, triton_kernels):
            part.install()

    def _around_ops(self, load: Callable[[], None]) -> None:
        load()
        if not self.hollow:
            from simulated_h100 import triton_kernels

            triton_kernels.compute_with_plain_kernels()

    def _around_recurrence(self, load: Callable[[], None]) -> None:
        load()
        if not self.hollow:
            from simulated_h100 import triton_kernels

            triton_kernels.compute_with_plain_recurrence()


def is_active() -> bool:
    """Whether this process's GPUs are simulated."""
    return getattr(sys.modules.get("simulated_h100.device"), "is_installed", False)  # a test may merely import it


def obstacle() -> str | None:
    """Why the simulation cannot run on this machine, if it cannot."""
    if shutil.which(_compiler()) is None:
        return f"the simulated H100 needs a C compiler, and `{_compiler()}` is not on PATH"
    # An older torch makes its own NCCL groups, whatever is registered under that name.
    if _cuda_headers() is None or [*map(int, metadata.version("torch").split(".")[:2])] < [2, 14]:
        return "the simulated H100 needs torch 2.14 or later, built for CUDA 13"
    return None


class _OnImport(MetaPathFinder):
    """An import hook. When the module `name` is first imported, `around` is called with the function that runs it."""

    def __init__(self, name: str, around: Callable[[Callable[[], None]], None]) -> None:
        self._name, self._around = name, around

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec and spec.loader:
            run = spec.loader.exec_module
            vars(spec.loader)["exec_module"] = lambda module: self._around(lambda: run(module))
        return spec


def _compiler() -> str:
    return os.environ.get("CC", "cc")


def _cuda_headers() -> Path | None:
    try:
        files = metadata.files("nvidia-cuda-runtime") or []
    except metadata.PackageNotFoundError:
        return None
    return next((Path(file.locate()).parent for file in files if file.name == "cuda_runtime_api.h"), None)


def _compiled_runtime() -> Path:
    """Compile runtime.c, unless that has been done, and return the library's path."""
    source, headers = _HERE / "runtime.c", _cuda_headers()
    digest = hashlib.sha256(source.read_bytes() + str(headers).encode()).hexdigest()[:16]
    library = _HERE / "__pycache__" / f"runtime-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:  # other processes may be compiling it too
            # Torch opens the driver by this name. Triton's wheel has the crt headers that the runtime's include.
            crt = metadata.distribution("triton").locate_file("triton/backends/nvidia/include")
            options = ["-shared", "-fPIC", "-O1", "-Wl,-soname,libcuda.so.1", f"-I{headers}", f"-I{crt}"]
            subprocess.run([_compiler(), *options, source, "-o", Path(folder, library.name)], check=True)
            Path(folder, library.name).rename(library)
    return library
