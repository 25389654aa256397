"""The passes over large tensors between matmuls, twice: `plain` in PyTorch, and `fused` in Triton for a GPU.

`plain` documents each function and is its reference. None has a gradient of its own.
"""

import logging
import os
import shutil
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

import torch


def can_fuse() -> bool:
    if not torch.cuda.is_available():
        return False
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if has_compiler and Path(sysconfig.get_path("include"), "Python.h").exists():
        return True
    logging.getLogger(__name__).warning(
        "Training uses slower PyTorch kernels, because Triton's need a C compiler and Python's headers. Install both."
    )
    return False


if TYPE_CHECKING or not can_fuse():
    from moerl.backend.ops import plain as active
else:
    from moerl.backend.ops import fused as active

__all__ = ["active"]
