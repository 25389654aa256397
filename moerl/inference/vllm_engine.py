"""The sampler that is a client of a job's vLLM servers, and the dispatch of requests among them."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Self

import msgspec
import torch
from torch import Tensor

from moerl import vllm_plugin
from moerl.config.schema import Recipe
from moerl.errors import PeerLostError, SamplerError
from moerl.inference.engine import Completion, Engine, Prompt, Sampling, ServerAffinity
from moerl.inference.vllm_candidates import with_candidates
from moerl.inference.vllm_http import GENERATE, POLL_SECONDS, START_UP_SECONDS, Server
from moerl.inference.vllm_replies import Sampled
from moerl.inference.weight_sync import CudaIpc, Files, Nccl, SyncPlan, Transport, WeightSync
from moerl.models.spec import ModelSpec
from moerl.runtime.background import interruptible, on_loop, raise_open_file_limit
from moerl.runtime.fingerprints import Fingerprints, combine_shards
from moerl.runtime.job import Job, Placement, raise_if_shutting_down

log = logging.getLogger(__name__)

# A group counts whole until its longest response ends, so a server needs several batches' worth to stay full.
_QUEUED_BATCHES = 4
_ATTEMPTS = 32
_EVERY_TOKEN = 2**30


class VllmEngine(Engine):
    """A sampler that sends its prompts to vLLM servers over HTTP."""

    def __init__(
        self,
        servers: list[Server],
        spec: ModelSpec,
        recipe: Recipe,
        placement: Placement,
        scratch: Path,
        interrupt: Callable[[], None] = lambda: None,
        are_gpus_taken: Callable[[], bool] = lambda: False,
    ) -> None:
        """What `interrupt` raises ends any wait for a sync or for fingerprints. `are_gpus_taken` is `Dispatcher`'s."""
        self._servers, self._arch = servers, spec.arch
        self._has_masks = bool(recipe.rollout.most_kept)
        ipc_gpus = [torch.device("cuda", gpu) for gpus in placement.servers if 0 in gpus for gpu in gpus]
        nccl = Nccl()
        transports: dict[str, Transport[Any]] = {
            vllm_plugin.TRANSFER_BACKEND: Files(scratch),
            "ipc": CudaIpc(ipc_gpus),
            "nccl": nccl,
            vllm_plugin.RESIDENT_NCCL_BACKEND: nccl,
        }
        self.sync = WeightSync(servers, transports, spec, recipe, placement.time_shared, interrupt)
        self.dispatcher = Dispatcher(servers, _QUEUED_BATCHES * placement.concurrency, are_gpus_taken)
        self._idle_seconds = 0.0
        self.routes_received = 0
        """How many tokens' routes the servers have sent so far."""
        raise_open_file_limit()  # each request has a connection

    @classmethod
    def of(cls, job: Job, spec: ModelSpec) -> Self:
        """The engine for `job`'s servers. Its waits for a sync or for fingerprints end when the job shuts down."""
        assert job.endpoints is not None
        servers = [Server(name, url, job.secret) for name, url in job.endpoints.servers.items()]
        interrupt = partial(raise_if_shutting_down, job)
        return cls(servers, spec, job.recipe, job.placement, job.scratch, interrupt, job.gpus_taken.exists)

    def stream(self, prompts: list[Prompt], sampling: Sampling) -> Iterator[tuple[int, list[Completion]]]:
        """Yield each prompt's index and group, as the groups finish. Several threads may call it at once."""
        requests = {}
        for index, prompt in enumerate(prompts):
            generate = partial(self._generate, prompt, sampling)
            requests[on_loop(self.dispatcher.run(generate, sampling.count, prompt.affinity))] = index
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

    async def sample(self, prompt: Prompt, sampling: Sampling) -> Completion:
        """Sample one response, whatever `sampling.count` is. Await it on the background loop; cancelling aborts it."""
        generate = partial(self._generate, prompt, replace(sampling, count=1))
        (completion,) = await interruptible(self.dispatcher.run(generate, 1, prompt.affinity), sampling.interrupt)
        return completion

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
        return {server.name if len(self._servers) > 1 else "the sampler": prints for server, prints in held.items()}

    async def _generate(self, prompt: Prompt, sampling: Sampling, server: Server) -> list[Completion]:
        parameters = {
            "n": sampling.count,
            **self._distribution(sampling),
            "seed": prompt.seed,
            "max_tokens": prompt.max_new_tokens or sampling.max_new_tokens,
            "logprobs": sampling.top_logprobs,
            # Otherwise vLLM adds the stop tokens that it finds in the checkpoint.
            "ignore_eos": True,
            "stop_token_ids": sampling.stop_ids,
            "stop": sampling.stop,
            "detokenize": bool(sampling.stop),
            "skip_special_tokens": False,  # a stop text may be one
            "routed_experts_prompt_start": prompt.known_routes,
        }
        async with server.unless_lost():
            body = {"token_ids": prompt.ids, "sampling_params": parameters}
            if sampling.returns_kept_sets or sampling.top_logprobs:
                reply = await server.request("POST", GENERATE, body, msgspec.Raw)
                with server.reading(GENERATE):
                    completions = self._completions(msgspec.json.decode(reply, type=Sampled), server)
                    completions = with_candidates(completions, reply, sampling, server.name)
            else:
                completions = self._completions(await server.request("POST", GENERATE, body, Sampled), server)
        self.routes_received += sum(len(each.routes) for each in completions if each.routes is not None)
        return completions

    def _distribution(self, sampling: Sampling) -> dict[str, float]:
        """The parameters that say how a token is chosen.

        A server that returns sampling masks refuses a temperature or a top-k of 0, so it gets their equivalents.
        """
        if self._has_masks and not sampling.temperature:
            return {"temperature": 1.0, "top_k": 1}
        top_k = sampling.top_k or (_EVERY_TOKEN if self._has_masks else 0)
        return {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": top_k}

    def _completions(self, answer: Sampled, server: Server) -> list[Completion]:
        choices = sorted(answer.choices, key=lambda choice: choice.index)
        return [choice.completion(self._arch, server.name) for choice in choices]


class Dispatcher:
    """Chooses the server for each request, and sends a request again if its server is lost.

    Requests are served in order of arrival, and none is given up for its length or its age.
    """

    def __init__(self, servers: list[Server], capacity: int, are_gpus_taken: Callable[[], bool]) -> None:
        """`capacity` is in responses for each server. Further requests wait here for whichever has room first.

        `are_gpus_taken` says whether a trainer has the servers' GPUs, so that a dead one cannot be restarted yet.
        """
        self._are_gpus_taken = are_gpus_taken
        self._capacity, self._load = capacity, dict.fromkeys(servers, 0)
        self._lost: dict[Server, asyncio.Task[None]] = {}
        self._empty: set[Server] = set()
        """The lost servers that have restarted, and wait for weights."""
        self._first_in_line, self._changed = asyncio.Lock(), asyncio.Event()
        self._idle: tuple[float, float | None] = 0.0, time.monotonic()
        """The idle seconds so far, and when the present idle spell began, if there is one."""

    @property
    def needs_weights(self) -> bool:
        """Whether a lost server has restarted, and waits for weights."""
        return bool(self._empty)

    @property
    def idle_seconds(self) -> float:
        """The total time during which no server has had a request."""
        total, since = self._idle
        return total + (0 if since is None else time.monotonic() - since)

    async def run[T](self, request: Callable[[Server], Awaitable[T]], responses: int, affinity: ServerAffinity) -> T:
        """Run `request` on a server, to whose load it adds `responses`. If that server is lost, try again."""
        for _ in range(_ATTEMPTS):
            server = await self._choose(affinity)
            self._add_load(server, responses)
            try:
                return await request(server)
            except PeerLostError as error:
                cause = error
                if server not in self._lost:
                    log.warning(f"Lost {server.name}. Its unfinished groups will be sampled again.")
                    self._lost[server] = asyncio.create_task(self._await_restart(server))
            finally:
                self._add_load(server, -responses)
        raise SamplerError(f"One request lost its server {_ATTEMPTS} times. The last: {cause}")

    async def _choose(self, affinity: ServerAffinity) -> Server:
        """Wait for room on the server that `affinity` names, if that is usable, or else on the least loaded one."""
        async with self._first_in_line:
            while True:
                usable = [server for server in self._load if server not in self._lost]
                candidates = [server for server in usable if server.name == affinity.server] or usable
                server = min(candidates, key=self._load.__getitem__, default=None)
                if server is not None and self._load[server] < self._capacity:
                    affinity.server = server.name
                    return server
                self._changed.clear()
                await (self._changed.wait() if usable else self._await_any_restart())

    async def _await_any_restart(self) -> None:
        """Wait until a server is usable. A training step may outlast the time limit, so waits for it do not count."""
        deadline = time.monotonic() + START_UP_SECONDS
        while len(self._lost) == len(self._load):
            if self.needs_weights or self._are_gpus_taken():
                deadline = time.monotonic() + START_UP_SECONDS
            elif time.monotonic() > deadline:
                raise SamplerError(f"No server came back within {START_UP_SECONDS} seconds.")
            await asyncio.sleep(POLL_SECONDS)

    def _add_load(self, server: Server, responses: int) -> None:
        self._load[server] += responses
        is_busy = any(self._load.values())
        self._idle = (self.idle_seconds, None if is_busy else time.monotonic())
        self._changed.set()

    async def _await_restart(self, server: Server) -> None:
        """Put a lost server back into use once it holds weights again."""
        while not (holds_weights := await server.holds_weights()):
            if holds_weights is None:
                self._empty.discard(server)
            else:
                self._empty.add(server)
            await asyncio.sleep(POLL_SECONDS)
        self._empty.discard(server)
        del self._lost[server]
        log.info(f"{server.name} has its weights, and samples again.")
        self._changed.set()
