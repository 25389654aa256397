"""vLLM's FP8 rounding, imitated in PyTorch.

The weight check uses it to know what a server should hold. The in-process engine uses it to show what the rounding
costs, and saves neither time nor memory.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from moerl.models.tensor_layouts import Rearranged
from moerl.models.weight_map import Weight

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_SMALLEST_SCALE = 1 / (_LARGEST * 512)


def round_unscaled(values: Tensor) -> Tensor:
    """Round to FP8 without a scale, as vLLM rounds its KV cache for a checkpoint that brings no scales."""
    return values.clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn).to(values.dtype)


def round_rows(values: Tensor) -> Tensor:
    """Round to FP8 with one scale for each row, as vLLM does to the bit.

    A row is a weight's output channel, or a token's activations.
    """
    # A GPU divides by a Python number through its reciprocal, which would round some ties the other way.
    largest = values.new_full((), _LARGEST, dtype=torch.float32)
    scales = (values.abs().amax(-1, keepdim=True).float() / largest).clamp(min=_SMALLEST_SCALE)
    return (round_unscaled(values / scales) * scales).to(values.dtype)


CACHE_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "auto": lambda values: values,
    "fp8": round_unscaled,
    "fp8_per_token_head": round_rows,
}
"""What each `rollout.kv_cache_dtype` does to keys or values whose last axis is one head's."""


def round_weight_(entry: Weight, tensor: Tensor) -> None:
    """Round one of transformers' tensors for `entry` in place, with one scale for each output."""
    by_output = tensor.mT if isinstance(entry.in_memory, Rearranged) else tensor  # gpt-oss's experts are transposed
    by_output.copy_(round_rows(by_output))


def round_activations(model: torch.nn.Module, matrices: Iterable[str]) -> None:
    """Hook a transformers `model` so that it rounds whatever it multiplies with the named matrices."""
    for name in {name.rpartition(".")[0] for name in matrices}:
        module: Any = model.get_submodule(name)
        module.register_forward_pre_hook(lambda _, inputs: (round_rows(inputs[0]), *inputs[1:]))
        if isinstance(module, torch.nn.Linear):
            continue
        # These are experts, whose second matrix takes the activation's output.
        if module.has_gate:
            module._apply_gate = lambda gate_up, gate=module._apply_gate: round_rows(gate(gate_up))
        else:
            module.act_fn.register_forward_hook(lambda _, inputs, output: round_rows(output))
