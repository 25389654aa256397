"""The only package that imports Megatron-core."""

import importlib
import logging
import warnings

import torch

from moerl.backend import cpu_support
from moerl.runtime import vendors


def _import_megatron() -> None:
    if not torch.cuda.is_available():
        cpu_support.install()
    # It warns at length about Transformer Engine and apex, which these layers do not use.
    warnings.filterwarnings("ignore", module=r"megatron\..*")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    logging.getLogger("megatron").setLevel(logging.ERROR)
    logging.getLogger("torch.utils.cpp_extension").addFilter(
        lambda record: "No CUDA runtime" not in record.getMessage()
    )
    with vendors.hidden_from_megatron():
        importlib.import_module("megatron.core")


_import_megatron()
