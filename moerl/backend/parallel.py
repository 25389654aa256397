"""Process groups for expert, tensor, pipeline, context and data parallelism (EP, TP, PP, CP, DP), and collectives.

Megatron takes CP ranks for DP ranks: they hold the same weights, and their gradients are summed. Its own CP knows
nothing of shared prompts or of moerl's blocks.
"""

import functools
import io
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor

from moerl.runtime.job import Layout

# Longer than any `cluster.hang_seconds`: the supervisor ends a hung job, and can say where it hung.
_TIMEOUT = timedelta(days=1)


class _Groups(NamedTuple):
    """The layout in force, with the process groups that Megatron does not have for it."""

    layout: Layout
    context: Any
    sequence: Any
    data: Any
    expert_hosts: Any


_groups: _Groups


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def to_device(values: Tensor) -> Tensor:
    """`values` on this rank's device. A copy from the host goes through pinned memory, so that nobody waits for it."""
    if values.is_cpu and torch.cuda.is_available():
        values = values.contiguous().pin_memory()
    return values.to(device(), non_blocking=True)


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
    _subgroup.cache_clear()
    dist.destroy_process_group()


def set_layout(wanted: Layout) -> None:
    """Set up the process groups for the `wanted` layout, unless they already match it."""
    global _groups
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
        context, sequence, data = None, tensor_group(), parallel_state.get_data_parallel_group()
        if wanted.context > 1:
            context, sequence = _subgroup(wanted.context, wanted.tensor), _subgroup(wanted.sequence, 1)
            data = _subgroup(wanted.data, wanted.sequence)
        hosts = _subgroup(wanted.expert, 1, "gloo") if wanted.expert > 1 else None
        assert hosts is None or dist.get_process_group_ranks(hosts) == dist.get_process_group_ranks(expert_group())
        _groups = _Groups(wanted, context, sequence, data, hosts)
    model_parallel_cuda_manual_seed(0)  # the embedding needs the tracker; no layer draws from it
    assert wanted.data_rank(rank()) == data_rank(), "the collector deals out shares by the layout"


@functools.cache
def _subgroup(size: int, stride: int, backend: str | None = None) -> Any:
    """This rank's group, when all ranks form groups of `size` whose members are `stride` apart."""
    members = torch.arange(world_size()).view(-1, size, stride).mT.flatten(0, 1).tolist()
    return dist.new_subgroups_by_enumeration(members, _TIMEOUT, backend)[0]


def layout() -> Layout:
    return _groups.layout


def tensor_group() -> Any:
    return parallel_state.get_tensor_model_parallel_group()


def context_group() -> Any:
    """The CP ranks, or None without CP."""
    return _groups.context


def sequence_group() -> Any:
    """The TP and CP ranks together, in the order of their tokens."""
    return _groups.sequence


def head_share() -> tuple[int, int]:
    """This rank's place among the TP and CP ranks that divide a block's heads, and their number."""
    tensor, context = _groups.layout.tensor, _groups.layout.context
    return rank() % tensor * context + rank() // tensor % context, tensor * context


def expert_group() -> Any:
    return parallel_state.get_expert_model_parallel_group()


def stage() -> int:
    """This rank's pipeline stage, from 0."""
    return parallel_state.get_pipeline_model_parallel_rank()


def is_last_stage() -> bool:
    return parallel_state.is_pipeline_last_stage()


def data_rank() -> int:
    return _groups.data.rank()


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


def gather_over_expert_hosts(values: Tensor) -> Tensor:
    """A stack of every EP rank's `values`, which are in host memory. The GPUs take no part."""
    stacked = values.new_empty(_groups.layout.expert, *values.shape)
    dist.all_gather(list(stacked), values, group=_groups.expert_hosts)
    return stacked


def sum_over_data_ranks(tensor: Tensor) -> Tensor:
    """Sum `tensor` in place over the DP ranks, which are those that see different tokens, and return it."""
    if (group := _groups.data).size() > 1:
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
