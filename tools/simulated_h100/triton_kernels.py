"""The simulation of Triton's launches. A hollow GPU compiles each for the H100, and one with values interprets it."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

from simulated_h100 import device
from simulated_h100.device import on_host, require
from simulated_h100.operators import map_tensors, tensors_in

compiled: dict[str, Any] = {}
"""Every variant that a hollow GPU has launched, by its hash."""
_SHARED_BYTES = 232448
"""The shared memory that an H100 gives one program. fla chooses its tiles by it."""
_only_checks = ContextVar("only_checks", default=False)


def install() -> None:
    """Make Triton target an H100, and check and count each of its launches."""
    hopper = GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: hopper,
        utils=SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": _SHARED_BYTES}),
    )
    triton.runtime.driver.set_active(driver)
    kind = triton.JITFunction if device.is_hollow else interpreter.InterpretedFunction
    run = kind.run

    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> None:
        given = tensors_in([args, *options.values()])
        require(all(tensor.is_cuda for tensor in given), "Pointer argument cannot be accessed from Triton")
        if callable(grid):
            grid = grid(dict(zip(kernel.arg_names, args, strict=False)) | options)
        require(max(grid[1:], default=0) < 2**16, "Triton Error [CUDA]: invalid argument")
        args = map_tensors(on_host, args)
        options = {name: map_tensors(on_host, value) for name, value in options.items()}
        device.launched(f"triton:{kernel.__name__}")
        if device.is_hollow:
            binary = run(kernel, *args, grid=grid, warmup=True, **options)
            compiled[binary.hash] = binary
            require(binary.metadata.shared <= _SHARED_BYTES, f"{binary.name} is out of resource: shared memory")
        elif not _only_checks.get():
            run(kernel, *args, grid=grid, warmup=False, **options)

    kind.run = launch
    Autotuner.run = run_first_config
    interpreter._convert_float = partial(_rounding_to_nearest, interpreter._convert_float)


def run_first_config(tuner: Any, *args: Any, **options: Any) -> Any:
    """`Autotuner.run` where nothing can be timed. It writes no timings, which a real GPU would read."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return tuner.fn.run(*args, **options, **tuner.prune_configs(options)[0].all_kwargs())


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

    vars(ops)["active"] = _stand_ins(fused, plain)


def compute_with_plain_recurrence() -> None:
    """The same for the recurrent layers' passes. fla's own code still allocates their results and scratch memory."""
    from moerl.backend import recurrence
    from moerl.backend.ops import plain_recurrence

    fused = recurrence.kernels
    vars(recurrence)["kernels"] = cache(lambda: _stand_ins(fused(), plain_recurrence))


def _stand_ins(fused: ModuleType, plain: ModuleType) -> SimpleNamespace:
    own = [name for name, member in vars(plain).items() if getattr(member, "__module__", None) == plain.__name__]
    names = [name for name in own if not name.startswith("_") and callable(getattr(plain, name))]
    return SimpleNamespace(**{name: partial(_stand_in, getattr(fused, name), getattr(plain, name)) for name in names})


def _stand_in(fused: Callable[..., Any], plain: Callable[..., Any], *args: Any) -> Any:
    token = _only_checks.set(True)
    try:
        outputs = fused(*args)
    finally:
        _only_checks.reset(token)
    _fill(outputs, plain(*(map_tensors(on_host, argument) if tensors_in(argument) else argument for argument in args)))
    return outputs


def _fill(outputs: Any, results: Any) -> None:
    """Copy the reference's results into the kernel's. What only the kernel keeps for its backward pass stays blank."""
    if isinstance(results, torch.Tensor):
        require((outputs.shape, outputs.dtype) == (results.shape, results.dtype), "a kernel and its reference differ")
        on_host(outputs).copy_(results)
    elif results:
        for output, result in zip(outputs, results, strict=True):
            _fill(output, result)
