"""The trainer's state as a checkpoint holds it: the weights, the master weights and Adam's moments.

Each is stored under the name and in the shape of its whole weight, so it loads under any layout, back end and offload.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path

import torch
from torch import Tensor

from moerl.backend import checkpoints, parallel
from moerl.backend.chunks import Chunk
from moerl.backend.offload import OffloadBuffers
from moerl.backend.optimizer import Optimizer, Span
from moerl.backend.weights import Weights
from moerl.runtime.background import in_thread

_PREFIX = "optimizer.state.{}."  # Megatron's, in its fully reshardable format
_MASTER = "param"


def begin_saving(weights: Weights, optimizer: Optimizer, buffers: OffloadBuffers, folder: Path) -> Future[None]:
    """Start writing a checkpoint on a thread. Of the ranks that hold the same values, the first writes them."""
    optimizer.wait_for_checkpoint()
    optimizer.update_unrounded(buffers.find)
    chunks: list[Chunk] = []
    for shard in weights.in_checkpoints():
        if weights.holders.of(shard)[0] == parallel.rank():
            chunks += shard.chunks(buffers.find(weights.unrounded.get(shard.values, shard.values)))
    for span in optimizer.spans:
        if span.is_first_copy:
            chunks += _adam_chunks(span, buffers.find)
    common, device = {"optimizer": {"updates": optimizer.updates}}, parallel.device()

    def save() -> None:
        if device.type == "cuda":  # or this thread would open a context on GPU 0
            torch.cuda.set_device(device)
        checkpoints.save(chunks, common, folder)

    optimizer.checkpoint = in_thread(save)
    return optimizer.checkpoint


def load(weights: Weights, optimizer: Optimizer, folder: Path) -> None:
    """Read a checkpoint into this rank's weights and optimizer, which must not be offloaded."""
    optimizer.wait_for_checkpoint()
    chunks: list[Chunk] = []
    for shard in weights.in_checkpoints():
        # A float32 parameter is its own master weights, which a checkpoint may have more precisely than the weight.
        is_master = shard.values.requires_grad and shard.values.dtype == torch.float32
        chunks += shard.chunks(shard.values.detach(), prefix=_PREFIX.format(_MASTER) if is_master else "")
        if shard.values in weights.unrounded:
            chunks += shard.chunks(weights.unrounded[shard.values])
    for span in optimizer.spans:
        chunks += _adam_chunks(span, Tensor.detach)
    optimizer.updates = checkpoints.load(chunks, folder)["optimizer"]["updates"]


def _adam_chunks(span: Span, find: Callable[[Tensor], Tensor]) -> Iterator[Chunk]:
    for name, tensor in ({_MASTER: span.master} | span.state).items():
        yield from span.shard.chunks(find(tensor), span.elements.start, _PREFIX.format(name))
