"""The simulated GPU's memory as the host sees it, its queue of copies, and the counts of what it was asked to do."""

import ctypes
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

HOST = torch.device("cpu")
_LARGE = 2**20
_LIBRARIES = ("simulated_h100", "torch", "triton", "contextlib", "einops", "fla.")


@dataclass
class Counts:
    """What the GPU was asked to do. Each counter's keys are the line of code that asked, and what it asked for."""

    launches: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The operators that were launched. Some are several kernels on a real GPU."""
    flops: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The floating-point operations of matmuls. Attention's and the scans' kernels are not among them."""
    waits: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The times that the host waited for the GPU."""
    to_host: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The bytes copied to the host, into `pinned` or `pageable` memory."""
    to_gpu: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The bytes copied to the GPU, out of `pinned` or `pageable` memory."""

    @property
    def pageable(self) -> int:
        """The bytes that were copied through pageable memory, in either direction."""
        return sum(size for (_, memory), size in (self.to_host + self.to_gpu).items() if memory == "pageable")


counts = Counts()
is_installed = False
is_hollow = False
_runtime: Any = None
_copies: deque[tuple[int, Callable[[], None]]] = deque()
_arriving: dict[Tensor, Tensor] = {}
"""The values that a queued copy will deliver, by the host tensor that it will fill."""
_leaving: dict[Tensor, Callable[[], None]] = {}
"""The check that a queued copy's source has not changed, by that host tensor."""
sends_pickles = ContextVar("sends_pickles", default=False)
"""Whether a collective of Python objects is running. Its bytes are real, however many."""
faults: list[str] = []
"""What went wrong in the queue, and has not been raised yet."""


def install(runtime: ctypes.CDLL, hollow: bool) -> None:
    """Connect to the loaded runtime.c, so that its synchronisations finish the queued copies."""
    global is_installed, is_hollow, _runtime
    is_installed, is_hollow, _runtime = True, hollow, runtime
    _runtime.callback = ctypes.CFUNCTYPE(None, ctypes.c_uint64)(lambda copies: wait("synchronize", copies))
    ctypes.c_void_p.in_dll(runtime, "host_waited").value = ctypes.cast(_runtime.callback, ctypes.c_void_p).value


def allow_forks() -> None:
    """Let forked ranks use the GPUs, and so share one process's slow imports. Real CUDA does not survive a fork."""
    torch.cuda.init()
    torch.cuda._is_in_bad_fork = lambda: False


def count_afresh() -> Counts:
    """Start new counts, and return them."""
    global counts
    counts = Counts()
    return counts


def bytes_ever_pinned() -> int:
    return ctypes.c_size_t.in_dll(_runtime, "pinned_bytes").value


def require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def launched(name: str, flops: int = 0) -> None:
    """Count the launch of an operator, after raising any fault from the queue."""
    if faults:  # as on a GPU, a later call reports what went wrong in the queue
        raise RuntimeError(faults.pop())
    cause = _caller(), name
    counts.launches[cause] += 1
    if flops:
        counts.flops[cause] += flops


def wait(reason: str, copies: float = float("inf")) -> None:
    """Count a wait of the host, and finish the queued copies up to the one numbered `copies`."""
    counts.waits[_caller(), reason] += 1
    while _copies and _copies[0][0] <= copies:
        _copies.popleft()[1]()


def has_values(tensor: Tensor) -> bool:
    """Whether a tensor's values are real. On a hollow GPU, floats and whole storages seen as bytes have none."""
    if not (is_hollow and tensor.is_cuda) or sends_pickles.get():
        return True
    return not (
        tensor.is_floating_point() or (tensor.dtype is torch.uint8 and tensor.ndim == 1 and len(tensor) > _LARGE)
    )


def require_memory(tensor: Tensor) -> None:
    """Raise as CUDA would if a GPU tensor's storage has been freed."""
    if tensor.is_cuda and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError(f"CUDA error: an illegal memory access. A {tuple(tensor.shape)} tensor's storage was freed.")


def on_host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor that views the same memory."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=HOST)
    require_memory(tensor)
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), HOST, storage.nbytes())
    blank = torch.empty(0, dtype=tensor.dtype, device=HOST)
    return blank.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def invent(values: Tensor) -> None:
    """Fill in what a hollow GPU could not compute: indices count along the last axis, and all else is 1."""
    if values.ndim and values.dtype in (torch.int64, torch.int32):
        values.copy_(torch.arange(values.shape[-1], device=HOST))
    elif values.numel() <= _LARGE or not (values.is_floating_point() or values.dtype is torch.uint8):
        values.fill_(1)  # large floats stay untouched, and so take no RAM


def copy(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The `copy_` operator. An asynchronous copy to pinned memory arrives only once the host waits for it."""
    source = torch.as_tensor(source)
    into, values = on_host(destination), on_host(source)
    is_real = has_values(destination) and has_values(source)
    is_queued = False
    if destination.is_cuda != source.is_cuda:
        is_queued = _cross(destination, source, non_blocking)
    if is_real and is_queued and source.is_cuda:
        _deliver_around(into)
        for sent in _overlapping(_leaving, into):  # these copies come earlier in the stream
            _finish_sending(sent)
        _arriving[into] = values.clone()
        into.fill_(torch.nan if into.is_floating_point() else 113)  # what an early read finds
        _queue(lambda: _deliver(into))
    elif is_real:
        if is_queued:
            _deliver_around(values)
        into.copy_(values)
        if is_queued:
            view = values.detach()  # a key of its own, since one tensor may be sent twice
            _leaving[view] = _requiring_unchanged(view)
            _queue(lambda: _finish_sending(view))
    elif has_values(destination):
        invent(into)
    launched("copy_")
    return destination


def _cross(destination: Tensor, source: Tensor, non_blocking: bool) -> bool:
    """Count a copy between host and GPU. Returns whether it is still under way when the call returns."""
    on_gpu, host = (destination, source) if destination.is_cuda else (source, destination)
    # Torch gathers or converts anything else on the host, in a pageable temporary.
    is_direct = (non_blocking or host.dtype == on_gpu.dtype) and host.numel() == on_gpu.numel() and _is_dense(host)
    is_pinned = is_direct and host.is_pinned()
    moved = counts.to_gpu if destination.is_cuda else counts.to_host
    moved[_caller(), "pinned" if is_pinned else "pageable"] += destination.nbytes
    if not non_blocking or (source.is_cuda and not is_pinned):
        wait("copy to the GPU" if destination.is_cuda else "copy to the host")
    return non_blocking and is_pinned


def _is_dense(tensor: Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])).is_contiguous()


def _queue(finish: Callable[[], Any]) -> None:
    queued = ctypes.c_uint64.in_dll(_runtime, "queued_copies")
    queued.value += 1
    _copies.append((queued.value, finish))


def _deliver(into: Tensor) -> None:
    if into in _arriving:
        into.data.copy_(_arriving.pop(into))


def _deliver_around(host: Tensor) -> None:
    """Deliver the queued copies into this host memory. A stream keeps its order, so a later copy finds them there."""
    for into in _overlapping(_arriving, host):
        _deliver(into)


def _overlapping(tensors: Iterable[Tensor], host: Tensor) -> list[Tensor]:
    start, end = host.data_ptr(), host.data_ptr() + host.nbytes
    return [other for other in tensors if other.data_ptr() < end and start < other.data_ptr() + other.nbytes]


def _finish_sending(source: Tensor) -> None:
    if source in _leaving:
        _leaving.pop(source)()


def _requiring_unchanged(source: Tensor) -> Callable[[], None]:
    """Return a check that notes a fault if `source` has changed since this call."""

    def raw() -> Tensor:
        return source.detach().reshape(-1).view(torch.uint8)

    sent, caller = raw().clone(), _caller()

    def check() -> None:
        if not torch.equal(raw(), sent):
            faults.append(f"The pinned memory that {caller} sent was overwritten before the copy had finished.")

    return check


def _caller() -> str:
    """The module and line of the innermost caller outside torch and the other libraries."""
    frame: Any = sys._getframe(1)
    while frame:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(_LIBRARIES):
            return f"{module}:{frame.f_lineno}"
        frame = frame.f_back
    return "autograd:0"
