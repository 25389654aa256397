"""The in-process engine's experts on a CPU, where they are so small that one matrix fits in a core's cache.

A CPU's grouped matmul takes the experts one after another. With the few tokens that each gets in decoding, it spends
its time rearranging their weights, and keeps only one core busy.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LARGEST_MATRIX_BYTES = 2**19
_MOST_TOKENS_EACH = 16
"""The mean number of tokens for an expert above which a matrix product is the faster again."""


def adapt(model: torch.nn.Module) -> None:
    """Give a transformers model's small float32 experts a faster `forward`, and lay their weights out for it."""
    module: Any
    for module in model.modules():
        if not hasattr(module, "has_gate"):
            continue
        matrices = [module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj]
        first = matrices[0]
        if first.is_cpu and first.dtype == torch.float32 and first[0].nbytes <= _LARGEST_MATRIX_BYTES:
            for matrix in [] if module.is_transposed else matrices:  # their shapes stay as they are
                matrix.data = matrix.mT.contiguous().mT
            module.forward = partial(_forward, module)


def _forward(experts: Any, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
    """The sum of each token's `chosen` experts' outputs, weighted by their `gates`. Both are [tokens, K]."""
    if chosen.numel() > _MOST_TOKENS_EACH * experts.num_experts:
        return type(experts).forward(experts, hidden, chosen, gates)
    ids, order = chosen.flatten().sort()  # so that an expert's matrix is read from memory once
    inputs = hidden.index_select(0, order // chosen.shape[1])
    if experts.has_gate:
        inner = experts._apply_gate(_project(experts, "gate_up_proj", inputs, ids))
    else:
        inner = experts.act_fn(_project(experts, "up_proj", inputs, ids))
    outputs = _project(experts, "down_proj", inner, ids)
    return F.embedding_bag(order.argsort().view(chosen.shape), outputs, per_sample_weights=gates, mode="sum")


def _project(experts: Any, name: str, inputs: Tensor, ids: Tensor) -> Tensor:
    """Multiply each row of `inputs` with its expert's matrix, as a weighted sum of that matrix's rows."""
    weights = getattr(experts, name)
    table, width = (weights if experts.is_transposed else weights.mT).flatten(0, 1), inputs.shape[1]
    rows = ids.int().mul_(width)[:, None] + torch.arange(width, dtype=torch.int32)
    outputs = F.embedding_bag(rows, table, per_sample_weights=inputs, mode="sum")
    return outputs.add_(getattr(experts, f"{name}_bias")[ids]) if experts.has_bias else outputs
