"""Large float32 matmuls on a CPU, through oneDNN.

PyTorch gives them to MKL, which leaves AVX-512 unused on AMD's processors and so runs at half of oneDNN's speed. oneDNN
compiles a kernel for each shape, so it only gets rows in whole blocks, and PyTorch's matmul takes the rest.
"""

import torch
from torch import Tensor

_BLOCK, _MOST_ROWS = 64, 512
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def suits(rows: Tensor, matrices: int = 1) -> bool:
    """Whether `rows`, shared among this many matrices, are worth giving to `multiply`."""
    return _HAS_AVX512 and rows.is_cpu and rows.dtype == torch.float32 and len(rows) >= 2 * _BLOCK * matrices


def multiply(rows: Tensor, matrices: Tensor, ends: list[int]) -> Tensor:
    """The [N, a] `rows` up to each of the `ends`, times the one of the [n, a, b] `matrices` in the same place."""
    product = rows.new_empty(len(rows), matrices.shape[2])
    for matrix, start, end in zip(matrices, [0, *ends], ends, strict=False):
        # Running on into the next matrix's rows costs less than a second call.
        stop = start + min(end - start + _BLOCK - 1, len(rows) - start) // _BLOCK * _BLOCK
        for first in range(start, stop, _MOST_ROWS):
            part = slice(first, min(first + _MOST_ROWS, stop))
            product[part] = torch.ops.mkldnn._linear_pointwise(rows[part], matrix.T, None, "none", [], "")
        if stop < end:
            torch.mm(rows[stop:end], matrix, out=product[stop:end])
    return product
