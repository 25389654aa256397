"""The ways in which a chunk of weights reaches a server, each through a back end of vLLM's transfer API."""

import asyncio
import base64
import pickle
import re
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from moerl.models.hf_folder import save_tensors
from moerl.rollout.background import in_thread
from moerl.rollout.vllm_http import Server

if TYPE_CHECKING:
    from moerl.vllm_plugin.broadcaster import Broadcaster

Chunk = dict[str, Tensor]


class Transport[Parcel](Protocol):
    async def connect(self, server: Server, workers: int) -> None:
        """Once for each start of a server."""
        await server.post("/init_weight_transfer_engine", {"init_info": {}})

    def pack(self, chunk: Chunk) -> AbstractContextManager[Parcel]:
        """Once for all servers, on the trainer's thread.

        No memory serves two parcels, because vLLM may keep a tensor until the rest of its module has arrived.
        """

    async def deliver(self, server: Server, parcel: Parcel) -> None:
        await server.post("/update_weights", {"update_info": parcel})


class Files(Transport[dict[str, str]]):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextmanager
    def pack(self, chunk: Chunk) -> Iterator[dict[str, str]]:
        path = self._folder / f"chunk-{uuid.uuid4().hex}.safetensors"
        try:
            save_tensors(chunk, path)
            yield {"path": str(path)}
        finally:
            path.unlink(missing_ok=True)


class CudaIpc(Transport[dict[str, Any]]):
    """For the one server that has the sender's own card, where NCCL allows no second rank."""

    def __init__(self, cards: list[torch.device]) -> None:
        self._cards = cards

    @contextmanager
    def pack(self, chunk: Chunk) -> Iterator[dict[str, Any]]:
        # A handle exposes its whole allocation, which for a weight is the trainer's live buffer. So send copies.
        with _shareable_memory():
            copies = [
                {card: tensor.to(card, copy=True, memory_format=torch.contiguous_format) for card in self._cards}
                for tensor in chunk.values()
            ]
        handles = [{_uuid(card): reduce_tensor(copy)[1] for card, copy in own.items()} for own in copies]
        for card in self._cards:  # the server reads outside our streams' order
            torch.cuda.synchronize(card)
        yield _describe(chunk) | {"ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode()}
        copies.clear()
        torch.cuda.ipc_collect()


@dataclass
class _Broadcast:
    description: dict[str, Any]
    packed: Tensor


class Nccl(Transport[_Broadcast]):
    """Each server has a group of its own, so that one's death leaves the others' whole."""

    def __init__(self) -> None:
        self._groups: dict[Server, Broadcaster] = {}

    async def connect(self, server: Server, workers: int) -> None:
        from moerl.vllm_plugin.broadcaster import Broadcaster  # it imports vLLM

        if earlier := self._groups.pop(server, None):
            await asyncio.wrap_future(in_thread(earlier.abort))
        group = Broadcaster(workers)
        joining = asyncio.wrap_future(in_thread(group.join, torch.device("cuda", 0)))
        await asyncio.gather(server.post("/init_weight_transfer_engine", {"init_info": group.invitation}), joining)
        self._groups[server] = group

    @contextmanager
    def pack(self, chunk: Chunk) -> Iterator[_Broadcast]:
        from moerl.vllm_plugin.broadcaster import pack

        parcel = _Broadcast(_describe(chunk), pack(list(chunk.values())))
        torch.cuda.current_stream().synchronize()
        yield parcel
        del parcel.packed

    async def deliver(self, server: Server, parcel: _Broadcast) -> None:
        # Each of the two returns only once the other is under way.
        sending = asyncio.wrap_future(in_thread(self._groups[server].send, parcel.packed))
        try:
            await asyncio.gather(server.post("/update_weights", {"update_info": parcel.description}), sending)
        except BaseException:
            await asyncio.wrap_future(in_thread(self._groups.pop(server).abort))
            raise


@contextmanager
def _shareable_memory() -> Iterator[None]:
    """Meanwhile nothing is allocated in expandable segments, which the user may have chosen for the trainer.

    Another process can open those only with `pidfd_getfd`, which containers refuse.
    """
    settings = torch._C._accelerator_getAllocatorSettings()
    # torch resets every option that the text leaves out, so the rest is repeated.
    torch._C._accelerator_setAllocatorSettings(re.sub(r"(expandable_segments\s*:\s*)True", r"\1False", settings))
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


def _describe(chunk: Chunk) -> dict[str, Any]:
    return {
        "names": list(chunk),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in chunk.values()],
        "shapes": [list(tensor.shape) for tensor in chunk.values()],
    }


def _uuid(card: torch.device) -> str:
    return str(torch.cuda.get_device_properties(card).uuid)
