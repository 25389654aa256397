"""Torch's CUDA operators, each computed by its CPU kernel under CUDA's rules about devices and waiting."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulated_h100 import cuda_only, device
from simulated_h100.device import HOST, has_values, on_host

# These allocate or describe memory, and run as they are.
_NATIVE = {"empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "is_pinned", "_pin_memory"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# The host needs these results, or their sizes.
_WAITING = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "bincount",
    "repeat_interleave",
    "_unique",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
}
_MATMULS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}
"""Where each matmul has its left factor among its arguments."""
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    """Replace the CUDA kernel of every ATen operator that computes."""
    for kernel in ("flash", "mem_efficient", "cudnn"):  # transformers' attention then takes the plain formula
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(False)
    with warnings.catch_warnings(action="ignore"):  # that each overrides a kernel
        _library.impl("copy_", device.copy, "CUDA")
        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, _, name = qualified.partition("::")
            base, _, overload = name.partition(".")
            if namespace != "aten" or base in _NATIVE or name == "copy_":
                continue
            if torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA"):
                operator = getattr(getattr(torch.ops.aten, base), overload or "default")
                if not operator.is_view:
                    _library.impl(name, _Kernel(name, operator), "CUDA", allow_override=True)


def tensors_in(value: Any) -> list[Tensor]:
    """List the tensors in a value, through nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(change: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """Apply `change` to each instance of `kind` in a value, through nested lists and tuples."""
    if isinstance(value, list | tuple):
        changed = [map_tensors(change, item, kind) for item in value]
        return changed if isinstance(value, list) else tuple(changed)
    return change(value) if isinstance(value, kind) else value


@dataclass(frozen=True)
class _Result:
    """A tensor that an operator returned."""

    values: Tensor
    """Its values on the host, or on the meta device if a hollow GPU did not compute it."""
    argument: int | None
    """Its place among the tensors that the operator was given, if it is one of them."""


class _Kernel:
    """The stand-in for one operator's CUDA kernel."""

    def __init__(self, name: str, operator: Any) -> None:
        self._name, self._operator = name.partition(".")[0], operator
        self._model = cuda_only.MODELS.get(name)
        self._shapes: dict[Any, tuple[Any, list[int]]] = {}
        """A hollow GPU's outcomes by their arguments. Torch works shapes out in Python, which is slow."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in([args, *kwargs.values()])
        gpu = self._check(tensors, args, kwargs)
        if all(map(has_values, tensors)) and (tensors or not device.is_hollow or not _makes_floats(kwargs)):
            outcome, scratch = self._compute(args, kwargs, tensors, on_host)
        elif self._name == "_local_scalar_dense":
            return 1.0
        else:
            key = _signature([args, *kwargs.items()])
            if key not in self._shapes:
                self._shapes[key] = self._compute(args, kwargs, tensors, _on_meta)
            outcome, scratch = self._shapes[key]
        device.launched(self._name, _matmul_flops(self._name, args))
        results = map_tensors(lambda result: _on_gpu(result, tensors, gpu), outcome, _Result)
        held = [torch.empty(size, dtype=torch.uint8, device=gpu) for size in scratch]
        del held
        return results

    def _check(self, tensors: list[Tensor], args: Any, kwargs: dict[str, Any]) -> torch.device:
        """Apply CUDA's rules about devices, count any wait, and return the GPU.

        Only single numbers and indices may come from the host.
        """
        first_gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        gpu = first_gpu or kwargs.get("device") or torch.device("cuda")
        indices = tensors_in(args[1]) if self._name in _INDEXING and args[0].is_cuda else []
        for tensor in tensors:
            device.require_memory(tensor)
            if tensor.device == gpu:
                continue
            is_number_or_index = not tensor.ndim or any(tensor is index for index in indices)
            if not (tensor.is_cpu and is_number_or_index):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {self._name} got {tensor.device}."
                )
        needs_size = self._name in _WAITING and kwargs.get("output_size") is None
        if needs_size or any(tensor.is_cpu or tensor.dtype is torch.bool for tensor in indices):
            device.wait(self._name)
        return gpu

    def _compute(
        self, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], alias: Callable[[Tensor], Tensor]
    ) -> tuple[Any, list[int]]:
        """Run the operator on its tensors' aliases. Returns its results, and the sizes of its scratch memory."""
        aliases = {id(tensor): alias(tensor) for tensor in tensors}
        places = {id(aliases[id(tensor)]): place for place, tensor in enumerate(tensors)}
        args = map_tensors(lambda tensor: aliases[id(tensor)], self._with_numbers_as_tensors(args))
        kwargs = {name: map_tensors(lambda tensor: aliases[id(tensor)], value) for name, value in kwargs.items()}
        if "device" in kwargs:
            kwargs["device"] = HOST if alias is on_host else torch.device("meta")
        if "generator" in kwargs:
            kwargs["generator"] = cuda_only.host_generator(kwargs["generator"])
        args = [argument.tensor if isinstance(argument, _Number) else argument for argument in args]
        scratch: list[int] = []
        results = self._model(scratch, *args, **kwargs) if self._model else self._operator(*args, **kwargs)
        is_in_place = self._operator._schema.is_mutable
        outcome = map_tensors(lambda values: _Result(values, places.get(id(values)) if is_in_place else None), results)
        return outcome, scratch

    def _with_numbers_as_tensors(self, args: Any) -> list[Any]:
        """Wrap the numbers that stand for tensors.

        The dispatcher hands Python a number for a tensor that torch made of one, and few operators take it back.
        """
        if torch._C._should_allow_numbers_as_tensors(self._name):
            return list(args)
        converted = []
        for argument, wanted in zip(args, self._operator._schema.arguments, strict=False):
            if isinstance(argument, int | float) and str(wanted.type) == "Tensor":
                converted.append(_Number(torch.from_numpy(np.array(argument))))
            else:
                converted.append(argument)
        return converted


@dataclass(frozen=True)
class _Number:
    """A number as a host tensor, wrapped so that it is not taken for one of the operator's tensors."""

    tensor: Tensor


def _matmul_flops(name: str, args: Any) -> int:
    if name not in _MATMULS:
        return 0
    left, right = args[_MATMULS[name] :][:2]
    return 2 * left.numel() * right.shape[-1]


def _makes_floats(kwargs: dict[str, Any]) -> bool:
    return (kwargs.get("dtype") or torch.get_default_dtype()).is_floating_point


def _signature(value: Any) -> Any:
    """A key for arguments that decide the same result shapes."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return float if isinstance(value, float) else (type(value), value)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_gpu(result: _Result, arguments: list[Tensor], gpu: torch.device) -> Tensor:
    """Put a result on the GPU: in a new tensor, or in the argument that the operator wrote to."""
    values = result.values
    if result.argument is None:
        tensor = torch.empty_strided(values.shape, values.stride(), dtype=values.dtype, device=gpu)
    elif (tensor := arguments[result.argument]).shape != values.shape:  # an `out` that was given empty
        tensor.resize_(values.shape)
    elif not values.is_meta:
        return tensor
    if has_values(tensor) and values.is_meta:
        device.invent(on_host(tensor))
    elif has_values(tensor):
        on_host(tensor).copy_(values)
    return tensor
