"""Weight sync, which replaces the vLLM servers' weights with the trainer's, and the servers' sleep and wake.

The first trainer rank does this. `WeightSync` takes the servers through a sync, and a `Transport` carries each chunk.
"""

import asyncio
import base64
import pickle
import re
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from moerl.config.schema import Recipe
from moerl.errors import RunError, SamplerError
from moerl.inference.vllm_http import Server, on_each
from moerl.models.hf_folder import save_tensors
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight
from moerl.runtime.background import in_thread, interruptible, on_loop

if TYPE_CHECKING:
    from moerl.vllm_plugin.broadcaster import Broadcaster

Chunk = dict[str, Tensor]
"""Some of the model's tensors, by name, which are sent together."""
_LEAST_SKIPPED_SHARE = 0.05
"""Frozen weights are left out of a sync only if they make up at least this share of the model."""


@dataclass(frozen=True)
class SyncPlan:
    """Which servers get which weights in one sync."""

    servers: list[Server]
    weights: list[Weight]
    keeps_requests: bool
    """Whether requests may be under way. They pause, and go on with the new weights."""


class Transport[Payload](Protocol):
    """A way for a chunk of weights to reach a server, through one back end of vLLM's weight-transfer API."""

    async def connect(self, server: Server, workers: int) -> None:
        """Set up the transfer to `server`. It is called once for each start of a server."""
        await server.post("/init_weight_transfer_engine", {"init_info": {}})

    def pack(self, chunk: Chunk) -> AbstractContextManager[Payload]:
        """Make `chunk` ready to send. It is called once for all servers, on the trainer's thread.

        No memory serves two payloads, because vLLM may keep a tensor until the rest of its module has arrived.
        """

    async def deliver(self, server: Server, payload: Payload) -> None:
        """Send one packed chunk to `server`."""
        await server.post("/update_weights", {"update_info": payload})


class WeightSync:
    """Sends the trainer's weights to the servers. If the GPUs are time-shared, it also has the servers sleep and wake.

    A server that dies during a sync is left out. It restarts without weights, and gets a sync of its own.
    """

    def __init__(
        self,
        servers: list[Server],
        transports: dict[str, Transport[Any]],
        spec: ModelSpec,
        recipe: Recipe,
        time_shared: bool,
        interrupt: Callable[[], None],
    ) -> None:
        """`transports` are by the name of vLLM's back end. What `interrupt` raises ends any wait for a server."""
        self._interrupt = interrupt
        self._servers, self._transports, self._time_shared = servers, transports, time_shared
        self._weights, self._resent = spec.weights, resent_weights(spec, recipe)
        self._is_async = recipe.rollout.max_staleness > 0
        self._settings: dict[Server, dict[str, Any]] = {}
        """The workers' settings, for each server that is connected and has had every weight."""
        self._is_first_sync = True

    def on_each[T](self, servers: list[Server], work: Callable[[Server], Awaitable[T]]) -> Future[dict[Server, T]]:
        """Start `work` on all `servers`. The future has the results of those that do not die meanwhile."""
        return on_loop(interruptible(on_each(servers, work), self._interrupt))

    def plan(self, whole: bool = True, only_empty: bool = False) -> SyncPlan:
        """Ask the servers what they hold, and decide what the next sync sends to which.

        Without `whole`, the frozen weights are left out if no receiver has lost them. With `only_empty`, only the
        servers that hold no weights are sent any.
        """
        if self._is_first_sync:
            self.on_each(self._servers, Server.wait_until_up).result()
            self._is_first_sync = False
        states = self.on_each(self._servers, Server.holds_weights).result()
        for server, holds_weights in states.items():
            if not holds_weights:
                self._settings.pop(server, None)
        servers = [server for server, holds in states.items() if holds is False or (holds and not only_empty)]
        keep_frozen = all(self._settings.get(server, {}).get("takes_parts") for server in servers)
        weights = self._resent if keep_frozen and not (whole or self._time_shared) else self._weights
        return SyncPlan(servers, weights, self._is_async or only_empty)

    def send(self, chunks: Iterable[Chunk], version: int, sync_plan: SyncPlan, make_room: Callable[[], None]) -> None:
        """Pause the planned servers, replace their weights with `chunks`, and let them resume.

        After an error the servers stay paused, so half-replaced weights are never sampled from. Servers that slept wake
        their KV caches last, once no chunk is held and `make_room` has returned.
        """
        servers = self._send_chunks(chunks, sync_plan)
        finished = self.on_each(servers, partial(self._finish, version)).result()
        if self._time_shared:
            make_room()
        self.on_each(list(finished), self._resume).result()

    def sleep(self) -> None:
        """Put every server to sleep, to free its GPUs. The weights are dropped, so waking brings no old ones back.

        In asynchronous RL a server keeps its unfinished responses, with their log-probs and routes, and queues new
        requests. It prefills them again after the next sync.
        """

        async def put_to_sleep(server: Server) -> None:
            await server.wait_until_up()  # one that is starting holds its GPUs too
            await server.post(f"/sleep?level=2&mode={'keep' if self._is_async else 'wait'}")

        awake = self._servers
        while awake:
            asleep = self.on_each(awake, put_to_sleep).result()
            awake = [server for server in awake if server not in asleep]

    def _send_chunks(self, chunks: Iterable[Chunk], sync_plan: SyncPlan) -> list[Server]:
        """Send every chunk, and return the servers that got them all."""
        missing = {name for entry in sync_plan.weights for name in entry.for_vllm.shapes}
        sending = self.on_each(sync_plan.servers, partial(self._begin, sync_plan.keeps_requests))
        backends = {self._settings[server]["transport"] for server in sending.result()}
        with ExitStack() as in_flight:
            for chunk in chunks:  # gathered and packed while the one before is on its way
                if unexpected := chunk.keys() - missing:  # vLLM would ignore it
                    raise RunError(f"The weight sync sent {min(unexpected)} twice, or the model has no such tensor.")
                missing -= chunk.keys()
                with ExitStack() as packed:
                    payloads = {name: packed.enter_context(self._transports[name].pack(chunk)) for name in backends}
                    servers = list(sending.result())
                    in_flight.close()
                    in_flight.push(packed.pop_all())
                sending = self.on_each(servers, partial(self._deliver, payloads))
            servers = list(sending.result())
        if missing:
            raise RunError(f"The weight sync left out {len(missing)} tensors, such as {min(missing)}.")
        return servers

    async def _begin(self, keeps_requests: bool, server: Server) -> None:
        """Pause `server`, connect its transport if that is new, and open a weight update."""
        if self._time_shared:  # the cache's room stays free for the chunks until the end
            await server.post("/wake_up?tags=weights")
        # Only the pause clears the prefix cache; an update does not. A kept request recomputes its own.
        await server.post(f"/pause?mode={'keep' if keeps_requests else 'wait'}&clear_cache=true")
        if server not in self._settings:
            settings = (await server.ask_workers("moerl_settings"))[0]
            await self._transports[settings["transport"]].connect(server, settings["ranks"])
            self._settings[server] = settings
        try:
            await server.post("/start_weight_update")
        except SamplerError:  # a job that died may have left its update open
            with suppress(SamplerError):
                await server.post("/finish_weight_update")
            await server.post("/start_weight_update")

    async def _deliver(self, payloads: dict[str, Any], server: Server) -> None:
        backend = self._settings[server]["transport"]
        await self._transports[backend].deliver(server, payloads[backend])

    async def _finish(self, version: int, server: Server) -> None:
        await server.post("/finish_weight_update", {"weight_version": str(version)})

    async def _resume(self, server: Server) -> None:
        if self._time_shared:
            await server.post("/wake_up")
        await server.post("/resume")


def resent_weights(spec: ModelSpec, recipe: Recipe) -> list[Weight]:
    """The weights that each sync must send again to a server that stayed awake.

    vLLM reloads a module whole, or not at all. It takes part of a model only in its slower, layer-by-layer mode, so a
    few frozen tensors are simply sent.
    """

    def module(entry: Weight) -> str:
        return re.sub(r"(self_attention|experts|router)\..*", r"\1", entry.name)

    changing = {module(entry) for entry in spec.changing(recipe)}
    resent = [entry for entry in spec.weights if module(entry) in changing]
    sent, whole = (sum(prod(entry.shape) for entry in entries) for entries in (resent, spec.weights))
    return resent if sent <= (1 - _LEAST_SKIPPED_SHARE) * whole else spec.weights


class Files(Transport[dict[str, str]]):
    """A transport that writes each chunk to a safetensors file, which the servers read."""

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
    """A transport by CUDA IPC, for the one server colocated on the sender's GPU, where NCCL allows no second rank."""

    def __init__(self, gpus: list[torch.device]) -> None:
        self._gpus = gpus

    @contextmanager
    def pack(self, chunk: Chunk) -> Iterator[dict[str, Any]]:
        # A handle exposes its whole allocation, which for a weight is the trainer's live buffer. So send copies.
        with _shareable_memory():
            copies = [
                {gpu: tensor.to(gpu, copy=True, memory_format=torch.contiguous_format) for gpu in self._gpus}
                for tensor in chunk.values()
            ]
        handles = [{_uuid(gpu): reduce_tensor(copy)[1] for gpu, copy in by_gpu.items()} for by_gpu in copies]
        for gpu in self._gpus:  # the server reads outside our streams' order
            torch.cuda.synchronize(gpu)
        yield _describe(chunk) | {"ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode()}
        copies.clear()
        torch.cuda.ipc_collect()


@dataclass
class _Broadcast:
    description: dict[str, Any]
    packed: Tensor


class Nccl(Transport[_Broadcast]):
    """A transport by NCCL broadcast. Each server has a group of its own, so one's death leaves the others' whole."""

    def __init__(self) -> None:
        self._groups: dict[Server, Broadcaster] = {}

    async def connect(self, server: Server, workers: int) -> None:
        from moerl.vllm_plugin.broadcaster import Broadcaster  # it imports vLLM

        if earlier := self._groups.pop(server, None):
            await asyncio.wrap_future(in_thread(earlier.abort))
        group = Broadcaster(workers)
        joining = asyncio.wrap_future(in_thread(group.join, torch.device("cuda", 0)))
        await asyncio.gather(server.post("/init_weight_transfer_engine", {"init_info": group.init_info}), joining)
        self._groups[server] = group

    @contextmanager
    def pack(self, chunk: Chunk) -> Iterator[_Broadcast]:
        from moerl.vllm_plugin.broadcaster import pack

        payload = _Broadcast(_describe(chunk), pack(list(chunk.values())))
        torch.cuda.current_stream().synchronize()
        yield payload
        del payload.packed

    async def deliver(self, server: Server, payload: _Broadcast) -> None:
        # Each of the two returns only once the other is under way.
        sending = asyncio.wrap_future(in_thread(self._groups[server].send, payload.packed))
        try:
            await asyncio.gather(server.post("/update_weights", {"update_info": payload.description}), sending)
        except BaseException:
            await asyncio.wrap_future(in_thread(self._groups.pop(server).abort))
            raise


@contextmanager
def _shareable_memory() -> Iterator[None]:
    """Allocate outside expandable segments, which the user may have chosen for the trainer.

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


def _uuid(gpu: torch.device) -> str:
    return str(torch.cuda.get_device_properties(gpu).uuid)
