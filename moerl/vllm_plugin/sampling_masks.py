"""A limit on the sampling masks that a vLLM worker returns.

vLLM returns masks for every request of a server or for none. An evaluation without top-k would get the whole
vocabulary for each of its tokens, which is a megabyte of JSON. So a mask too large to be a training set is left empty.
"""

import functools
from typing import Any

from vllm.v1.worker.cpu.sampler import CPUSamplingMaskTensors
from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors

from moerl.config.resources import MOST_KEPT

_LARGEST = 2 * MOST_KEPT  # top-k also keeps the tokens that tie with the k-th


@functools.cache
def install() -> None:
    """Make the GPU's and the CPU's sampler leave out large masks."""
    for masks in (SamplingMaskTensors, CPUSamplingMaskTensors):
        masks.tolists = _without_large_masks(masks.tolists)


def _without_large_masks(tolists: Any) -> Any:
    def limited(masks: Any, *args: Any, **kwargs: Any) -> Any:
        counts = masks.counts.masked_fill(masks.counts > _LARGEST, 0)
        return tolists(masks._replace(counts=counts), *args, **kwargs)

    return limited
