"""Process groups, and the few collectives that moerl issues itself."""

import functools
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def connect(store_file: Path | None = None) -> None:
    """Join the other ranks: through `store_file`, which opens no port, or torchrun's store. A lone process is fine."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    options: dict[str, Any] = {"backend": "gloo"}
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        options["backend"] = "nccl"
    if "RANK" not in os.environ:
        options |= {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    elif store_file is not None:
        size = int(os.environ["WORLD_SIZE"])
        options |= {"store": dist.FileStore(str(store_file), size), "rank": int(os.environ["RANK"]), "world_size": size}
    dist.init_process_group(**options)
    _host_group()


def disconnect() -> None:
    barrier()
    parallel_state.destroy_model_parallel()
    _host_group.cache_clear()
    dist.destroy_process_group()


def set_layout(expert_parallel: int) -> None:
    """Every rank holds different data. Each run of `expert_parallel` ranks holds one copy of the experts."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(expert_model_parallel_size=expert_parallel, expert_tensor_parallel_size=1)
    model_parallel_cuda_manual_seed(0)  # recompute needs the tracker; no layer draws from it


def rank() -> int:
    return dist.get_rank()


def world_size() -> int:
    return dist.get_world_size()


@functools.cache
def _host_group() -> Any:
    """For waits that may outlast NCCL's watchdog, such as while rank 0 samples or writes."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))


def barrier() -> None:
    dist.barrier(_host_group())


def scatter[T](values: list[T] | None) -> T:
    """Rank 0 gives one value for each rank."""
    received: list[Any] = [None]
    dist.scatter_object_list(received, values, src=0, group=_host_group())
    return received[0]


def on_first_rank[T](work: Callable[[], T]) -> T:
    """Rank 0 does `work`, and every rank gets its result."""
    return scatter([work()] * world_size() if rank() == 0 else None)


def from_all[T](value: T) -> list[T]:
    """Every rank's `value`, on every rank."""
    received: list[Any] = [None] * world_size()
    dist.all_gather_object(received, value, group=_host_group())
    return received


def total(tensor: Tensor) -> Tensor:
    dist.all_reduce(tensor)
    return tensor


def local_experts(experts: int) -> slice:
    count = experts // parallel_state.get_expert_model_parallel_world_size()
    first = parallel_state.get_expert_model_parallel_rank() * count
    return slice(first, first + count)


def gather_experts(local: Tensor) -> Tensor | None:
    """All experts of one parameter on rank 0, and None elsewhere."""
    group = parallel_state.get_expert_model_parallel_group()
    if 0 not in dist.get_process_group_ranks(group):
        return None
    if group.size() == 1:
        return local
    whole = local.new_empty(len(local) * group.size(), *local.shape[1:]) if rank() == 0 else None
    dist.gather(local, None if whole is None else list(whole.chunk(group.size())), dst=0, group=group)
    return whole
