"""Checkpoints are written from where the state is, while the trainer is in use, and without a second copy of it."""

import ctypes
import gc
import math
import re
import shutil
import threading
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from moerl.backend import checkpoints, chunks, parallel
from moerl.errors import InputError
from moerl.runtime.job import Layout
from moerl.training.supervised import supervised_update
from tests.support.models import assert_identical, edit_config
from tests.support.ranks import Pool
from tests.support.training import make_recipe, make_trainer, random_sequences, score_packed, whole_state

_M_MMAP_THRESHOLD = -3


def test_the_chunks_of_any_run_hold_each_of_its_elements_once_and_in_its_place(monkeypatch):
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = tuple(rng.integers(1, 6, rng.integers(1, 4)).tolist())
        offsets = tuple(rng.integers(0, 3, len(shape)).tolist())
        whole = torch.arange(8 ** len(shape), dtype=torch.float32).view([8] * len(shape))
        start, stop = sorted(rng.integers(0, math.prod(shape) + 1, 2).tolist())
        run = _box(whole, offsets, shape).flatten()[start:stop].contiguous()
        monkeypatch.setattr(chunks, "CHECKPOINT_BUCKET_BYTES", 4 * int(rng.integers(1, 40)))
        described = list(chunks.chunks_of_run("key", whole.shape, offsets, shape, start, run))
        buckets = [bucket for chunk in described for bucket in chunks._buckets(chunk)]
        assert len(described) < 2 * len(shape) and all(
            each.values.nbytes <= chunks.CHECKPOINT_BUCKET_BYTES for each in buckets
        )
        for parts in (described, buckets):
            assert all(part.values.equal(_box(whole, part.offsets, part.values.shape)) for part in parts)
            assert [value for part in parts for value in part.values.flatten().tolist()] == run.tolist()


def _box(whole, offsets, shape):
    return whole[tuple(slice(offset, offset + size) for offset, size in zip(offsets, shape, strict=True))]


def _updated(folder, layout, on_host=False, **options):
    recipe = make_recipe(offload={"optimizer": on_host}, router={"bias_update": 0.1})
    trainer = make_trainer(folder, recipe, layout, torch.bfloat16, **options)
    supervised_update(trainer, random_sequences(), 1e-2, 64)
    return trainer


def _restored(folder, checkpoint, layout):
    trainer = make_trainer(folder, make_recipe(router={"bias_update": 0.1}), layout, torch.bfloat16)
    parallel.barrier()
    trainer.load(checkpoint)
    return whole_state(trainer)


_CHANGES = {
    "update": lambda trainer: supervised_update(trainer, random_sequences(seed=1), 1e-2, 64),
    "reset": lambda trainer: trainer.optimizer.reset(),
    "biases": lambda trainer: trainer.move_selection_biases(torch.ones(2, 8)),
    "offload": lambda trainer: trainer.offload(before_onload=lambda: None),
}


def _change_while_saving(folder, checkpoint, layout, change):
    """The disk is so slow that nothing is written until the trainer waits for it, or else has changed."""
    trainer, is_needed, save = _updated(folder, layout), threading.Event(), checkpoints.save
    saved, wait = whole_state(trainer), trainer.optimizer.wait_for_checkpoint
    with mock.patch.object(checkpoints, "save", lambda *arguments: is_needed.wait() and save(*arguments)):
        writing = trainer.begin_checkpoint(checkpoint)
        trainer.optimizer.wait_for_checkpoint = lambda: (is_needed.set(), wait())
        score_packed(trainer, random_sequences())
        list(trainer.gather_weights())
        assert not is_needed.is_set(), "scoring and syncing go on meanwhile"
        _CHANGES[change](trainer)
        is_needed.set()
        writing.result()
    return saved, _restored(folder, checkpoint, layout)


@pytest.mark.parametrize(
    ("layout", "change"),
    [
        *((Layout(), change) for change in ("reset", "biases", "offload")),
        pytest.param(Layout(), "update", marks=pytest.mark.gpu),
        (Layout(2, 2), "update"),
    ],
    ids=str,
)
def test_what_changes_the_state_waits_for_its_checkpoint(ranks, tiny_model, tmp_path, layout, change):
    saved, restored = ranks(layout.ranks).run(_change_while_saving, tiny_model("glm"), tmp_path, layout, change)[0]
    assert_identical(restored, saved)


def _save_offloaded(folder, checkpoint, on_host, optimizer_stays):
    trainer = _updated(folder, Layout(), on_host, optimizer_stays=optimizer_stays)
    saved = whole_state(trainer)
    trainer.offload(before_onload=lambda: pytest.fail("the sampler was asked for the GPU"))
    with mock.patch.object(chunks, "CHECKPOINT_BUCKET_BYTES", 2**14):
        trainer.begin_checkpoint(checkpoint).result()
    return saved, _restored(folder, checkpoint, Layout())


@pytest.mark.parametrize(
    ("on_host", "optimizer_stays"), [(False, False), (True, False), pytest.param(False, True, marks=pytest.mark.gpu)]
)
def test_an_offloaded_trainer_is_saved_without_coming_back(ranks, tiny_model, tmp_path, on_host, optimizer_stays):
    ((saved, restored),) = ranks(1).run(_save_offloaded, tiny_model("glm"), tmp_path, on_host, optimizer_stays)
    assert_identical(restored, saved)


def _read_with_megatron(folder, checkpoint):
    from megatron.core import dist_checkpointing

    trainer = _updated(folder, Layout(2, 1))
    with mock.patch.object(chunks, "CHECKPOINT_BUCKET_BYTES", 2**14):
        trainer.begin_checkpoint(checkpoint).result()
    parallel.barrier()
    stored = dist_checkpointing.load_plain_tensors(str(checkpoint))
    kinds = {"weight": "", "master": "optimizer.state.param.", "first": "optimizer.state.exp_avg."}
    kinds["second"] = "optimizer.state.exp_avg_sq."
    found = {
        f"{kind} {name}": tensor
        for kind, prefix in kinds.items()
        for entry in trainer.spec.weights
        if prefix + entry.name in stored
        for name, tensor in entry.in_memory.split(stored[prefix + entry.name]).items()
    }
    return found, whole_state(trainer), stored["optimizer"]


def test_megatron_itself_reads_what_ranks_wrote_in_buckets(ranks, tiny_model, tmp_path):
    found, held, common = ranks(2).run(_read_with_megatron, tiny_model("glm"), tmp_path)[0]
    assert_identical(found, held)
    assert common == {"updates": 1}


def test_another_models_checkpoint_is_refused(ranks, tiny_model, tmp_path):
    ranks(1).run(lambda: make_trainer(tiny_model("granite")).begin_checkpoint(tmp_path).result())
    with pytest.raises(InputError, match=r"has no \S+word_embeddings.weight of shape"):
        ranks(1).run(lambda: make_trainer(tiny_model()).load(tmp_path))


def _status(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _growth(work):
    """How far resident memory rises while `work` runs."""
    gc.collect()  # an earlier trainer that went meanwhile would hide the rise
    before = _status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return _status("VmHWM") - before


def _peaks(small, folder, checkpoint, bucket):
    # Or freed tensors stay resident, and hide new ones.
    assert ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)
    chunks.CHECKPOINT_BUCKET_BYTES, recipe = bucket, make_recipe(model={"init": "random"})
    for model in (small, folder):  # the first brings in what is imported on first use
        path, trainer = checkpoint / model.name, make_trainer(model, recipe, Layout(2, 2), torch.bfloat16)
        saving = _growth(lambda: trainer.begin_checkpoint(path).result())  # noqa: B023
        del trainer
        trainer = make_trainer(model, recipe, Layout(2, 1, tensor=2), torch.bfloat16)
        loading = _growth(lambda: trainer.load(path))  # noqa: B023
    return {"saving": saving, "loading": loading}, sum(tensor.nbytes for tensor in trainer.optimizer.on_device())


@pytest.mark.parametrize(
    ("sizes", "bucket"),
    [
        pytest.param({"hidden_size": 512, "moe_intermediate_size": 512}, 2**22, id="small"),
        pytest.param({"hidden_size": 1024, "moe_intermediate_size": 1024}, 2**24, id="large", marks=pytest.mark.slow),
    ],
)
@pytest.mark.integration
def test_no_rank_holds_more_than_two_buckets_to_save_or_to_load_into_another_layout(
    tiny_model, tmp_path, sizes, bucket
):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    edit_config(folder, **sizes)
    with closing(Pool(2, tmp_path / "store")) as ranks:
        by_rank = ranks.run(_peaks, tiny_model(), folder, tmp_path / "checkpoints", bucket)
    shutil.rmtree(tmp_path)
    for peaks, adam in by_rank:
        print({name: f"{peak / 2**20:.1f} MiB" for name, peak in (peaks | {"Adam's state": adam}).items()})
        # Torch's reader lets go of one bucket only once it has the next. The rest is for the checkpoint's index.
        assert peaks["saving"] < bucket and peaks["loading"] < 2 * bucket + 2**20 < adam / 8
