"""The whole job under the user's own torchrun. Rank 0 supervises vLLM and the collector beside its training."""

import os
import sys
import threading
from contextlib import ExitStack

import torch

from moerl.config.schema import Recipe
from moerl.errors import InputError, MoerlError
from moerl.runtime.job import Job
from moerl.supervisor.main import Supervisor, supervising
from moerl.supervisor.processes import announce_ignored, harmful_variables, interface_variables, node_address
from moerl.supervisor.stopping import StopSignals
from moerl.tasks.main import run_rank


def train_under_torchrun(recipe: Recipe) -> None:
    """Run this rank's part of the job. Rank 0 also supervises it, on a thread."""
    if "RANK" not in os.environ:
        raise InputError("Start this script with torchrun, or use `moerl train`.")
    if os.environ["WORLD_SIZE"] != os.environ["LOCAL_WORLD_SIZE"] or recipe.cluster.nodes > 1:
        raise InputError("This script runs on one node. For several, run `moerl train` on each, with cluster.nodes.")
    _clean_environment(recipe)
    _give_host_adam_threads(recipe)
    from moerl.backend import parallel  # only now, because Triton reads its variables as it is imported

    parallel.connect()
    with ExitStack() as stack:
        jobs: list[Job | None] | None = None
        if parallel.rank() == 0:
            supervisor = stack.enter_context(supervising(recipe, parallel.world_size()))
            jobs = [supervisor.job if supervisor else None] * parallel.world_size()
            if supervisor:
                done = threading.Event()
                watcher = threading.Thread(target=_watch, args=(supervisor, done), daemon=True)
                watcher.start()
                stack.callback(watcher.join)
                stack.callback(done.set)
        if job := parallel.scatter(jobs):
            if parallel.rank() > 0:  # torchrun passes a signal to every rank, and rank 0 acts on it
                stack.enter_context(StopSignals(job).listening())
            run_rank(job)
        else:
            parallel.disconnect()


def _clean_environment(recipe: Recipe) -> None:
    """Remove the variables that a supervisor's child would not inherit, since these ranks are not its children."""
    if recipe.rollout.engine == "vllm" and torch.cuda.is_available() and torch.cuda.get_allocator_backend() != "native":
        raise InputError(  # torch chose it as it was imported
            "The cudaMallocAsync allocator cannot share weights with vLLM. Remove `backend` from "
            "PYTORCH_CUDA_ALLOC_CONF and PYTORCH_ALLOC_CONF, or use `moerl train`."
        )
    ignored = harmful_variables()
    for name in ignored:
        del os.environ[name]
    os.environ.update(interface_variables(node_address(recipe)))  # the servers' end of a sync has the same
    if os.environ["RANK"] == "0":
        announce_ignored(ignored)


def _give_host_adam_threads(recipe: Recipe) -> None:
    """Share the cores among the ranks. torchrun leaves each one thread, on which offloaded Adam could take minutes."""
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    if recipe.offload.optimizer and ranks > 1 and os.environ.get("OMP_NUM_THREADS") == "1":
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))


def _watch(supervisor: Supervisor, done: threading.Event) -> None:
    try:
        supervisor.watch(done.is_set)
    except MoerlError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        supervisor.node.children.stop()
        os._exit(error.exit_status)  # the main thread may be inside a collective; torchrun stops the other ranks
