"""The ranks' side of the rollouts: batches come in from the collector, and weights go out to the sampler."""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from moerl.backend import parallel
from moerl.collector import wire
from moerl.collector.collector import ProbeSample
from moerl.collector.service import CollectorService, NeedsWeights, Request, StepBatch
from moerl.errors import JobEndingError, MoerlError, PeerLostError, RunError
from moerl.inference.engine import Engine
from moerl.inference.vllm_engine import VllmEngine
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import Weight, in_chunks
from moerl.runs.directory import Progress
from moerl.runtime.background import in_thread, interruptible, on_loop
from moerl.runtime.fingerprints import Fingerprints
from moerl.runtime.job import Job, raise_if_shutting_down, shut_down
from moerl.runtime.reporting import as_moerl_error

_SUPERVISOR_SECONDS = 60


class Policy(Protocol):
    """Whatever holds the weights: a `Trainer`, or the files of a model that is only evaluated."""

    spec: ModelSpec
    device: torch.device

    @property
    def is_on_gpu(self) -> bool: ...

    def offload(self, before_onload: Callable[[], None]) -> None: ...

    def gather_weights(self, only: list[Weight] | None = None) -> Iterator[tuple[Weight, Tensor]]: ...


def _unaltered(weight: Tensor) -> Tensor:
    return weight


class RolloutClient:
    """A rank's connection to the collector and the sampler. All ranks call every method together.

    No rank waits for the sampler inside NCCL. Whatever goes wrong with the sampler or a reward, every rank raises the
    same `MoerlError`, and can go on to save.
    """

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
            self._engine = self._vllm = VllmEngine.of(job, trainer.spec)  # for weights; the collector samples
        elif parallel.rank() == 0:
            from moerl.inference.transformers_engine import TransformersEngine  # slow to import

            dtype = getattr(torch, job.placement.sampler_dtype)
            self._engine = TransformersEngine(
                trainer.spec, dtype, trainer.device, job.recipe.rollout, job.placement.concurrency
            )
            service = CollectorService(job, self._engine)
            self._ask = lambda request: self._agree_on(parallel.scatter(service.answer(request)))
            self.close = service.close
        else:
            self._ask = lambda request: self._agree_on(parallel.scatter(None))
        self._ask(("ready", None))

    def collect(self, progress: Progress) -> StepBatch:
        """This rank's part of the step after `progress`."""
        return self._sample(("collect", progress))

    def evaluate(self, step: int) -> dict[str, float]:
        """The held-out sets' metrics. Raises `JobEndingError` as soon as the job is asked to stop."""
        return self._sample(("evaluate", step))

    def probe(self, responses: int, max_new_tokens: int) -> ProbeSample:
        """A few ungraded responses, for the sampler checks and the drift probe."""
        return self._sample(("probe", (responses, max_new_tokens)))

    def sync_weights(self, version: int, alter: Callable[[Tensor], Tensor] = _unaltered) -> None:
        """Send the weights to the sampler as that `version`. `moerl verify` has each one `alter`ed on its way."""
        changes_frozen = alter is not self._alter
        self._version, self._alter = version, alter
        self._send(whole=changes_frozen)

    def sampler_fingerprints(self) -> dict[str, Fingerprints]:
        """The fingerprints of each copy of the model in the sampler. Only rank 0 calls this."""
        assert self._engine is not None
        return self._engine.fingerprints()

    def _send(self, whole: bool = True, only_empty: bool = False) -> None:
        """Stream weights to the sampler. When time-shared, the trainer is offloaded first, and vLLM wakes."""
        job, vllm, sync_plan = self._job, self._vllm, None
        if vllm is not None:
            if job.placement.time_shared:
                _on_first_rank(lambda: raise_if_shutting_down(job))  # a save is next, and needs the GPUs
                self._trainer.offload(before_onload=lambda: take_gpus(job, vllm))
                parallel.barrier()
                job.gpus_taken.unlink(missing_ok=True)
            sync_plan = _on_first_rank(lambda: vllm.sync.plan(whole, only_empty))
            if not sync_plan.servers:
                return
        is_gathered = has_made_room = False

        def gather() -> Iterator[dict[str, Tensor]]:
            nonlocal is_gathered
            for entry, values in self._trainer.gather_weights(sync_plan.weights if sync_plan else None):
                values = self._alter(values)
                if job.placement.sampler_dtype != "float32":  # a sampler would not round what it holds in float32
                    values = values.to(entry.dtype(getattr(torch, job.placement.sampler_dtype)))
                yield (entry.for_vllm if vllm else entry.in_memory).split(values)
            is_gathered = True

        def make_room() -> None:
            nonlocal has_made_room
            if job.placement.time_shared and not has_made_room:
                has_made_room = True
                _release_sync_memory()

        tensors, failure = gather(), None
        try:
            chunks = in_chunks(tensors, job.recipe.rollout.sync_chunk_mib * 2**20)
            if parallel.rank() != 0:
                deque(tensors, maxlen=0)
            elif vllm is not None:
                vllm.load_weights(chunks, self._version, sync_plan, make_room)
            else:
                assert self._engine is not None
                self._engine.load_weights(chunks, self._version)
        except Exception as error:
            deque(tensors, maxlen=0)  # the other ranks wait in the rest of the gather
            if not is_gathered:  # the trainer itself has failed
                raise
            failure = as_moerl_error(error)
        make_room()
        _raise_on_all_ranks(failure)

    def _sample(self, request: Request) -> Any:
        if self._job.placement.time_shared and self._trainer.is_on_gpu:
            self._send()  # vLLM dropped its weights to make room
        return self._ask(request)

    def _ask_collector(self, connection: Connection, request: Request) -> Any:
        reply = self._agree_on(_exchange(self._job, connection, request))
        while isinstance(reply, NeedsWeights):
            self._send(only_empty=True)
            reply = self._agree_on(_exchange(self._job, connection, None))
        return reply

    def _agree_on(self, reply: Any) -> Any:
        """Share any rank's error. A shutdown trusts no reply, as its signal may have ended a reward's process too."""
        if self._job.shutting_down.exists():
            reply = JobEndingError("The job is ending.")
        _raise_on_all_ranks(reply if isinstance(reply, MoerlError) else None)
        return reply


def take_gpus(job: Job, vllm: VllmEngine) -> None:
    """Put time-shared servers to sleep. It returns on every rank once they have left the GPUs.

    If they will not sleep and there are steps to lose, the job shuts down, which ends them.
    """

    def put_to_sleep() -> bool:
        try:
            vllm.sync.sleep()
        except RunError as error:
            if not job.stepping.exists():
                raise
            shut_down(job, error)
            return False
        job.gpus_taken.touch()
        return True

    if not parallel.on_first_rank(put_to_sleep):
        _wait_for(job.servers_ended(job.placement.node_of(parallel.rank())))


def _on_first_rank[T](work: Callable[[], T]) -> T:
    """Do the work on rank 0. Every rank gets the result, or raises the error."""

    def attempt() -> T | MoerlError:
        try:
            return work()
        except Exception as error:
            return as_moerl_error(error)

    if isinstance(result := parallel.on_first_rank(attempt), MoerlError):
        raise result
    return result


def _raise_on_all_ranks(failure: MoerlError | None) -> None:
    """Raise the first failure that any rank has."""
    if first := next(filter(None, parallel.all_gather_objects(failure)), None):
        raise first


def _wait_for(sign: Path) -> None:
    """Wait a while for a supervisor's file. Without one, trying to go on is still the best chance to save."""
    deadline = time.monotonic() + _SUPERVISOR_SECONDS
    while not sign.exists() and time.monotonic() < deadline:
        time.sleep(0.05)


def _release_sync_memory() -> None:
    """Free what a sync left in each rank's allocator: some GiB, where vLLM's cache is about to return."""
    if torch.cuda.is_initialized():
        torch.cuda.ipc_collect()  # the last chunks, which a server has only now let go of
    torch.cuda.empty_cache()
    parallel.barrier()


def _connect(address: str | tuple[str, int], secret: str) -> Connection:
    """Connect to the collector, waiting while it starts. If it dies instead, the supervisor stops this rank."""
    while True:
        try:
            connection = Client(address, authkey=secret.encode())
        except (FileNotFoundError, ConnectionError, EOFError):
            time.sleep(0.1)
        else:
            connection.send(parallel.rank())
            return connection


def _exchange(job: Job, connection: Connection, request: Request | None) -> Any:
    """This rank's reply to a request, which may be an error. A request of None goes on with the last one."""

    async def receive() -> Any:
        return await asyncio.wrap_future(in_thread(wire.receive, connection))

    try:
        if parallel.rank() == 0:
            connection.send(request)
        return on_loop(interruptible(receive(), lambda: raise_if_shutting_down(job))).result()
    except JobEndingError as error:
        return error
    except (EOFError, OSError):
        if parallel.rank() == 0:
            _wait_for(job.shutting_down)  # the supervisor can tell why the collector has gone
        return PeerLostError("Lost the connection to the collector.")
