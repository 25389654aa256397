"""The only package that imports Megatron-core."""

import importlib
import logging
import sys
import warnings

import torch

from moerl.backend import cpu_support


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
    # It tries FlashInfer, which comes with vLLM, for its own inference engine. That would double a rank's start-up.
    hidden = sys.modules.setdefault("flashinfer", None) is None  # type: ignore[arg-type]
    try:
        importlib.import_module("megatron.core")
    finally:
        if hidden:
            del sys.modules["flashinfer"]


_import_megatron()
