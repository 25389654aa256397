import pytest
import torch

from moerl.runtime.job import Layout
from moerl.training.supervised import supervised_update
from tests.support.models import assert_identical
from tests.support.oracle import assert_close_by_tensor
from tests.support.training import (
    make_recipe,
    make_trainer,
    random_sequences,
    updates_through_checkpoints,
    whole_weights,
)

_ADAM = {"eps": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.5}


def assert_same_weights(actual, expected):
    """A GPU's atomic adds make no two runs alike."""
    if torch.cuda.is_available():
        assert_close_by_tensor(actual, {name: tensor.float() for name, tensor in expected.items()}, 0.02)
    else:
        assert_identical(actual, expected)


def _three_updates(folder, checkpoint, layout, dtype, offloads):
    recipes = [make_recipe(optimizer=_ADAM, offload={"optimizer": on_host}) for on_host in offloads]
    for trainer, on_host in zip(
        updates_through_checkpoints(folder, checkpoint, recipes, layout, dtype), offloads, strict=True
    ):
        for span in trainer.optimizer.spans if on_host else ():
            assert {tensor.device.type for tensor in (span.master, *span.state.values())} == {"cpu"}
            assert span.master.untyped_storage() is not span.parameter.untyped_storage()
    return whole_weights(trainer)


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [pytest.param(Layout(), torch.bfloat16, marks=pytest.mark.gpu), (Layout(2, 2), torch.float32)],
    ids=str,
)
def test_offloaded_and_plain_optimizers_give_the_same_weights(ranks, tiny_model, tmp_path, layout, dtype):
    plain, offloaded = (
        ranks(layout.ranks).run(_three_updates, tiny_model(), tmp_path / name, layout, dtype, offloads)[0]
        for name, offloads in (("plain", [False] * 3), ("offloaded", [True, False, True]))
    )
    assert_same_weights(offloaded, plain)


def _train(folder, layout, lora, leaves):
    trainer, returns = make_trainer(folder, make_recipe(optimizer=_ADAM, lora=lora), layout, torch.bfloat16), []
    for seed in range(2):
        supervised_update(trainer, random_sequences(seed=seed), 1e-2, 64)
        if leaves:
            trainer.offload(before_onload=lambda: returns.append(_bytes_held(trainer)))
            assert _bytes_held(trainer) == 0
    assert returns == [0] * leaves, "the GPU is asked for while it is still free"
    return whole_weights(trainer)


def _bytes_held(trainer):
    tensors = [*trainer.parameters.values(), *trainer.optimizer.on_device()]
    tensors += [span.parameter.main_grad for span in trainer.optimizer.spans]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@pytest.mark.parametrize("lora", [{}, {"rank": 4}], ids=["full", "lora"])
@pytest.mark.parametrize("layout", [pytest.param(Layout(), marks=pytest.mark.gpu), Layout(2, 2)], ids=str)
def test_a_trainer_off_its_gpu_holds_nothing_there_sends_its_weights_and_trains_on(ranks, tiny_model, layout, lora):
    moved, stayed = (ranks(layout.ranks).run(_train, tiny_model(), layout, lora, leaves)[0] for leaves in (True, False))
    assert_same_weights(moved, stayed)
