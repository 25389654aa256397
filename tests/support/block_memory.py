"""Measuring one block's activations, on a CPU or on a hollow simulated H100.

python -m tests.support.block_memory RANKS FOLDER...   # on simulated H100s, under TP and EP of RANKS; prints JSON
"""

import json
import os
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    import simulated_h100

    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES=",".join(map(str, range(int(sys.argv[1])))))
    simulated_h100.Simulation(int(sys.argv[1]), hollow=True).install()

import numpy as np
import torch

from moerl.backend import parallel
from moerl.backend.packed import Packed
from moerl.backend.trainer import Trainer
from moerl.batch import TokenSequence, divide_update
from moerl.models.spec import ModelSpec
from moerl.planning.memory import RankMemory
from moerl.routing import RouterInputs
from moerl.runtime.job import Layout, Placement
from tests.support.memory import TensorMemory
from tests.support.training import make_recipe

_RESPONSES = 4


def planned_over_measured(folder, layout, prompt, response, **sections):
    """For each distinct block, the plan's bytes over the real ones: those saved, and the most at any time.

    The micro-batch is one group with a shared prompt, whose tokens go to all experts alike.
    """
    parallel.set_layout(layout)
    spec, recipe, device = ModelSpec.read(folder), make_recipe(folder, **sections), parallel.device()
    arch, name = spec.arch, "bfloat16" if device.type == "cuda" else "float32"
    value = torch.full((), 0.01, dtype=getattr(torch, name), device=device)
    trainer = Trainer(spec, lambda entry, rows: value.expand(entry.shape)[rows], recipe, value.dtype)
    ranked = np.random.default_rng(0).random((prompt + response - 1, arch.moe_layers, arch.experts)).argsort(-1)
    routes = ranked[..., : arch.top_k].astype(np.int16)
    sequence = TokenSequence([1] * prompt, [2] * response, 1.0, np.zeros(response, "f"), routes, group=0)
    (batch,) = divide_update([sequence] * _RESPONSES, 1, 2**20, share_prompts=True)[0].to(device).micro_batches
    packed = Packed.describe(batch, arch, trainer._rope, value.dtype, RouterInputs(batch.routes))
    placement = Placement(device=device.type, dtype=name, sampler_dtype=name, layout=layout, sampler_shares_device=True)
    plan, ratios = RankMemory(spec, recipe, placement, 0, len(batch.tokens), _RESPONSES), {}
    for block in dict.fromkeys(arch.blocks):
        number = arch.blocks.index(block)
        with trainer._ddp.no_sync():
            saved, peak = _measure(trainer, trainer.model.decoder.layers[number], packed)
        planned = plan.block(number)
        ratios[f"{type(block).__name__} {number}"] = planned.saved / saved, sum(planned) / peak
    return ratios


def _measure(trainer, layer, packed):
    """The bytes that `layer` saves, with its output in its input's place, and the most with their gradients."""
    from megatron.core.parallel_state import get_global_memory_buffer  # only after moerl.backend has prepared for it

    shape = len(packed.tokens) // parallel.layout().tensor, 1, trainer.spec.arch.hidden
    hidden = torch.ones(shape, dtype=trainer.dtype, device=trainer.device, requires_grad=True)
    # All blocks share this buffer.
    gathered = get_global_memory_buffer().get_tensor((len(packed.tokens), shape[2]), trainer.dtype, "mpu")
    if hidden.is_cuda:  # its allocator also sees the kernels' own scratch
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        output = layer(hidden, packed_seq_params=packed)
        saved = torch.cuda.memory_allocated() - before
        output.backward(torch.ones_like(output))
        return saved, torch.cuda.max_memory_allocated() - before
    weights = list(trainer.parameters.values())
    gradients = [values.main_grad for values in weights if values.requires_grad]
    with TensorMemory([hidden, gathered, *weights, *gradients, *vars(packed.trace).values()]) as memory:
        output = layer(hidden, packed_seq_params=packed)
        if parallel.layout().ranks > 1:
            time.sleep(0.2)  # gloo's threads keep a finished collective's tensors until they next get a core
        saved = memory.held
        output.backward(torch.ones_like(output))
    return saved, memory.peak


def _run_simulated_rank(rank, ranks, folders):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    parallel.connect(folders[0] / f"store-{ranks}")
    ratios = {folder.name: planned_over_measured(folder, Layout(ranks, ranks, ranks), 1024, 2048) for folder in folders}
    if rank == 0:
        print(json.dumps(ratios), flush=True)
    parallel.barrier()


if __name__ == "__main__":
    from simulated_h100.device import allow_forks

    allow_forks()
    count, paths = int(sys.argv[1]), [Path(path) for path in sys.argv[2:]]
    torch.multiprocessing.start_processes(_run_simulated_rank, (count, paths), count, start_method="fork")
