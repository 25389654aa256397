"""Writing and reading Megatron's distributed checkpoints.

Saving has two parts: a copy in host memory now, and the files at any time, from any thread. Megatron's own asynchronous
save needs nvidia-resiliency-ext, and forks. The files are the same.

Loading runs no code from the files, although they are pickles.
"""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies import torch as strategies
from megatron.core.safe_globals import SafeDCPUnpickler
from torch.distributed import checkpoint

from moerl.backend import parallel
from moerl.errors import InputError

# torch's switches. The first overrides the `weights_only=False` with which it reads a checkpoint's byte objects. Many
# training images set the second, which would undo its default for a `common.pt`.
_WEIGHTS_ONLY = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}


def load(state: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The stored values of a sharded `state`."""
    read_metadata(folder)  # before torch does so, with less care
    with loading_only_data(folder):
        return dist_checkpointing.load(state, str(folder))


def read_metadata(folder: Path) -> checkpoint.Metadata:
    with loading_only_data(folder), (folder / ".metadata").open("rb") as stream:
        return _MetadataUnpickler(stream).load()


@contextmanager
def loading_only_data(folder: Path) -> Iterator[None]:
    """Meanwhile torch unpickles only tensors and plain values."""
    before = {name: os.environ[name] for name in _WEIGHTS_ONLY if name in os.environ}
    os.environ.update(_WEIGHTS_ONLY)
    try:
        yield
    except (pickle.UnpicklingError, checkpoint.CheckpointException) as error:
        failures = error.failures.values() if isinstance(error, checkpoint.CheckpointException) else [(error, None)]
        if not any(isinstance(cause, pickle.UnpicklingError) for cause, _ in failures):
            raise
        raise InputError(
            f"{folder} holds something other than tensors and plain values, which could run code, so it was not "
            "loaded. moerl did not write it that way: restore it, or use another checkpoint."
        ) from None
    finally:
        for name in _WEIGHTS_ONLY:
            del os.environ[name]
        os.environ.update(before)


class _MetadataUnpickler(SafeDCPUnpickler):
    """Megatron's list also has NumPy's and torch's builders of arrays, which no index of a checkpoint needs."""

    _SAFE_CLASSES = frozenset(
        (module, name)
        for module, name in SafeDCPUnpickler._SAFE_CLASSES
        if module in ("pathlib", "torch", "torch.serialization") or module.startswith("torch.distributed.checkpoint.")
    )


def stage(state: dict[str, Any], folder: Path) -> Callable[[], None]:
    """`state`'s tensors must not change. All ranks call the result, which returns once every rank has written."""
    strategy = _Deferred()
    dist_checkpointing.save(state, str(folder), strategy)
    return strategy.write


class _InPlacePlanner(strategies.MCoreSavePlanner):
    """Torch's writer clones each view of a larger storage, as all of Adam's state is, and keeps every clone."""

    def resolve_data(self, write_item: Any) -> Any:
        data = super().resolve_data(write_item)
        return torch.from_dlpack(data.detach()) if torch.is_tensor(data) else data  # a storage of just its own bytes


class _Deferred(strategies.TorchDistSaveShardedStrategy):
    write: Callable[[], Any]

    def save(self, state: dict[str, Any], folder: Path) -> None:
        by_key, *_ = strategies._replace_state_dict_keys_with_sharded_keys(state, keep_only_main_replica=True)
        self.write = partial(
            checkpoint.save,
            strategies.mcore_to_pyt_state_dict(by_key, False),
            # Copying ahead would open a CUDA context on card 0, which is every new thread's.
            storage_writer=checkpoint.FileSystemWriter(folder, per_thread_copy_ahead=0),
            planner=_InPlacePlanner(
                dedup_replicated_tensors=False, flatten_state_dict=False, flatten_sharded_tensors=False
            ),
            process_group=parallel.writing_group(),
        )
