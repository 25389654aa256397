"""The ranks' side of the rollouts: batches come in, and weights go out."""

import functools
import pickle
import time
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Client, Connection
from typing import Any

import torch
from torch import Tensor

from moerl.backend import parallel
from moerl.backend.trainer import Trainer
from moerl.config.job import Endpoints, Job
from moerl.errors import PeerLostError
from moerl.fingerprints import Fingerprints
from moerl.models.weight_map import in_chunks
from moerl.rollout.collector import ProbeSample
from moerl.rollout.engine import Engine
from moerl.rollout.vllm_engine import VllmEngine
from moerl.runs.directory import Progress
from moerl.training.responder import Request, Responder, StepBatch


class Feed:
    """All ranks call every method together. None of them waits for the sampler inside NCCL."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        self._trainer = trainer
        self._is_vllm = job.recipe.rollout.engine == "vllm"
        self._chunk_bytes = job.recipe.rollout.sync_chunk_mib * 2**20
        self._engine: Engine | None = None
        self._vacate_card: Callable[[], None] | None = None
        self._version = 0
        self._ask: Callable[[Request], Any]
        self.close: Callable[[], None] = lambda: None
        if job.endpoints is not None:
            self._ask = functools.partial(_ask_over_socket, _connect(job.endpoints))
            self._engine = vllm = VllmEngine(job.endpoints.vllm_url, trainer.spec.arch, job.recipe.offload.trainer)
            self._vacate_card = vllm.sleep if job.recipe.offload.trainer else None
        elif parallel.rank() == 0:
            from moerl.rollout.transformers_engine import TransformersEngine  # slow to import

            dtype = getattr(torch, job.placement.sampler_dtype)
            self._engine = TransformersEngine(trainer.spec, dtype, trainer.device, job.recipe.rollout)
            responder = Responder(job, self._engine)
            self._ask, self.close = lambda request: parallel.scatter(responder.answer(request)), responder.close
        else:
            self._ask = lambda request: parallel.scatter(None)
        self._ask(("ready", None))

    def collect(self, progress: Progress) -> StepBatch:
        return self._sample(("collect", progress))

    def evaluate(self, step: int) -> dict[str, float]:
        return self._sample(("evaluate", step))

    def probe(self, responses: int, max_new_tokens: int) -> ProbeSample:
        return self._sample(("probe", (responses, max_new_tokens)))

    def sync_weights(self, version: int, alter: Callable[[Tensor], Tensor] = lambda whole: whole) -> None:
        self._version = version
        if self._vacate_card:
            self._trainer.leave_card(before_return=self._vacate_card)
        tensors = (
            (entry.for_vllm if self._is_vllm else entry.in_memory).split(alter(whole))
            for entry, whole in self._trainer.gather_weights()
        )
        if parallel.rank() == 0:
            assert self._engine is not None
            self._engine.load_weights(in_chunks(tensors, self._chunk_bytes), version)
        else:
            deque(tensors, maxlen=0)

    def sampler_fingerprints(self) -> Fingerprints:
        """On rank 0 alone."""
        assert self._engine is not None
        return self._engine.fingerprints()

    def _sample(self, request: Request) -> Any:
        if self._vacate_card and parallel.on_first_rank(lambda: self._trainer.is_on_card):
            self.sync_weights(self._version)  # vLLM dropped its weights to make room
        return self._ask(request)


def _connect(endpoints: Endpoints) -> Connection:
    """Waits while the collector starts. If it dies instead, the supervisor stops this rank."""
    while True:
        try:
            connection = Client(endpoints.collector_socket, authkey=endpoints.collector_key.encode())
        except (FileNotFoundError, ConnectionError, EOFError):
            time.sleep(0.1)
        else:
            connection.send(parallel.rank())
            return connection


def _ask_over_socket(connection: Connection, request: Request) -> Any:
    try:
        if parallel.rank() == 0:
            connection.send(request)
        return pickle.loads(connection.recv_bytes())
    except (EOFError, ConnectionError):
        raise PeerLostError("Lost the connection to the collector.") from None
