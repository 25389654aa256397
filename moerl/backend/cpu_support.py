"""Lets Megatron-core, which names CUDA throughout, run on CPU ranks.

Each Megatron module gets a stand-in under its global name `torch`; every other library keeps the real one. Patching
torch's factories for the whole process is no alternative: transformers then loads a wrong model without an error.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, Self
from unittest import mock

import torch

_CPU = torch.device("cpu")


class _StandIn:
    """A module with some names replaced."""

    def __init__(self, module: ModuleType, **replacements: Any) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _CpuStream:
    """A stand-in for a CUDA stream. A CPU's work is already done, so there is nothing to wait for."""

    def wait_stream(self, stream: Self) -> None: ...

    def synchronize(self) -> None: ...


def _placing_on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return create


def _torch_stand_in() -> _StandIn:
    def rng_state(*args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.get_rng_state()  # recompute saves it; nothing draws from it, as there is no dropout

    stream = _CpuStream()
    cuda = _StandIn(
        torch.cuda,
        current_device=lambda: _CPU,
        current_stream=lambda: stream,
        Stream=lambda: stream,
        stream=lambda _: nullcontext(),
        synchronize=lambda: None,
        is_current_stream_capturing=lambda: False,
        manual_seed=lambda _: None,
        get_rng_state=rng_state,
        random=_StandIn(torch.cuda.random, get_rng_state=rng_state),
    )
    return _StandIn(
        torch,
        cuda=cuda,
        **{name: _placing_on_cpu(getattr(torch, name)) for name in ("tensor", "zeros", "ones", "empty")},
    )


_TORCH = _torch_stand_in()


class _Loader(SourceFileLoader):
    """Executes a Megatron module, and then swaps its `torch` for the stand-in."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        names = vars(module)
        if names.get("torch") is torch:
            names["torch"] = _TORCH
        if "_lazy_call" in names:  # it queues work for CUDA's start, so the queue would grow with every recompute
            names["_lazy_call"] = lambda _: None


class _Finder(MetaPathFinder):
    """Gives every module of `megatron.core` the `_Loader`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("megatron.core") else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


def install() -> None:
    """Make every Megatron module use the stand-in. Call it before Megatron is imported."""
    if "megatron.core" in sys.modules:
        raise ImportError("On a CPU, import moerl.backend before megatron.core.")
    sys.meta_path.insert(0, _Finder())


def staying_on_cpu() -> AbstractContextManager[Any]:
    """Make `.cuda()` do nothing if there is no GPU. A pipeline's constructor calls it on the tied embedding."""
    return nullcontext() if torch.cuda.is_available() else mock.patch.object(torch.Tensor, "cuda", lambda self: self)


@contextmanager
def tensor_types_named_as_cuda() -> Iterator[None]:
    """Make a parameter's `.type()` give CUDA's names, such as torch.cuda.FloatTensor.

    The constructor of Megatron's optimizer sorts parameters by those names.
    """
    real_type = torch.Tensor.type

    def cuda_type(tensor: torch.Tensor) -> str:
        return "torch.cuda." + real_type(tensor).rpartition(".")[2]

    with mock.patch.object(torch.nn.Parameter, "type", cuda_type):
        yield
