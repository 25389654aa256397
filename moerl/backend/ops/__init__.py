"""The passes over large tensors between matmuls, written twice: `plain` in PyTorch, and `fused` in Triton for a GPU.

`active` is the one for this machine. Begin with `plain`, which documents each function and is its reference. None has a
gradient of its own: the callers wrap them in autograd functions.
"""

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING or not torch.cuda.is_available():
    from moerl.backend.ops import plain as active
else:
    from moerl.backend.ops import fused as active

__all__ = ["active"]
