"""A limit on the sampling masks that a vLLM worker returns.

vLLM returns masks for every request of a server or for none. An evaluation without top-k would get the whole
vocabulary for each of its tokens, which is a megabyte of JSON. So a mask too large to be a training set is left empty.
"""

import functools
import os
from typing import Any

from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors

from moerl.config.resources import MOST_KEPT
from moerl.vllm_plugin import CPU_VARIABLE

_LARGEST = 2 * MOST_KEPT  # top-k also keeps the tokens that tie with the k-th


@functools.cache
def install() -> None:
    """Make the GPU's and the CPU's sampler leave out large masks."""
    SamplingMaskTensors.tolists = _without_large_masks(SamplingMaskTensors.tolists)
    if os.environ.get(CPU_VARIABLE) == "1":  # a GPU's worker must not load vLLM's CPU operators
        from vllm.v1.worker.cpu.sampler import CPUSamplingMaskTensors

        CPUSamplingMaskTensors.tolists = _without_large_masks(CPUSamplingMaskTensors.tolists)


def _without_large_masks(tolists: Any) -> Any:
    def limited(masks: Any, *args: Any, **kwargs: Any) -> Any:
        counts = masks.counts.masked_fill(masks.counts > _LARGEST, 0)
        return tolists(masks._replace(counts=counts), *args, **kwargs)

    return limited
