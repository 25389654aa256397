"""The simulation of Triton's launches. A hollow GPU compiles each for the H100, and one with values interprets it."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from simulated_h100 import device
from simulated_h100.device import on_host, require
from simulated_h100.operators import map_tensors, tensors_in

compiled: dict[str, Any] = {}
"""Every variant that a hollow GPU has launched, by its hash."""
_only_checks = ContextVar("only_checks", default=False)


def install() -> None:
    """Make Triton target an H100, and check and count each of its launches."""
    hopper = GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: hopper
    )
    triton.runtime.driver.set_active(driver)
    kind = triton.JITFunction if device.is_hollow else interpreter.InterpretedFunction
    run = kind.run

    def launch(kernel: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **options: Any) -> None:
        require(all(tensor.is_cuda for tensor in tensors_in(args)), "Pointer argument cannot be accessed from Triton")
        require(max(grid[1:], default=0) < 2**16, "Triton Error [CUDA]: invalid argument")
        args = map_tensors(on_host, args)
        device.launched(f"triton:{kernel.__name__}")
        if device.is_hollow:
            binary = run(kernel, *args, grid=grid, warmup=True, **options)
            compiled[binary.hash] = binary
        elif not _only_checks.get():
            run(kernel, *args, grid=grid, warmup=False, **options)

    kind.run = launch
    interpreter._convert_float = partial(_rounding_to_nearest, interpreter._convert_float)


def _rounding_to_nearest(convert: Callable[..., Any], values: np.ndarray, source: Any, target: Any, mode: Any) -> Any:
    """Convert float32 to bfloat16 by rounding, as the GPU does. The interpreter would truncate."""
    if not (source.is_fp32() and target.is_bf16()):
        return convert(values, source, target, mode)
    return torch.tensor(values).bfloat16().view(torch.uint16).numpy()


def compute_with_plain_kernels() -> None:
    """Have `ops.active` check each fused kernel's launch, and take its values from `plain`.

    Interpreting a whole model would take minutes. Whoever calls `fused` itself, as the tests that compare the two do,
    still gets the interpreter.
    """
    from moerl.backend import ops
    from moerl.backend.ops import fused, plain

    names = [name for name, member in vars(plain).items() if getattr(member, "__module__", None) == plain.__name__]
    functions = {name: partial(_stand_in, getattr(fused, name), getattr(plain, name)) for name in names}
    vars(ops)["active"] = SimpleNamespace(**functions)


def _stand_in(fused: Callable[..., Any], plain: Callable[..., Any], *args: Any) -> Any:
    token = _only_checks.set(True)
    try:
        outputs = fused(*args)
    finally:
        _only_checks.reset(token)
    results = plain(*(map_tensors(on_host, argument) if tensors_in(argument) else argument for argument in args))
    for output, result in zip(tensors_in(outputs), tensors_in(results), strict=True):
        on_host(output).copy_(result)
    return outputs
