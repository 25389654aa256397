"""Process groups for expert, tensor, pipeline and data parallelism (EP, TP, PP, DP), and moerl's own collectives."""

import functools
import io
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

from moerl.runtime.job import Layout

# Longer than any `cluster.hang_seconds`: the supervisor ends a hung job, and can say where it hung.
_TIMEOUT = timedelta(days=1)


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def connect(store_file: Path | None = None) -> None:
    """Join the other ranks, through `store_file`, which opens no port, or else through torchrun's store.

    A process that has no RANK in its environment forms a group of one.
    """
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
    dist.init_process_group(**options, timeout=_TIMEOUT)
    _host_group()
    writing_group()


def disconnect() -> None:
    barrier()
    parallel_state.destroy_model_parallel()
    _host_group.cache_clear()
    writing_group.cache_clear()
    dist.destroy_process_group()


def set_layout(wanted: Layout) -> None:
    """Set up Megatron's process groups for the `wanted` layout, unless they already match it."""
    assert wanted.ranks == world_size()
    if not parallel_state.is_initialized() or layout() != wanted:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            wanted.tensor,
            wanted.pipeline,
            expert_model_parallel_size=wanted.expert,
            expert_tensor_parallel_size=1,
            distributed_timeout_minutes=_TIMEOUT // timedelta(minutes=1),
        )
    model_parallel_cuda_manual_seed(0)  # recompute needs the tracker; no layer draws from it
    assert wanted.data_rank(rank()) == data_rank(), "the collector deals out shares by the layout"


def layout() -> Layout:
    stages = parallel_state.get_pipeline_model_parallel_world_size()
    return Layout(world_size(), expert_group().size(), tensor_group().size(), stages)


def tensor_group() -> Any:
    return parallel_state.get_tensor_model_parallel_group()


def expert_group() -> Any:
    return parallel_state.get_expert_model_parallel_group()


def stage() -> int:
    """This rank's pipeline stage, from 0."""
    return parallel_state.get_pipeline_model_parallel_rank()


def is_last_stage() -> bool:
    return parallel_state.is_pipeline_last_stage()


def data_rank() -> int:
    return parallel_state.get_data_parallel_rank()


def rank() -> int:
    return dist.get_rank()


def world_size() -> int:
    return dist.get_world_size()


@functools.cache
def _host_group() -> Any:
    """A Gloo group for long waits, such as while rank 0 samples or writes. NCCL would keep the GPUs spinning."""
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)


@functools.cache
def writing_group() -> Any:
    """A Gloo group for the thread that writes checkpoints, whose collectives keep no order with the others."""
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)


def barrier() -> None:
    dist.barrier(_host_group())


def scatter[T](values: list[T] | None) -> T:
    """Return this rank's entry of `values`. Rank 0 passes one entry for each rank, and the others pass None."""
    if values is not None and len(values) == 1:
        return values[0]
    received: list[Any] = [None]
    dist.scatter_object_list(received, values, src=0, group=_host_group())
    return received[0]


def on_first_rank[T](work: Callable[[], T]) -> T:
    """Rank 0 does `work`, and every rank gets its result."""
    return scatter([work()] * world_size() if rank() == 0 else None)


def all_gather_objects[T](value: T) -> list[T]:
    """Every rank's `value`, on every rank."""
    if world_size() == 1:
        return [value]
    received: list[Any] = [None] * world_size()
    dist.all_gather_object(received, value, group=_host_group())
    return received


def sum_over_data_ranks(tensor: Tensor) -> Tensor:
    """Sum `tensor` in place over the DP ranks, which are those that see different tokens, and return it."""
    if (group := parallel_state.get_data_parallel_group()).size() > 1:
        dist.all_reduce(tensor, group=group)
    return tensor


def from_last_stage[T](value: T | None) -> T:
    """The last stage's `value` on every stage. Tensors that were on its GPU arrive on this one."""
    group = parallel_state.get_pipeline_model_parallel_group()
    if group.size() > 1:
        buffer = io.BytesIO()
        torch.save(value, buffer)
        sent = [buffer.getvalue()]
        dist.broadcast_object_list(sent, group_src=group.size() - 1, group=group)
        value = torch.load(io.BytesIO(sent[0]), map_location=_to_this_gpu, weights_only=False)
    assert value is not None
    return value


def _to_this_gpu(storage: Any, location: str) -> Any:
    return storage if location == "cpu" else storage.cuda()
