"""The model and its optimizer on Megatron-core. This is the only package that imports Megatron.

Begin with `trainer`, which the rest of moerl computes through. `build` assembles the model from `attention`,
`recurrent`, `moe` and `layers`, and `head` turns its output into log-probs. `lora` and `recompute` save memory.
`weights`, `optimizer`, `offload` and `checkpoints` look after its state, and `parallel` sets up the process groups.

In shapes, T is a micro-batch's tokens, t one rank's part of them under tensor (TP) and context (CP) parallelism, and
R those that are scored. L is the MoE layers, E the experts of a layer, and K the experts of a token.
"""

import importlib
import logging
import warnings

import torch

from moerl.backend import cpu_support
from moerl.runtime import vendors


def _import_megatron() -> None:
    if not torch.cuda.is_available():
        cpu_support.install()
    # Megatron warns at length about Transformer Engine and apex, which these layers do not use.
    warnings.filterwarnings("ignore", module=r"megatron\..*")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    logging.getLogger("megatron").setLevel(logging.ERROR)
    logging.getLogger("torch.utils.cpp_extension").addFilter(
        lambda record: "No CUDA runtime" not in record.getMessage()
    )
    with vendors.hidden_from_megatron():
        importlib.import_module("megatron.core")


_import_megatron()
