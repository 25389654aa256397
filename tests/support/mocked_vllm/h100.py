"""The mocked process. It has vLLM see H100s, and then answers `MockedVllm.run` until its input closes."""

import ctypes
import gc
import os
import pickle
import sys
import traceback
from types import SimpleNamespace
from unittest import mock

import torch

_NAME, _BYTES, _CAPABILITY = "NVIDIA H100 80GB HBM3", 81559 * 2**20, (9, 0)


def pretend(driver):
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        torch.cuda.is_available()  # torch remembers that there is none, and so never calls the false driver
        import vllm.triton_utils  # noqa: F401  # with a GPU in sight and no driver it disables Triton, which Mamba-2 imports
    ctypes.CDLL(driver, mode=ctypes.RTLD_GLOBAL)
    properties = SimpleNamespace(
        name=_NAME,
        major=_CAPABILITY[0],
        minor=_CAPABILITY[1],
        total_memory=_BYTES,
        multi_processor_count=132,
        shared_memory_per_block_optin=232448,
        is_integrated=False,
    )
    torch.cuda.get_device_properties = lambda *_, **__: properties
    torch.cuda.get_device_capability = lambda *_, **__: _CAPABILITY
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0

    from vllm import platforms
    from vllm.third_party import pynvml

    answers = {
        "Init": None,
        "Shutdown": None,
        "DeviceGetCount": 8,
        "DeviceGetHandleByIndex": "a handle",
        "DeviceGetName": _NAME,
        "DeviceGetUUID": "GPU-0",
        "DeviceGetCudaComputeCapability": _CAPABILITY,
        "DeviceGetMemoryInfo": SimpleNamespace(total=_BYTES),
    }
    for call, answer in answers.items():
        setattr(pynvml, f"nvml{call}", lambda *_, answer=answer: answer)
    platforms._current_platform = None  # it now chooses as on such a machine, and asks moerl's plugin too
    assert platforms.current_platform.is_cuda()

    from vllm.model_executor.models import registry
    from vllm.platforms import cuda

    cuda._cuda_device_count_stateless = lambda *_: 8
    cuda.CudaPlatformBase.is_pin_memory_available = classmethod(lambda _: False)
    registry._run_in_subprocess = lambda inspect: inspect()  # a new process would not be told


def main():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # vLLM logs to stdout
    gc.disable()
    pretend(sys.argv[1])
    from tests.support.mocked_vllm import cases

    gc.freeze()
    gc.enable()
    while sys.stdin.buffer.peek():
        case, server, arguments = pickle.load(sys.stdin.buffer)
        try:
            with mock.patch.dict(os.environ, server.environment, clear=True):
                answer = None, getattr(cases, case)(server.command, *arguments)
        except (Exception, SystemExit):  # the parser exits
            answer = traceback.format_exc(), None
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main()
