"""The client of a job's vLLM servers."""

import base64
import io
import json
import resource
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from moerl import vllm_plugin
from moerl.config.job import Job, Placement
from moerl.config.schema import Recipe
from moerl.errors import PeerLostError, RunError, SamplerError
from moerl.fingerprints import Fingerprints, combine_shards
from moerl.models.architecture import Architecture
from moerl.models.spec import ModelSpec
from moerl.rollout.background import on_loop
from moerl.rollout.dispatch import Dispatcher
from moerl.rollout.engine import Completion, Engine, Prompt, Sampling
from moerl.rollout.transports import CudaIpc, Files, Nccl, Transport
from moerl.rollout.vllm_http import GENERATE, POLL_SECONDS, Server
from moerl.rollout.weight_sync import Delivery, WeightSync
from moerl.runs.winding_up import cut_short_if_winding_up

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
        own_cards = [torch.device("cuda", card) for cards in placement.servers if 0 in cards for card in cards]
        transports: dict[str, Transport[Any]] = {
            vllm_plugin.TRANSFER_BACKEND: Files(scratch),
            "ipc": CudaIpc(own_cards),
            **dict.fromkeys(("nccl", vllm_plugin.RESIDENT_NCCL_BACKEND), Nccl()),
        }
        self.sync = WeightSync(servers, transports, spec, recipe, placement.takes_turns, interrupt)
        self.dispatcher = Dispatcher(servers, _QUEUED_BATCHES * placement.concurrency)
        self._idle_seconds = 0.0
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each request has a connection

    @classmethod
    def of(cls, job: Job, spec: ModelSpec) -> Self:
        assert job.endpoints is not None
        servers = [Server(name, url, job.secret) for name, url in job.endpoints.servers.items()]
        return cls(servers, spec, job.recipe, job.placement, job.scratch, partial(cut_short_if_winding_up, job))

    def stream(self, prompts: list[Prompt], sampling: Sampling) -> Iterator[tuple[int, list[Completion]]]:
        """Several threads may call it at once."""
        requests = {
            on_loop(self.dispatcher.run(partial(self._generate, prompt, sampling), sampling.count, prompt.home)): index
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
        delivery: Delivery | None = None,
        make_room: Callable[[], None] = lambda: None,
    ) -> None:
        self.sync.send(chunks, version, delivery or self.sync.plan(), make_room)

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
