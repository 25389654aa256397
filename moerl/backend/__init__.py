"""The only package that imports Megatron-core."""

import logging
import warnings

import torch

from moerl.backend import cpu_support

if not torch.cuda.is_available():
    cpu_support.install()

# Megatron warns at length about Transformer Engine and apex, which these layers do not use.
warnings.filterwarnings("ignore", module=r"megatron\..*")
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # Megatron's own calls
logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it looks for a CUDA compiler on import
logging.getLogger("megatron").setLevel(logging.ERROR)
