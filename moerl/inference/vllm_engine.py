"""The client of a job's vLLM servers."""

import asyncio
import base64
import io
import json
import logging
import resource
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from moerl import vllm_plugin
from moerl.config.schema import Recipe
from moerl.errors import PeerLostError, RunError, SamplerError
from moerl.inference.engine import Completion, Engine, Prompt, Sampling, ServerAffinity
from moerl.inference.vllm_http import GENERATE, POLL_SECONDS, START_UP_SECONDS, Server
from moerl.inference.weight_sync import CudaIpc, Files, Nccl, SyncPlan, Transport, WeightSync
from moerl.models.architecture import Architecture
from moerl.models.spec import ModelSpec
from moerl.runtime.background import on_loop
from moerl.runtime.fingerprints import Fingerprints, combine_shards
from moerl.runtime.job import Job, Placement, cut_short_if_shutting_down

log = logging.getLogger(__name__)

# A group counts whole until its longest response ends, so a server needs several batches' worth to stay full.
_QUEUED_BATCHES = 4
_NOT_FINITE = -9999.0  # what vLLM reports for a log-prob that is NaN or -inf


class VllmEngine(Engine):
    def __init__(
        self,
        servers: list[Server],
        spec: ModelSpec,
        recipe: Recipe,
        placement: Placement,
        scratch: Path,
        interrupt: Callable[[], None] = lambda: None,
    ) -> None:
        """What `interrupt` raises ends any wait for a sync or for fingerprints."""
        self._servers, self._arch = servers, spec.arch
        dedicated_gpus = [torch.device("cuda", gpu) for gpus in placement.servers if 0 in gpus for gpu in gpus]
        transports: dict[str, Transport[Any]] = {
            vllm_plugin.TRANSFER_BACKEND: Files(scratch),
            "ipc": CudaIpc(dedicated_gpus),
            **dict.fromkeys(("nccl", vllm_plugin.RESIDENT_NCCL_BACKEND), Nccl()),
        }
        self.sync = WeightSync(servers, transports, spec, recipe, placement.time_shared, interrupt)
        self.dispatcher = Dispatcher(servers, _QUEUED_BATCHES * placement.concurrency)
        self._idle_seconds = 0.0
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each request has a connection

    @classmethod
    def of(cls, job: Job, spec: ModelSpec) -> Self:
        assert job.endpoints is not None
        servers = [Server(name, url, job.secret) for name, url in job.endpoints.servers.items()]
        return cls(servers, spec, job.recipe, job.placement, job.scratch, partial(cut_short_if_shutting_down, job))

    def stream(self, prompts: list[Prompt], sampling: Sampling) -> Iterator[tuple[int, list[Completion]]]:
        """Several threads may call it at once."""
        requests = {
            on_loop(
                self.dispatcher.run(partial(self._generate, prompt, sampling), sampling.count, prompt.affinity)
            ): index
            for index, prompt in enumerate(prompts)
        }
        finished = SimpleQueue[Future[list[Completion]]]()
        for request in requests:
            request.add_done_callback(finished.put)
        try:
            while requests:
                sampling.interrupt()
                try:
                    request = finished.get(timeout=POLL_SECONDS)
                except Empty:
                    continue
                yield requests.pop(request), request.result()
        finally:
            for request in requests:
                request.cancel()

    def load_weights(
        self,
        chunks: Iterable[dict[str, Tensor]],
        version: int,
        sync_plan: SyncPlan | None = None,
        make_room: Callable[[], None] = lambda: None,
    ) -> None:
        self.sync.send(chunks, version, sync_plan or self.sync.plan(), make_room)

    def take_metrics(self) -> dict[str, float]:
        before, self._idle_seconds = self._idle_seconds, self.dispatcher.idle_seconds
        return {"time/sampler_idle": self._idle_seconds - before}

    def fingerprints(self) -> dict[str, Fingerprints]:
        async def ask(server: Server) -> Fingerprints:
            return combine_shards(list(map(json.loads, await server.ask_workers("moerl_fingerprints"))))

        states = self.sync.on_each(self._servers, Server.holds_weights).result()
        held = self.sync.on_each([server for server, holds in states.items() if holds], ask).result()
        if not held:
            raise SamplerError("No server holds any weights.")
        return {server.name if len(self._servers) > 1 else "the sampler": own for server, own in held.items()}

    async def _generate(self, prompt: Prompt, sampling: Sampling, server: Server) -> list[Completion]:
        parameters = {
            "n": sampling.count,
            "temperature": sampling.temperature,
            "seed": prompt.seed,
            "max_tokens": prompt.max_new_tokens or sampling.max_new_tokens,
            "logprobs": 0,
            # Otherwise vLLM adds stop tokens of its own finding.
            "ignore_eos": True,
            "stop_token_ids": sampling.stop_ids,
        }
        async with server.unless_lost():
            answer = await server.request("POST", GENERATE, {"token_ids": prompt.ids, "sampling_params": parameters})
            choices = sorted(answer["choices"], key=lambda choice: choice["index"])
            return [_completion(choice, self._arch, server.name) for choice in choices]


def _completion(choice: dict[str, Any], arch: Architecture, server: str) -> Completion:
    if choice["finish_reason"] not in ("stop", "length"):  # an aborted request also has status 200
        raise SamplerError(f"{server} cut a response short, with finish_reason '{choice['finish_reason']}'.")
    if arch.experts and not choice.get("routed_experts"):
        raise SamplerError(f"{server} returned no routed experts.")
    spans = choice["weight_versions"]
    if not all(span["version"].isdigit() for span in spans):
        raise PeerLostError(f"{server} has restarted, and sampled from no policy's weights.")
    versions = np.repeat([int(span["version"]) for span in spans], [span["end"] - span["start"] for span in spans])
    if len(versions) != len(choice["token_ids"]):
        raise SamplerError(f"{server} gave versions for {len(versions)} of {len(choice['token_ids'])} tokens.")
    logprobs = np.array([token["logprob"] for token in choice["logprobs"]["content"]], dtype=np.float32)
    if (logprobs <= _NOT_FINITE).any():
        raise RunError(f"The logits of {server} are not finite: the weights are damaged or have diverged.")
    routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"]))) if arch.experts else None
    return Completion(
        ids=choice["token_ids"],
        logprobs=logprobs,
        routes=None if routes is None else routes[:, arch.dense_layers :],  # it has rows of zeros for those
        finish=choice["finish_reason"],
        versions=versions,
    )


# FOLD: Which server gets each request, and what becomes of a request whose server is lost.
_ATTEMPTS = 32


class Dispatcher:
    """First come, first served. A request is never given up for its length or its age."""

    def __init__(self, servers: list[Server], capacity: int) -> None:
        """`capacity` is in responses. What is beyond it waits here, for whichever server has room first."""
        self._capacity, self._load = capacity, dict.fromkeys(servers, 0)
        self._lost: dict[Server, asyncio.Task[None]] = {}
        self._empty: set[Server] = set()
        self._first_in_line, self._changed = asyncio.Lock(), asyncio.Event()
        self._idle: tuple[float, float | None] = 0.0, time.monotonic()

    @property
    def needs_weights(self) -> bool:
        """Whether a lost server is back, and empty."""
        return bool(self._empty)

    @property
    def idle_seconds(self) -> float:
        """For how long, in all, no server has had a request."""
        total, since = self._idle
        return total + (0 if since is None else time.monotonic() - since)

    async def run[T](self, request: Callable[[Server], Awaitable[T]], responses: int, affinity: ServerAffinity) -> T:
        for _ in range(_ATTEMPTS):
            server = await self._choose(affinity)
            self._add_load(server, responses)
            try:
                return await request(server)
            except PeerLostError as error:
                cause = error
                if server not in self._lost:
                    log.warning(f"Lost {server.name}. Its unfinished groups will be sampled again.")
                    self._lost[server] = asyncio.create_task(self._await_return(server))
            finally:
                self._add_load(server, -responses)
        raise SamplerError(f"One request lost its server {_ATTEMPTS} times. The last: {cause}")

    async def _choose(self, affinity: ServerAffinity) -> Server:
        async with self._first_in_line:
            while True:
                usable = [server for server in self._load if server not in self._lost]
                candidates = [server for server in usable if server.name == affinity.server] or usable
                if candidates and self._load[server := min(candidates, key=self._load.__getitem__)] < self._capacity:
                    affinity.server = server.name
                    return server
                self._changed.clear()
                try:
                    await asyncio.wait_for(self._changed.wait(), None if usable else START_UP_SECONDS)
                except TimeoutError:
                    raise SamplerError(f"No server came back within {START_UP_SECONDS} seconds.") from None

    def _add_load(self, server: Server, responses: int) -> None:
        self._load[server] += responses
        self._idle = self.idle_seconds, None if any(self._load.values()) else time.monotonic()
        self._changed.set()

    async def _await_return(self, server: Server) -> None:
        while not (holds_weights := await server.holds_weights()):
            (self._empty.discard if holds_weights is None else self._empty.add)(server)
            await asyncio.sleep(POLL_SECONDS)
        self._empty.discard(server)
        del self._lost[server]
        log.info(f"{server.name} has its weights, and samples again.")
        self._changed.set()
