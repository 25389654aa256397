"""vLLM's CUDA code, told that it has H100s. Its configs, model classes and loaders are real; no kernel runs.

It lives in a process of its own, since vLLM chooses its platform once. `MockedVllm.run(name, server, ...)` calls a
function of `cases.py` there, with the command line and the environment that moerl would give that server.
"""

import pickle
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from moerl import vllm_plugin
from moerl.supervisor.processes import child_environment

COMPILER = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
# What vLLM's extension modules want of the driver as they are loaded.
_DRIVER_CALLS = """CtxGetCurrent CtxSetCurrent DeviceGetAttribute DevicePrimaryCtxRetain DriverGetVersion GetErrorString
GetProcAddress_v2 MemAddressFree MemAddressReserve MemCreate MemGetAllocationGranularity MemMap MemRelease MemSetAccess
MemUnmap PointerGetAttribute TensorMapEncodeTiled"""
_NO_DEVICE = 100


@dataclass(frozen=True)
class Launch:
    """A server, as a job would start it."""

    command: list[str]
    environment: dict[str, str]


class MockedVllm:
    def __init__(self, folder):
        self.scratch, self._process = folder, None
        vllm_plugin.advertise(folder)
        source = "".join(f"int cu{name}(void) {{ return {_NO_DEVICE}; }}\n" for name in _DRIVER_CALLS.split())
        build = [COMPILER, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "driver.so", "-x", "c", "-"]
        subprocess.run(build, input=source, text=True, check=True)
        # With a toolkit in sight, vLLM would choose kernels that need it.
        (folder / "bin").mkdir()
        for tool in ("nvcc", "ninja"):
            (folder / "bin" / tool).write_text("#!/bin/sh\necho 'Cuda compilation tools, release 13.0, V13.0.88'\n")
            (folder / "bin" / tool).chmod(0o755)

    def run(self, case, server, *arguments):
        environment = child_environment(server.environment, is_server=True)
        environment |= {"PATH": f"{self.scratch / 'bin'}:{environment['PATH']}", "CUDA_HOME": str(self.scratch)}
        environment["VLLM_CACHE_ROOT"] = str(self.scratch / "cache")
        if self._process is None or self._process.poll() is not None:
            with (self.scratch / "log.txt").open("w") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-m", f"{__name__}.h100", self.scratch / "driver.so"],
                    cwd=Path(__file__).parents[3],
                    env=environment,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
        try:
            pickle.dump((case, Launch(server.command, environment), arguments), self._process.stdin)
            self._process.stdin.flush()
            error, result = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            error, result = f"The process ended.\n{(self.scratch / 'log.txt').read_text()[-5000:]}", None
        assert error is None, error
        return result

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
