"""Gathering agents' requests into batches, for an engine that takes no request while it samples."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from queue import SimpleQueue
from time import monotonic

from moerl.inference.engine import Completion, Engine, Prompt, Sampling


@dataclass(frozen=True)
class _Patience:
    """How long a batch waits for more requests: since its latest, and since its first."""

    idle_seconds: float
    total_seconds: float


# Rounding depends on who shares a batch. So a batch waits for all episodes, which makes a run repeat exactly, until
# one of them has once proved slow.
_PATIENT, _EAGER = _Patience(0.5, 2.0), _Patience(0.04, 0.5)


class Batcher:
    """The requests of one batch of episodes. They arrive on the background loop, and the caller's thread samples."""

    def __init__(
        self, engine: Engine, sampling: Sampling, episodes: int, max_concurrent: int, wake: Callable[[], None]
    ) -> None:
        """`wake` is called whenever `sample_if_due` may have something to do."""
        self._engine, self._sampling, self._wake = engine, replace(sampling, count=1), wake
        self._unfinished, self._max_concurrent = episodes, max_concurrent
        self._requests = SimpleQueue[tuple[Prompt, Future[Completion]]]()
        self._patience, self._first, self._latest = _PATIENT, 0.0, 0.0
        self.loading: set[object] = set()
        """The episodes that wait for a worker to start, which says nothing of their speed."""

    async def sample(self, prompt: Prompt) -> Completion:
        self._latest, completion = monotonic(), Future[Completion]()
        self._first = self._latest if self._requests.empty() else self._first
        self._requests.put((prompt, completion))
        self._wake()
        return await asyncio.wrap_future(completion)

    def finish_episode(self) -> None:
        self._latest, self._unfinished = monotonic(), self._unfinished - 1
        self._wake()

    def sample_if_due(self) -> None:
        """Sample for the requests that wait, if every episode in flight has one or they have waited long enough."""
        expected = min(self._unfinished, self._max_concurrent)
        if not (count := self._requests.qsize()):
            return
        if count < expected:
            now, patience = monotonic(), self._patience
            if self.loading and patience is _PATIENT:
                self._first = self._latest = now
            if now < min(self._latest + patience.idle_seconds, self._first + patience.total_seconds):
                return
            self._patience = _EAGER
        requests = [self._requests.get() for _ in range(count)]
        requests = [request for request in requests if request[1].set_running_or_notify_cancel()]
        requests.sort(key=lambda request: request[0].seed)  # a group's first turns then share their prefill
        for position, (completion,) in self._engine.stream([prompt for prompt, _ in requests], self._sampling):
            requests[position][1].set_result(completion)
        if self._patience is _PATIENT:  # the first to be answered have been waiting for the engine
            self._first = self._latest = monotonic()
