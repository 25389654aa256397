"""The collector as a process of its own, so that HTTP, route decoding and rewards never hold up a training rank."""

import pickle
from contextlib import suppress
from multiprocessing.connection import Connection, Listener

from moerl.config.job import Job
from moerl.models.spec import ModelSpec
from moerl.rollout.vllm_engine import VllmEngine
from moerl.runs.directory import RunDirectory
from moerl.runs.reports import reporting
from moerl.training.responder import Responder


def serve(job: Job) -> None:
    """Take rank 0's requests until it hangs up."""
    assert job.endpoints is not None
    engine = VllmEngine(job.endpoints.vllm_url, ModelSpec.read(job.model_folder).arch)
    ranks: dict[int, Connection] = {}
    count = job.placement.layout.ranks
    with Listener(job.endpoints.collector_socket, backlog=count, authkey=job.endpoints.collector_key.encode()) as door:
        responder = Responder(job, engine)
        while len(ranks) < count:
            connection = door.accept()
            ranks[connection.recv()] = connection
    engine.wait_until_ready()
    while True:
        try:
            request = ranks[0].recv()
        except (EOFError, ConnectionError):
            responder.close()
            return
        for rank, reply in enumerate(responder.answer(request)):
            with suppress(ConnectionError):  # a dead rank is torchrun's to report
                ranks[rank].send_bytes(pickle.dumps(reply))  # `send` would put tensors in shared memory


if __name__ == "__main__":
    _job = Job.from_environment()
    with reporting(RunDirectory(_job.recipe.run_dir), "collector"):
        serve(_job)
