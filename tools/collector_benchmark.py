"""Measures the collector's CPU time and memory for each sampled token, at the shape of Qwen3-30B-A3B's routes.

    python tools/collector_benchmark.py [--prompts 16 160] [--group-size 8] [--max-new-tokens 6144] [--repeats 5]

The real collector takes replies in vLLM's format from a stand-in server, over HTTP. It checks and decodes them, has
them graded, writes the rollouts, packs the batch for eight expert-parallel ranks, and sends it. Each size runs in a
fresh process, and the figures are that process's: its CPU time, and the growth of its peak resident memory. The
server, the reward's worker and the receiver are other processes. The sizes take turns, and each figure is the median
of its runs, because the cost of fresh memory varies much in a virtual machine.
"""

import argparse
import gc
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

from made_up_server import describe_job, save_model, serving

from moerl.collector import wire
from moerl.collector.service import CollectorService
from moerl.inference.vllm_engine import VllmEngine
from moerl.models.spec import ModelSpec
from moerl.runs.directory import Progress
from moerl.runtime.job import Job, Layout


def resident_bytes(field: str) -> int:
    """This process's VmRSS, or its peak, VmHWM."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def measure(job: Job, receiver: Connection) -> tuple[int, float, float, int]:
    """One step's sampled tokens, its CPU-seconds, those of them in the kernel, and its peak bytes."""
    with closing(CollectorService(job, VllmEngine.of(job, ModelSpec.read(job.model_folder)))) as service:
        service.answer(("probe", (1, 8)))  # whatever is done only once would flatter the larger batch
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start, system = resident_bytes("VmRSS"), time.process_time(), os.times().system
        replies = service.answer(("collect", Progress()))
        for reply in replies:
            wire.send(receiver, reply)
        seconds, peak = time.process_time() - start, resident_bytes("VmHWM") - before
        system = os.times().system - system
    if isinstance(replies[0], Exception):
        raise replies[0]
    return sum(update.totals.response_tokens for update in replies[0].rank_batches), seconds, system, peak


def _discard(connection: Connection) -> None:
    while os.read(connection.fileno(), 2**20):
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=int, nargs="+", default=[16, 160])
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=6144, help="lengths go from a quarter of this up to it")
    parser.add_argument("--repeats", type=int, default=5)
    arguments, context = parser.parse_args(), multiprocessing.get_context("spawn")
    rollout = {"group_size": arguments.group_size, "max_new_tokens": arguments.max_new_tokens}
    train = {"max_tokens_per_microbatch": arguments.max_new_tokens + 1024}
    sender, receiver = context.Pipe()
    multiprocessing.get_context("fork").Process(target=_discard, args=[receiver], daemon=True).start()
    with (
        serving(spread=0.75) as url,
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh,
    ):
        folder, runs = Path(name), {prompts: list[tuple[int, float, float, int]]() for prompts in arguments.prompts}
        model = save_model(folder / "model")
        for prompts in arguments.prompts * arguments.repeats:
            sections = {"rollout": rollout | {"prompts_per_step": prompts}, "train": train}
            job = describe_job(folder, model, url, Layout(ranks=8, expert=8), **sections)
            runs[prompts].append(fresh.submit(measure, job, sender).result())
    first = None
    for measured in runs.values():
        tokens, seconds, system, peak = map(median, zip(*measured, strict=True))
        rates = sorted(count / spent for count, spent, *_ in measured)
        line = f"{tokens:,.0f} tokens: {tokens / seconds:,.0f} a CPU-second ({rates[0]:,.0f} to {rates[-1]:,.0f})"
        line += f", {system / seconds:.0%} of it in the kernel, {peak / tokens:,.0f} bytes each"
        if first:
            line += f"; {tokens / first[0]:.1f} times the tokens took {seconds / first[1]:.1f} times as long"
        first = first or (tokens, seconds)
        print(line)


if __name__ == "__main__":
    main()
