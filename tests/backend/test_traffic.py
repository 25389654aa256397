"""What the trainer copies, pins, reserves and waits for, as the simulated H100 counts it."""

import gc

import pytest
import torch

from moerl.backend import optimizer, parallel
from moerl.backend.offload import pinned_empty
from moerl.backend.ops import plain
from moerl.backend.optimizer import AdamWork, HostAdam
from moerl.batch import divide_step, divide_update
from moerl.models.sources import open_model
from moerl.routing import RouterInputs
from moerl.runs.directory import Progress
from moerl.runtime.job import Layout
from moerl.training.step import Learner
from moerl.training.supervised import supervised_update
from tests.support.marks import ON_SIMULATED_GPU
from tests.support.models import LAYERS, assert_identical
from tests.support.training import (
    ALL_TERMS,
    grouped_sequences,
    make_recipe,
    make_trainer,
    random_sequences,
    whole_weights,
)

pytestmark = ON_SIMULATED_GPU
COPYING_NUMBERS = {
    *("moerl.backend.flash", "moerl.objectives.entropy"),
    *(f"moerl.training.{name}" for name in ("metrics", "step", "update")),
}


@pytest.fixture
def device(ranks):
    from simulated_h100 import device

    ranks(1).run(lambda: None)
    return device


def _bytes_by_memory(counter, memory):
    return sum(size for (_, kind), size in counter.items() if kind == memory)


@pytest.mark.parametrize("on_host", [False, True], ids=["adam-on-gpu", "adam-on-host"])
def test_later_steps_pin_nothing_new_and_copy_only_numbers_through_pageable_memory(device, tiny_model, on_host):
    recipe = make_recipe(tiny_model(), offload={"optimizer": on_host}, **ALL_TERMS)
    trainer = make_trainer(tiny_model(), recipe, dtype=torch.bfloat16)
    learner = Learner(trainer, recipe, trainer.weights.read_changing(open_model(tiny_model(), recipe)[1]))
    (shares,) = divide_step([grouped_sequences((30, 90)), grouped_sequences((50, 20))], 2, 1, 1000)
    for step in (1, 2):
        counts, already_pinned = device.count_afresh(), device.bytes_ever_pinned()
        learner.step(shares, Progress(step=step), [1e-3] * 2)
        trainer.offload(lambda: None)
        for _ in trainer.gather_weights():
            pass
    pageable = {line.partition(":")[0] for line, kind in counts.to_host + counts.to_gpu if kind == "pageable"}
    assert pageable <= COPYING_NUMBERS
    assert counts.pageable < 20_000 < _bytes_by_memory(counts.to_host, "pinned") / 20
    assert device.bytes_ever_pinned() == already_pinned


@pytest.mark.parametrize("optimizer_stays", [False, True])
def test_frozen_weights_leave_the_gpu_once(device, tiny_model, optimizer_stays):
    recipe = make_recipe(lora={"rank": 4})
    trainer = make_trainer(tiny_model(), recipe, dtype=torch.bfloat16, optimizer_stays=optimizer_stays)
    weights = {parameter.untyped_storage(): parameter.requires_grad for parameter in trainer.parameters.values()}
    frozen, trained = (
        sum(storage.nbytes() for storage in weights if weights[storage] == kind) for kind in (False, True)
    )
    state, copied = sum(tensor.nbytes for tensor in trainer.optimizer.on_device()), []
    for _ in range(3):
        supervised_update(trainer, random_sequences(), 1e-2, 1000)
        expected, counts = whole_weights(trainer), device.count_afresh()
        trainer.offload(lambda: None)
        copied.append(counts.to_host.total())
        assert_identical(whole_weights(trainer), expected)
        assert all(
            bool(tensor.untyped_storage().nbytes()) == optimizer_stays for tensor in trainer.optimizer.on_device()
        )
    changing = trained + state * (not optimizer_stays)
    assert copied == [frozen + changing, changing, changing] and min(frozen, trained, state) > 0


def test_host_adam_steps_a_piece_while_the_next_is_on_its_way(device, monkeypatch):
    monkeypatch.setattr(optimizer, "PIECE_ELEMENTS", 64)
    step, sizes, fetched = plain.AdamStep(3, 0.1, 0.9, 0.99, 1e-8, 0.1, 0.5), (150, 7, 128), []
    expected = [[torch.zeros(size).bfloat16(), *torch.rand(4, size)] for size in sizes]
    work = [AdamWork(a.cuda(), b.cuda(), *(tensor.clone() for tensor in rest), step) for a, b, *rest in expected]
    for work_item in expected:
        plain.adamw(*work_item, step)
    adamw, counts = plain.adamw, device.count_afresh()
    monkeypatch.setattr(plain, "adamw", lambda *given: (fetched.append(counts.to_host.total() // 4), adamw(*given)))
    HostAdam(max(sizes)).step(work)
    assert fetched == [128, 150, 157, 221, 285, 285] and not counts.pageable
    for actual, (values, _, *state) in zip(work, expected, strict=True):
        torch.testing.assert_close([actual.values.cpu(), *actual[2:5]], [values, *state])


def test_a_lasting_buffer_is_pinned_at_its_exact_size_until_it_is_dropped(device):
    before = device.bytes_ever_pinned()
    buffer = pinned_empty([3, 100_001], torch.bfloat16)
    assert buffer.is_pinned() and device.bytes_ever_pinned() - before == buffer.nbytes == 600_006
    address = buffer.data_ptr()
    del buffer
    assert torch.cuda.cudart().cudaHostUnregister(address) != torch.cuda.cudart().cudaError.success


def _waits_in_training(folder, expert_ranks, replay, sequences):
    from simulated_h100 import device

    trainer = make_trainer(folder, make_recipe(train={"recompute": True}), expert_ranks, torch.bfloat16)
    (batch,) = divide_update(sequences, 2, 1000)[parallel.rank()].micro_batches
    counts, router_inputs = device.count_afresh(), RouterInputs(batch.routes if replay else None)
    trainer.backward([batch.to(trainer.device)], [router_inputs], 1.0, lambda _, scores: scores.logprobs.sum())
    return counts.waits.total()


@pytest.mark.parametrize("sequences", [1, 6], ids=["filler", "full"])
@pytest.mark.parametrize(("expert_ranks", "replay", "waits"), [(1, False, 0), (2, True, 0), (2, False, LAYERS)])
def test_the_host_waits_only_for_the_all_to_all_sizes_that_replay_does_not_give(
    ranks, tiny_model, expert_ranks, replay, waits, sequences
):
    arguments = tiny_model(), expert_ranks, replay, random_sequences()[:sequences]
    assert ranks(2).run(_waits_in_training, *arguments) == [waits] * 2


def test_a_discarded_trainer_frees_its_gpu(device, tiny_model):
    def held():
        for _ in range(3):
            gc.collect()
        return torch.cuda.memory_allocated()

    parallel.set_layout(Layout())
    before = held()
    trainer = make_trainer(tiny_model(), make_recipe(lora={"rank": 4}), dtype=torch.bfloat16)
    supervised_update(trainer, random_sequences(), 1e-3, 1000)
    assert held() > before
    del trainer
    assert held() == before
