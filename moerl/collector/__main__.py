"""The collector's process, which keeps HTTP, route decoding and rewards from holding up a trainer rank.

Replies are pickled, so their classes must not be defined here, where their module would be `__main__`.
"""

import ctypes
from concurrent.futures import wait
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener
from typing import Any

from moerl import heartbeat
from moerl.collector import wire
from moerl.collector.service import CollectorService, NeedsWeights
from moerl.inference.vllm_engine import VllmEngine
from moerl.inference.vllm_http import POLL_SECONDS
from moerl.models.spec import ModelSpec
from moerl.runs.directory import RunDirectory
from moerl.runtime.background import in_thread
from moerl.runtime.job import Job
from moerl.runtime.reporting import reporting


def serve(job: Job) -> None:
    """Take rank 0's requests until it hangs up."""
    assert job.endpoints is not None
    engine = VllmEngine.of(job, ModelSpec.read(job.model_folder))
    ranks: dict[int, Connection] = {}
    count = job.placement.layout.ranks
    with Listener(job.endpoints.collector, backlog=count, authkey=job.secret.encode()) as door:
        service = CollectorService(job, engine)
        while len(ranks) < count:
            with suppress(AuthenticationError, EOFError, OSError):  # a stranger
                connection = door.accept()
                ranks[connection.recv()] = connection
    while True:
        try:
            request = ranks[0].recv()
        except (EOFError, ConnectionError):
            service.close()
            return
        if request is not None:
            answer = in_thread(service.answer, request)
        while wait([answer], POLL_SECONDS).not_done and not engine.dispatcher.needs_weights:
            heartbeat.touch(job.heartbeat)  # servers and rewards have time limits of their own
        if answer.done():
            _send(ranks, answer.result())
            del answer
            ctypes.CDLL(None).malloc_trim(0)  # or glibc would keep the batch's pages while the ranks train
        else:
            _send(ranks, [NeedsWeights()] * count)


def _send(ranks: dict[int, Connection], replies: list[Any]) -> None:
    for rank, reply in enumerate(replies):
        with suppress(ConnectionError):  # a dead rank is torchrun's to report
            wire.send(ranks[rank], reply)


if __name__ == "__main__":
    _job = Job.from_environment()
    with reporting(RunDirectory(_job.recipe.run_dir), "collector"):
        serve(_job)
