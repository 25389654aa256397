"""Planted faults that no CPU rank can show, and that the simulated H100 must."""

from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from simulated_h100 import device

from moerl.backend import attention, ops
from moerl.backend.attention import flash_forward
from moerl.batch import RankBatch
from moerl.training.supervised import supervised_update
from tests.support.marks import ON_SIMULATED_GPU
from tests.support.training import make_recipe, make_trainer, random_sequences, score_packed, whole_weights

pytestmark = ON_SIMULATED_GPU


@pytest.fixture(autouse=True)
def connected(ranks):
    ranks(1).run(lambda: None)


@pytest.fixture
def trainer(tiny_model):
    return make_trainer(tiny_model(), make_recipe(offload={"optimizer": True}), dtype=torch.bfloat16)


def update(trainer):
    supervised_update(trainer, random_sequences(), 1e-3, 1000)


def test_a_batch_left_on_the_host(trainer, monkeypatch):
    monkeypatch.setattr(RankBatch, "to", lambda self, _: self)
    with pytest.raises(RuntimeError, match="same device"):
        update(trainer)


def test_a_host_tensor_in_a_triton_kernel():
    with pytest.raises(RuntimeError, match="cannot be accessed from Triton"):
        ops.active.activate(torch.ones(2, 8, device="cuda"), torch.ones(2), "swiglu")


def test_a_host_tensor_in_a_collective():
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(RuntimeError, match="only CUDA tensors"):
        dist.all_to_all_single(torch.ones(1, device="cuda"), torch.ones(1))


def test_a_copy_is_unreadable_until_its_own_event_is_waited_for():
    first, event = torch.ones(2, device="cuda").to("cpu", non_blocking=True), torch.cuda.Event()
    event.record()
    second = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    assert first.isnan().all()
    event.synchronize()
    assert first.tolist() == [1, 1] and second.isnan().all()
    torch.cuda.synchronize()
    assert second.tolist() == [1, 1]


def test_a_round_trip_through_pinned_memory_needs_no_wait():
    on_host = torch.arange(4.0, device="cuda").to("cpu", non_blocking=True)
    assert on_host[2:].to("cuda", non_blocking=True).tolist() == [2, 3]


def test_host_adam_reading_a_gradient_early(trainer, monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda self: None)
    with suppress(RuntimeError):  # it also refills a buffer too soon
        update(trainer)
    assert any(span.master.isnan().any() for span in trainer.optimizer.spans)
    torch.cuda.synchronize()
    device.faults.clear()


def test_refilling_pinned_memory_while_it_is_being_sent():
    source = torch.ones(2, pin_memory=True)
    sent = source.to("cuda", non_blocking=True)
    source.zero_()
    torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match="overwritten before the copy had finished"):
        sent + 1


def _sum_before_and_after_waiting():
    values = torch.ones(1, device="cuda")
    work = dist.all_reduce(values, async_op=True)
    early = values.item()
    work.wait()
    return early, values.item()


def test_a_collectives_result_arrives_only_when_it_is_waited_for(ranks):
    assert ranks(2).run(_sum_before_and_after_waiting) == [(1, 2)] * 2


def test_computing_with_weights_whose_storage_was_freed(trainer, monkeypatch):
    trainer.offload(lambda: None)
    assert whole_weights(trainer)
    monkeypatch.setattr(trainer, "_onload", lambda: None)
    with pytest.raises(RuntimeError, match="storage"):
        score_packed(trainer, random_sequences())


def test_an_allocation_that_does_not_fit():
    torch.cuda.empty_cache()
    held = torch.empty(torch.cuda.mem_get_info()[0] * 3 // 5, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty_like(held)


def test_log_sums_in_the_wrong_layout(trainer, monkeypatch):
    forward = flash_forward
    monkeypatch.setattr(
        attention, "flash_forward", lambda *given: (lambda output, sums: (output, sums.T))(*forward(*given))
    )
    with pytest.raises(RuntimeError, match="log-sums"):
        update(trainer)


@pytest.mark.parametrize("operator", ["index_add", "scatter_add"])
def test_atomic_additions_differ_from_run_to_run_by_rounding_alone(operator):
    rows, tokens = torch.randn(60, 16, generator=torch.Generator().manual_seed(0)).bfloat16(), torch.arange(60) % 10
    index = tokens if operator == "index_add" else tokens[:, None].expand(60, 16)
    zeros = torch.zeros(10, 16, dtype=torch.bfloat16, device="cuda")
    first, second = (getattr(zeros, operator)(0, index.cuda(), rows.cuda()).cpu() for _ in range(2))
    assert not torch.equal(first, second)
    torch.testing.assert_close(first.double(), rows.double().view(6, 10, 16).sum(0), atol=0.06, rtol=0)
