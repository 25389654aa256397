"""Long-lived Megatron ranks, because importing Megatron takes longer than most tests."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path

import simulated_h100

DEADLINE_SECONDS = 180
_TEMPLATE = "tests.support.rank_template"
_PR_SET_PDEATHSIG = 1


def die_with_parent():
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a stopped process would not see its pipe close


def process_context():
    """Ranks are forked from one process that has imported Megatron, but real CUDA does not survive a fork."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "" and simulated_h100.VARIABLE not in os.environ:
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload([_TEMPLATE])
    with contextlib.chdir(Path(__file__).parents[2]):  # where it looks for that module
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _serve(rank, size, store, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    die_with_parent()
    # The fork server hides an ImportError, and every process would then import Megatron for itself.
    assert _TEMPLATE in sys.modules or multiprocessing.get_start_method() == "spawn"
    import torch

    from moerl.backend import parallel, trainer  # noqa: F401 (imported before the freeze)

    torch.seed()  # or forked ranks would agree by accident on what nobody seeded
    parallel.connect(store)
    gc.freeze()
    while True:
        try:
            function, args, kwargs = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            reply = True, function(*args, **kwargs)
        except BaseException:
            reply = False, traceback.format_exc()
        gc.collect()  # an old trainer keeps its process groups, and their threads
        pipe.send_bytes(pickle.dumps(reply))


class Pool:
    def __init__(self, size, store):
        context = process_context()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=(rank, size, store, theirs), daemon=True))
            self.processes[-1].start()
            theirs.close()

    def run(self, function, *args, **kwargs):
        """Each rank's result. An error or a hang fails the test, and the next test gets fresh ranks."""
        results = {}
        self._signal(signal.SIGCONT)
        try:
            for pipe in self.pipes:
                pipe.send_bytes(pickle.dumps((function, args, kwargs)))
            while pending := [pipe for pipe in self.pipes if pipe not in results]:
                ready = wait(pending, DEADLINE_SECONDS)
                assert ready, "the ranks hang"
                succeeded, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
                assert succeeded, results[ready[0]]
        except BaseException:
            self.close()
            raise
        self._signal(signal.SIGSTOP)  # each of gloo's many groups has a thread that polls even when idle
        return [results[pipe] for pipe in self.pipes]

    def _signal(self, number):
        for process in self.processes:
            os.kill(process.pid, number)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []


class ThisProcess:
    def run(self, function, *args, **kwargs):
        import torch.distributed

        from moerl.backend import parallel

        if not torch.distributed.is_initialized():
            parallel.connect()
        return [function(*args, **kwargs)]


class RankPools:
    def __init__(self, folders):
        self._folders, self._pools = folders, {}

    def get(self, size):
        if size == 1:
            return ThisProcess()
        pool = self._pools.get(size)
        if pool and not all(process.is_alive() for process in pool.processes):
            pool.close()  # stopped ranks get a HUP when the shell that started pytest exits
        if not (pool and pool.processes):
            self._pools[size] = Pool(size, self._folders.mktemp("ranks") / "store")
        return self._pools[size]

    def close(self):
        for pool in self._pools.values():
            pool.close()
