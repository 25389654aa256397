"""Measures the host memory that rollouts take in the collector and the ranks together, beside the plan's estimate.

    python tools/rollout_memory.py [--prompts 24 64] [--ranks 2] [--context 1] [--max-new-tokens 2048]

The real collector and real ranks take two steps, at the shape of Qwen3-30B-A3B's routes and with every response at its
full length. The server and the model's layers are stand-ins. The figure is the growth of the sum of those processes'
resident memory, at its peak. It includes the work space of one micro-batch, which the plan counts elsewhere, so compare
what each further token takes. That is what decides a large batch's memory. The work space is kept out of the ranks'
heaps, as it is with GPUs.
"""

import argparse
import ctypes
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.synchronize import Barrier
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from made_up_server import EXPERTS, LAYERS, describe_job, save_model, serving

from moerl.backend import parallel
from moerl.backend.trainer import Scores
from moerl.batch import MicroBatch
from moerl.collector.__main__ import serve
from moerl.inference.vllm_http import Server
from moerl.models.spec import ModelSpec
from moerl.planning import rollouts
from moerl.routing import RouterTrace
from moerl.runs.directory import Progress
from moerl.runtime.background import on_loop
from moerl.runtime.job import Job, Layout
from moerl.training.rollout_client import RolloutClient
from moerl.training.step import Learner

_STEPS, _GROUP_SIZE = 2, 8
_M_MMAP_THRESHOLD = -3


class _AgreeingTrainer:
    """A trainer without layers, whose log-probs and routes are the sampler's."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.device, self.optimizer = spec, parallel.device(), SimpleNamespace(step=lambda *_: 0.0)

    def score(self, batches: list[MicroBatch], _inputs: Any, _temperature: float, keep: Callable[..., Any]) -> Any:
        return [keep(index, _scores(batch)) for index, batch in enumerate(batches)]

    backward = score


def _scores(batch: MicroBatch) -> Scores:
    logprobs = torch.zeros(0) if batch.sampler_logprobs is None else batch.sampler_logprobs.clone()
    routes = torch.zeros(1, LAYERS, 1) if batch.routes is None else batch.routes
    margins = torch.ones(len(routes), LAYERS)
    routers = RouterTrace(margins[..., None].expand(-1, -1, EXPERTS), routes.short(), margins, margins)
    return Scores(logprobs, -logprobs, logprobs[:, None], routers, logprobs[:, None][:, :0], None)


def _run_rank(job: Job, rank: int, url: str, ready: Barrier) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(job.placement.layout.ranks))
    torch.set_num_threads(1)
    # A micro-batch's work space would be on the GPU. Here it would leave holes in the heap, so it gets its own pages.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)
    parallel.connect(job.scratch / "store")
    parallel.set_layout(job.placement.layout)
    trainer: Any = _AgreeingTrainer(ModelSpec.read(job.model_folder))
    client, learner, progress = RolloutClient(job, trainer), Learner(trainer, job.recipe), Progress()
    ready.wait()
    for _ in range(_STEPS):
        on_loop(Server("vllm", url, job.secret).post("/version", {"version": progress.step})).result()
        batch = client.collect(progress)
        progress = learner.step(batch.rank_batches, batch.progress, [0.0] * len(batch.rank_batches)).progress
        del batch  # as the RL loop does
    parallel.disconnect()


def measure(job: Job, url: str) -> int:
    """The peak growth, in bytes."""
    context, ranks = multiprocessing.get_context("fork"), job.placement.layout.ranks
    ready = context.Barrier(ranks + 1)
    children = [context.Process(target=serve, args=[job], daemon=True)]
    children += [context.Process(target=_run_rank, args=[job, rank, url, ready], daemon=True) for rank in range(ranks)]
    for child in children:
        child.start()
    processes = [psutil.Process(child.pid) for child in children]

    def resident() -> int:
        return sum(process.memory_info().rss for process in processes)

    ready.wait(timeout=600)
    before = peak = resident()
    while not any(child.exitcode for child in children) and any(child.is_alive() for child in children):
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, resident())
        time.sleep(0.01)
    if any(child.exitcode for child in children):
        raise SystemExit("A process failed, with the error above.")
    return peak - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=int, nargs=2, default=[24, 64], help=f"with {_GROUP_SIZE} responses each")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--context", type=int, default=1)
    parser.add_argument("--max-new-tokens", type=int, default=2048)
    arguments, sizes = parser.parse_args(), []
    layout = Layout(arguments.ranks, math.gcd(arguments.ranks, EXPERTS), context=arguments.context)
    rollout = {"group_size": _GROUP_SIZE, "max_new_tokens": arguments.max_new_tokens}
    train = {"max_tokens_per_microbatch": arguments.max_new_tokens + 1024}
    with serving(spread=0) as url, tempfile.TemporaryDirectory() as name:
        model = save_model(Path(name) / "model")
        for prompts in arguments.prompts:
            folder, sequences = Path(tempfile.mkdtemp(dir=name)), prompts * _GROUP_SIZE
            job = describe_job(folder, model, url, layout, rollout=rollout | {"prompts_per_step": prompts}, train=train)
            planned = rollouts.host_bytes(
                job.recipe, ModelSpec.read(model).arch, job.placement, sequences, job.max_length
            )
            tokens, measured = sequences * job.max_length, measure(job, url)
            print(f"{tokens:,} tokens: {measured / 2**20:,.0f} MiB, planned {planned / 2**20:,.0f}", flush=True)
            sizes.append((tokens, measured, planned))
    tokens, measured, planned = (large - small for small, large in zip(*sizes, strict=True))
    print(f"Each further token: {measured / tokens:,.0f} bytes, planned {planned / tokens:,.0f}")


if __name__ == "__main__":
    main()
