"""The ranks' side of the rollouts: batches come in, and weights go out."""

import functools
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Client, Connection
from typing import Any, Protocol

import torch
from torch import Tensor

from moerl.backend import parallel
from moerl.config.job import Job
from moerl.errors import GradingError, PeerLostError
from moerl.fingerprints import Fingerprints
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight, in_chunks
from moerl.rollout.collector import ProbeSample
from moerl.rollout.engine import Engine
from moerl.rollout.vllm_engine import VllmEngine
from moerl.runs.directory import Progress
from moerl.training.responder import CutShort, NeedsWeights, Request, Responder, StepBatch


class Policy(Protocol):
    """Whatever holds the weights: a `Trainer`, or the files of a model that is only evaluated."""

    spec: ModelSpec
    device: torch.device

    @property
    def is_on_card(self) -> bool: ...

    def leave_card(self, before_return: Callable[[], None]) -> None: ...

    def gather_weights(self, only: list[Weight] | None = None) -> Iterator[tuple[Weight, Tensor]]: ...


def _unaltered(weight: Tensor) -> Tensor:
    return weight


class Feed:
    """All ranks call every method together. None of them waits for the sampler inside NCCL."""

    def __init__(self, job: Job, trainer: Policy) -> None:
        self._job, self._trainer = job, trainer
        self._engine: Engine | None = None
        self._vllm: VllmEngine | None = None
        self._version = 0
        self._alter: Callable[[Tensor], Tensor] = _unaltered
        self._ask: Callable[[Request], Any]
        self.close: Callable[[], None] = lambda: None
        if job.endpoints is not None:
            self._ask = functools.partial(self._ask_collector, _connect(job.endpoints.collector, job.secret))
            self._engine = self._vllm = VllmEngine.of(job, trainer.spec)
        elif parallel.rank() == 0:
            from moerl.rollout.transformers_engine import TransformersEngine  # slow to import

            dtype = getattr(torch, job.placement.sampler_dtype)
            self._engine = TransformersEngine(
                trainer.spec, dtype, trainer.device, job.recipe.rollout, job.placement.concurrency
            )
            responder = Responder(job, self._engine)
            self._ask, self.close = lambda request: parallel.scatter(responder.answer(request)), responder.close
        else:
            self._ask = lambda request: parallel.scatter(None)
        self._ask(("ready", None))

    def collect(self, progress: Progress) -> StepBatch:
        return self._sample(("collect", progress))

    def evaluate(self, step: int) -> dict[str, float]:
        """Raises `CutShort` as soon as the job is asked to stop."""
        return self._sample(("evaluate", step))

    def probe(self, responses: int, max_new_tokens: int) -> ProbeSample:
        return self._sample(("probe", (responses, max_new_tokens)))

    def sync_weights(self, version: int, alter: Callable[[Tensor], Tensor] = _unaltered) -> None:
        changes_frozen = alter is not self._alter
        self._version, self._alter = version, alter
        self._send(whole=changes_frozen)

    def sampler_fingerprints(self) -> dict[str, Fingerprints]:
        """On rank 0 alone."""
        assert self._engine is not None
        return self._engine.fingerprints()

    def _send(self, whole: bool = True, only_empty: bool = False) -> None:
        job, vllm, delivery = self._job, self._vllm, None
        if vllm is not None:
            if job.placement.takes_turns:
                self._trainer.leave_card(before_return=lambda: take_cards(job, vllm))
                parallel.barrier()
                job.cards_taken.unlink(missing_ok=True)
            delivery = parallel.on_first_rank(lambda: vllm.sync.plan(whole, only_empty))
            if not delivery.servers:
                return
        tensors = (
            (entry.for_vllm if vllm else entry.in_memory).split(self._alter(values))
            for entry, values in self._trainer.gather_weights(delivery.weights if delivery else None)
        )
        chunks = in_chunks(tensors, job.recipe.rollout.sync_chunk_mib * 2**20)
        if parallel.rank() != 0:
            deque(tensors, maxlen=0)
            if job.placement.takes_turns:
                _release_sync_memory()
        elif vllm is not None:
            vllm.load_weights(chunks, self._version, delivery, _release_sync_memory)
        else:
            assert self._engine is not None
            self._engine.load_weights(chunks, self._version)

    def _sample(self, request: Request) -> Any:
        if self._job.placement.takes_turns and self._trainer.is_on_card:
            self._send()  # vLLM dropped its weights to make room
        if isinstance(reply := self._ask(request), GradingError | CutShort):
            raise reply
        return reply

    def _ask_collector(self, connection: Connection, request: Request) -> Any:
        reply = _exchange(connection, request)
        while isinstance(reply, NeedsWeights):
            self._send(only_empty=True)
            reply = _exchange(connection, None)
        return reply


def take_cards(job: Job, vllm: VllmEngine) -> None:
    """Returns on every rank once the servers have left the shared cards."""

    def put_to_sleep() -> None:
        vllm.sync.sleep()
        job.cards_taken.touch()

    parallel.on_first_rank(put_to_sleep)


def _release_sync_memory() -> None:
    """On all ranks together. A sync leaves some GiB in each allocator, where vLLM's cache is about to return."""
    if torch.cuda.is_initialized():
        torch.cuda.ipc_collect()  # the last chunks, which a server has only now let go of
    torch.cuda.empty_cache()
    parallel.barrier()


def _connect(address: str | tuple[str, int], secret: str) -> Connection:
    """Waits while the collector starts. If it dies instead, the supervisor stops this rank."""
    while True:
        try:
            connection = Client(address, authkey=secret.encode())
        except (FileNotFoundError, ConnectionError, EOFError):
            time.sleep(0.1)
        else:
            connection.send(parallel.rank())
            return connection


def _exchange(connection: Connection, request: Request | None) -> Any:
    """None goes on with the last request."""
    try:
        if parallel.rank() == 0:
            connection.send(request)
        return pickle.loads(connection.recv_bytes())
    except (EOFError, ConnectionError):
        raise PeerLostError("Lost the connection to the collector.") from None
