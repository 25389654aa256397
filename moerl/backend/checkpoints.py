"""Saving in two parts: a copy in host memory now, and the files at any time, from any thread.

Megatron's own asynchronous save needs nvidia-resiliency-ext, and forks. The files are the same.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies import torch as strategies
from torch.distributed import checkpoint

from moerl.backend import parallel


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
