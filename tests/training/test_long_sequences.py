"""What makes long sequences fit changes no gradient: context parallelism, recompute, offloaded inputs and tiles."""

from unittest import mock

import pytest
import torch

from moerl.backend.moe.experts import GroupedExperts
from moerl.batch import divide_update
from moerl.models.blocks import feed_forward
from moerl.models.spec import ModelSpec
from moerl.runtime.job import Layout
from moerl.training.supervised import supervised_update
from tests.support.gradients import actual_gradients, expected_gradients
from tests.support.layouts import CP, CP_DP, CP_EP, CP_PP, CP_TP, PP
from tests.support.marks import slow
from tests.support.oracle import assert_close_by_tensor
from tests.support.training import grouped_sequences, make_recipe, make_trainer, raw_gradients

SEQUENCES = grouped_sequences((1, 70, 7), (1, 1), (4, 2, 9))
TILE = 24
SAVINGS = {
    "half": {"recomputed": 0.5},
    "all": {"recomputed": 1.0},
    "offloaded": {"recomputed": 1.0, "offloads_activations": True},
}


def _in_tiles(function, *args, **kwargs):
    with mock.patch.object(feed_forward, "EXPERT_TILE", TILE):
        return function(*args, **kwargs)


@pytest.mark.parametrize(
    ("variant", "layout", "share_prompts"),
    [
        *((variant, layout, True) for variant in ("qwen", "qwen35") for layout in (CP, CP_EP)),
        *(slow(variant, CP_EP, False) for variant in ("qwen", "qwen35")),
        *((variant, CP, True) for variant in ("glm-flash", "gpt-oss", "nemotron", "olmoe")),
        slow("qwen35", CP_DP, True),
        ("gpt-oss", CP_TP, True),
        slow("nemotron", Layout(4, 4, context=4), True),
        *(slow(variant, layout, True) for variant in ("qwen", "granite-hybrid") for layout in (CP_TP, CP_PP)),
    ],
    ids=str,
)
def test_context_ranks_give_transformers_gradients(ranks, tiny_model, variant, layout, share_prompts):
    folder, shares = tiny_model(variant), divide_update(SEQUENCES, layout.data, 96, share_prompts)
    options = {"train": {"recompute": share_prompts, "share_prompts": share_prompts}}
    actual = ranks(layout.ranks).run(actual_gradients, folder, shares, layout, **options)[0]
    assert_close_by_tensor(actual, expected_gradients(folder, SEQUENCES), 1e-4)


@pytest.mark.parametrize(
    ("variant", "layout", "saving"),
    [
        *((variant, Layout(), saving) for variant in ("qwen", "qwen35") for saving in SAVINGS),
        ("gpt-oss", Layout(), "offloaded"),
        ("nemotron-latent", Layout(), "offloaded"),
        ("qwen", PP, "offloaded"),
        slow("qwen35", CP, "offloaded"),
    ],
    ids=str,
)
def test_recomputed_and_tiled_blocks_give_transformers_gradients(ranks, tiny_model, variant, layout, saving):
    folder, shares = tiny_model(variant), divide_update(SEQUENCES, 1, 80, share_prompts=True)
    assert len(shares[0].micro_batches) > 1 and max(len(batch.tokens) for batch in shares[0].micro_batches) > 3 * TILE
    actual = ranks(layout.ranks).run(_in_tiles, actual_gradients, folder, shares, layout, choices=SAVINGS[saving])[0]
    assert_close_by_tensor(actual, expected_gradients(folder, SEQUENCES), 1e-4)


def _adapter_gradients(folder, layout, **choices):
    """After one update, so that no factor is zero."""
    trainer = make_trainer(folder, make_recipe(lora={"rank": 4}, optimizer={"eps": 1e-4}), layout, **choices)
    for rate in (0.05, 0.0):
        supervised_update(trainer, SEQUENCES, rate, 96)
    return raw_gradients(trainer)


@pytest.mark.parametrize("variant", ["qwen", slow("qwen35")])
def test_neither_changes_an_adapters_gradient(ranks, tiny_model, variant):
    (expected,) = ranks(1).run(_adapter_gradients, tiny_model(variant), Layout())
    for layout in (Layout(), CP_EP):
        actual = ranks(layout.ranks).run(_in_tiles, _adapter_gradients, tiny_model(variant), layout, **SAVINGS["all"])
        assert_close_by_tensor(actual[0], expected, 1e-4)


def _calls_of_the_experts(folder, **choices):
    """The most rows that they get at once, and how often each block's norm runs, in an update."""
    trainer, rows, runs = make_trainer(folder, **choices), [], []
    for module in trainer.model.modules():
        if isinstance(module, GroupedExperts):
            module.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    for number, layer in enumerate(trainer.model.decoder.layers):
        next(layer.children()).register_forward_pre_hook(lambda *_, number=number: runs.append(number))
    supervised_update(trainer, SEQUENCES, 0.0, 1000)
    return max(rows), [runs.count(number) for number in range(len(trainer.model.decoder.layers))]


def test_moe_blocks_are_recomputed_first_and_only_then_tiled(ranks, tiny_model):
    arch = ModelSpec.read(tiny_model()).arch
    (whole, once), (tiled, twice) = (
        ranks(1).run(_in_tiles, _calls_of_the_experts, tiny_model(), recomputed=share)[0] for share in (0.0, 0.5)
    )
    assert once == [1, 1] * arch.layers and twice == [1, 2] * arch.layers
    assert tiled <= TILE * arch.top_k < whole / 3


@pytest.mark.gpu
def test_on_a_gpu_offloaded_inputs_and_tiles_change_little(ranks, tiny_model):
    shares = divide_update(SEQUENCES, 1, 80, share_prompts=True)
    kept, offloaded = (
        ranks(1).run(_in_tiles, actual_gradients, tiny_model(), shares, 1, torch.bfloat16, SAVINGS[saving])[0]
        for saving in ("all", "offloaded")
    )
    assert_close_by_tensor(offloaded, kept, 0.02)  # a GPU adds up the gradients of attention in no fixed order
    assert_close_by_tensor(offloaded, expected_gradients(tiny_model(), SEQUENCES), 0.1)
