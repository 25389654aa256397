"""NCCL, carried by gloo. It takes only GPU tensors, and an asynchronous result arrives only once it is waited for."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from simulated_h100 import device
from simulated_h100.device import has_values, on_host, require
from simulated_h100.operators import map_tensors, tensors_in

_Gloo: Any = torch._C._distributed_c10d.ProcessGroupGloo
_library = torch.library.Library("c10d", "IMPL")
_carriers: dict[str, Any] = {}
"""The gloo group that carries each NCCL group's traffic, by the NCCL group's name."""


def install() -> None:
    """Register the `nccl` back end, and replace the CUDA kernel of every collective."""
    dist.Backend.register_backend("nccl", _create_backend, extended_api=True, devices=["cuda"])
    with warnings.catch_warnings(action="ignore"):  # that each overrides a kernel
        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, _, name = qualified.partition("::")
            if namespace == "c10d" and name != "check_for_nan":
                _library.impl(name, partial(_collective, getattr(torch.ops.c10d, name).default), "CUDA")
    for name in ("all_gather_object", "broadcast_object_list", "gather_object", "scatter_object_list"):
        setattr(dist, name, partial(_sending_pickles, getattr(dist, name)))


def _sending_pickles(collective: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Run a collective of Python objects, whose bytes are real even on a hollow GPU."""
    before = device.sends_pickles.set(True)
    try:
        collective(*args, **kwargs)
    finally:
        device.sends_pickles.reset(before)


@cache
def _loopback() -> Any:
    """The gloo device. All groups share one, because each device has a thread that polls."""
    return _Gloo.create_device(interface="lo")


def _create_backend(group: Any, _options: Any) -> Any:
    options = _Gloo._Options()
    options._devices, options._threads, options._timeout = [_loopback()], 2, group.timeout
    gloo = _Gloo(group.store, group.group_rank, group.group_size, options)
    carrier = _carriers[group.group_id] = dist.ProcessGroup(group.store, group.group_rank, group.group_size)
    carrier._register_backend(device.HOST, dist.ProcessGroup.BackendType.GLOO, gloo)
    return gloo


class _Work(dist.Work):
    """The handle of a collective, whose result is delivered when it is first waited for."""

    _kept: ClassVar[list["_Work"]] = []
    """Every instance, because C++ keeps only the base class alive, and may wait at any later time."""

    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__()
        self._finish: Callable[[], None] | None = finish
        self._kept.append(self)

    def wait(self, timeout: Any = None) -> bool:
        finish, self._finish = self._finish, None
        if finish:
            finish()
        return True


def _collective(operator: Any, *args: Any) -> Any:
    """Check a collective's tensors as NCCL would, count the launch, and start it over gloo."""
    name = operator._opname
    given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
    tensors = tensors_in(args)
    for tensor in tensors:
        require(tensor.is_cuda, f"NCCL takes only CUDA tensors, but {name} got one on {tensor.device}")
        require(tensor.is_contiguous() or name == "allgather_", "Tensors must be contiguous")
        require(tensor.dtype is not torch.int16, "Input tensor data type is not supported for NCCL: Short")
        device.require_memory(tensor)
    device.launched(f"nccl:{name}")

    is_real = all(map(has_values, tensors))
    if name == "recv_" and not is_real:
        for tensor in tensors:  # a pipeline stage reads routes from these bytes, so they must name real experts
            on_host(tensor).zero_()
    finish = _carry(operator, given) if is_real else lambda: None
    work: Any = _Work(finish)
    if not given.get("async_op", True):
        work.wait()
    return (args[0], work.boxed()) if len(operator._schema.returns) == 2 else work.boxed()


def _carry(operator: Any, given: dict[str, Any]) -> Callable[[], None]:
    """Start a collective over gloo, on copies of its tensors.

    Returns a function that waits for it, and writes its result to the first argument.
    """
    copies = {name: map_tensors(lambda tensor: on_host(tensor).clone(), value) for name, value in given.items()}
    copies["process_group"] = _carriers[dist.ProcessGroup.unbox(given["process_group"]).group_name].boxed()
    returned = operator(*copies.values())
    work = dist.Work.unbox(returned[-1] if isinstance(returned, tuple) else returned)
    outputs, results = (tensors_in(next(iter(arguments.values()))) for arguments in (given, copies))

    def finish() -> None:
        work.wait()
        if operator._opname != "send":
            for output, result in zip(outputs, results, strict=True):
                on_host(output).copy_(result)

    return finish
