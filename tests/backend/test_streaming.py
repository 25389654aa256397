"""Resident memory while a model of over 1 GB is loaded, exported and synced."""

import ctypes
import re
import shutil
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch

from moerl.backend import parallel
from moerl.models import hf_folder
from moerl.models.spec import ModelSpec
from moerl.models.weight_map import in_chunks
from moerl.runs.directory import Progress, RunDirectory
from moerl.runtime.job import Layout
from moerl.training.checkpointing import export_model
from tests.support.models import edit_config
from tests.support.ranks import Pool
from tests.support.servers import StandIn, client
from tests.support.training import make_recipe, make_trainer

CHUNK = 64 * 2**20
_M_MMAP_THRESHOLD = -3


def _status(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _peaks(small, folder, run, lora):
    """Above what the process held before, less this rank's own shard."""
    # Or freed tensors stay resident, and are counted. A forked rank would not see an environment variable.
    assert ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)
    hf_folder.write_weights = partial(hf_folder.write_weights, shard_bytes=CHUNK)
    make_trainer(small, make_recipe(lora=lora), Layout(2, 2))  # what is imported or compiled on first use
    before, peaks = _status("VmRSS"), {}

    @contextmanager
    def measuring(name):
        Path("/proc/self/clear_refs").write_text("5")
        yield
        peaks[name] = _status("VmHWM") - before

    with measuring("load"):
        trainer = make_trainer(folder, make_recipe(lora=lora), Layout(2, 2))
    with measuring("export"):
        export_model(trainer, run, Progress(), run.model)
    with StandIn() as stand_in, measuring("sync"):
        chunks = in_chunks((entry.for_vllm.split(whole) for entry, whole in trainer.gather_weights()), CHUNK)
        if parallel.rank() == 0:
            client([stand_in.server], trainer.spec, make_recipe(), run.path).load_weights(chunks, 0)
        list(chunks)
    held = [*trainer.parameters.values(), *trainer.optimizer.on_device()]
    held += [span.parameter.main_grad for span in trainer.optimizer.spans]
    shard = sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in held})
    return {name: peak - shard for name, peak in peaks.items()}


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"rank": 8}], ids=["full", "lora"])
def test_no_rank_holds_more_than_its_shard_and_two_chunks(tiny_model, tmp_path, lora):
    folder, run = shutil.copytree(tiny_model(), tmp_path / "model"), RunDirectory(tmp_path)
    edit_config(folder, hidden_size=512, num_hidden_layers=48, moe_intermediate_size=512)
    (folder / "model.safetensors").unlink()
    hf_folder.write_weights(
        folder, ({n: torch.ones(shape)} for n, shape in ModelSpec.read(folder).stored_shapes().items())
    )
    assert ModelSpec.read(folder).parameters * 4 > 1e9
    run.manifest.write_text('{"format_version": 1}')
    with closing(Pool(2, tmp_path / "store")) as ranks:
        by_rank = ranks.run(_peaks, tiny_model(), folder, run, lora)
    print([{name: f"{peak / CHUNK:.2f} chunks" for name, peak in peaks.items()} for peaks in by_rank])
    shutil.rmtree(tmp_path)
    assert all(peak < 2 * CHUNK for peaks in by_rank for peak in peaks.values()), by_rank
