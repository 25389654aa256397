import pytest
import torch

from moerl.runtime.job import Layout
from moerl.training.supervised import supervised_update
from tests.support.memory import TensorMemory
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


def _trained_on(folder, checkpoints, layout, dtype, on_host, updates_meanwhile):
    recipes = [make_recipe(optimizer=_ADAM, offload={"optimizer": on_host})] * 2
    for trainer in updates_through_checkpoints(folder, checkpoints, recipes, layout, dtype):
        weights = whole_weights(trainer)
        for _ in range(updates_meanwhile):
            supervised_update(trainer, random_sequences(seed=9), 1e-2, 64)
            whole_weights(trainer)
    return weights


@pytest.mark.parametrize(
    ("layout", "dtype", "on_host"),
    [
        (Layout(), torch.float32, False),
        pytest.param(Layout(), torch.bfloat16, True, marks=pytest.mark.gpu),
        (Layout(2, 2), torch.float32, True),
    ],
    ids=str,
)
def test_updates_between_staging_and_writing_do_not_reach_a_checkpoint(
    ranks, tiny_model, tmp_path, layout, dtype, on_host
):
    busy, idle = (
        ranks(layout.ranks).run(_trained_on, tiny_model(), tmp_path / str(updates), layout, dtype, on_host, updates)[0]
        for updates in (1, 0)
    )
    assert_same_weights(busy, idle)


def _allocated_by_writing(folder, checkpoint):
    write = make_trainer(folder).stage_checkpoint(checkpoint)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        write()
    return sum(max(0, event.self_cpu_memory_usage) for event in profile.events() if event.name != "[memory]")


def test_writing_a_checkpoint_makes_no_second_copy_of_it(ranks, tiny_model, tmp_path):
    (allocated,) = ranks(1).run(_allocated_by_writing, tiny_model(), tmp_path)
    assert allocated < 0.1 * sum(path.stat().st_size for path in tmp_path.glob("*.distcp"))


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


def _save_frozen_experts(folder, checkpoint, leaves):
    recipe = make_recipe(optimizer=_ADAM, model={"freeze": ["*.experts.*"]})
    trainer = make_trainer(folder, recipe)
    supervised_update(trainer, random_sequences(), 1e-2, 64)
    staged = whole_weights(trainer)
    checkpoint.mkdir()
    with TensorMemory(ignored=trainer.parameters.values()) as memory:
        write = trainer.stage_checkpoint(checkpoint, may_offload=leaves)
    held = memory.held
    supervised_update(trainer, random_sequences(seed=1), 1e-2, 64)
    if leaves:
        trainer.offload(before_onload=lambda: None)
    write()
    loaded = make_trainer(folder, recipe)
    for values in loaded.parameters.values():
        values.data.zero_()
    loaded.load(checkpoint)
    assert_identical(whole_weights(loaded), staged)
    return held, sum(values.nbytes for name, values in staged.items() if ".experts." in name)


def test_a_cpu_rank_copies_frozen_weights_for_a_checkpoint_only_if_it_may_free_them(ranks, tiny_model, tmp_path):
    (leaving, frozen), (staying, _) = (
        ranks(1).run(_save_frozen_experts, tiny_model(), tmp_path / str(leaves), leaves)[0] for leaves in (True, False)
    )
    assert leaving - staying == frozen > 0
