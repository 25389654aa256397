"""The collector as a process of its own, so that HTTP, route decoding and rewards never hold up a training rank."""

import pickle
from concurrent.futures import wait
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener

from moerl.config.job import Job
from moerl.models.spec import ModelSpec
from moerl.rollout.background import in_thread
from moerl.rollout.vllm_engine import VllmEngine
from moerl.rollout.vllm_http import POLL_SECONDS
from moerl.runs import pulse
from moerl.runs.directory import RunDirectory
from moerl.runs.reports import reporting
from moerl.training.responder import NeedsWeights, Responder


def serve(job: Job) -> None:
    """Take rank 0's requests until it hangs up."""
    assert job.endpoints is not None
    engine = VllmEngine.of(job, ModelSpec.read(job.model_folder))
    ranks: dict[int, Connection] = {}
    count = job.placement.layout.ranks
    with Listener(job.endpoints.collector, backlog=count, authkey=job.secret.encode()) as door:
        responder = Responder(job, engine)
        while len(ranks) < count:
            with suppress(AuthenticationError, EOFError, OSError):  # a stranger
                connection = door.accept()
                ranks[connection.recv()] = connection
    while True:
        try:
            request = ranks[0].recv()
        except (EOFError, ConnectionError):
            responder.close()
            return
        if request is not None:
            answer = in_thread(responder.answer, request)
        while wait([answer], POLL_SECONDS).not_done and not engine.dispatcher.needs_weights:
            pulse.beat(job)  # servers and rewards have time limits of their own
        for rank, reply in enumerate(answer.result() if answer.done() else [NeedsWeights()] * count):
            with suppress(ConnectionError):  # a dead rank is torchrun's to report
                ranks[rank].send_bytes(pickle.dumps(reply))  # `send` would put tensors in shared memory


if __name__ == "__main__":
    _job = Job.from_environment()
    with reporting(RunDirectory(_job.recipe.run_dir), "collector"):
        serve(_job)
