"""Tensor, pipeline and context parallelism, with replay and every regulariser, against transformers and formulas."""

import functools
from contextlib import closing

import pytest
import torch

from moerl.backend import parallel
from moerl.backend import trainer as trainer_module
from moerl.batch import MicroBatch, divide_update
from moerl.routing import RouterInputs
from moerl.runtime.job import Layout
from moerl.training.probe import inspect_sequences
from moerl.training.supervised import supervised_update
from tests.support.gradients import actual_gradients, expected_gradients
from tests.support.layouts import CP_EP, CP_PP, CP_TP, PP, PP_EP, TP, TP_EP, TP_PP
from tests.support.loss_terms import (
    EVERYTHING,
    THE_OTHERS,
    assert_matches_the_formulas,
    make_policies,
    recipe_with,
    second_update,
)
from tests.support.marks import slow
from tests.support.oracle import Oracle, assert_close_by_tensor
from tests.support.ranks import Pool
from tests.support.training import make_recipe, make_trainer, optimizer_view, random_sequences, whole_weights


@pytest.fixture(scope="module")
def policies(tiny_model, tmp_path_factory):
    return functools.cache(lambda variant: make_policies(tiny_model(variant), tmp_path_factory))


@pytest.mark.parametrize("layout", [TP, PP, CP_EP, *map(slow, (Layout(), TP_EP, PP_EP, TP_PP, CP_TP, CP_PP))], ids=str)
@pytest.mark.parametrize(
    ("variant", "names", "replay", "recompute"),
    [
        ("qwen", EVERYTHING, "rollout", True),
        ("deepseek", THE_OTHERS, "trainer", False),
        ("glm", EVERYTHING, "none", True),
        ("gpt-oss", EVERYTHING, "rollout", False),
        ("nemotron", EVERYTHING, "trainer", True),
    ],
    ids=["qwen", "deepseek", "glm", "gpt-oss", "nemotron"],
)
def test_no_layout_changes_a_gradient_or_a_metric(ranks, policies, layout, variant, names, replay, recompute):
    recipe = recipe_with(names, router={"replay": replay}, train={"recompute": recompute})
    actual = ranks(layout.ranks).run(second_update, policies(variant), recipe, 43, layout)[0]
    assert_matches_the_formulas(actual, policies(variant), recipe)


@pytest.mark.slow
def test_eight_expert_parallel_ranks_match_too(policies, tmp_path):
    recipe = recipe_with(EVERYTHING, train={"recompute": True})
    with closing(Pool(8, tmp_path / "store")) as ranks:
        for layout in (Layout(8, 8), Layout(8, 4, 2, 2)):
            actual = ranks.run(second_update, policies("qwen"), recipe, 43, layout)[0]
            assert_matches_the_formulas(actual, policies("qwen"), recipe)


@pytest.mark.parametrize("variant", ["granite", "olmoe", "moonlight", "dense"])
def test_the_other_families_keep_their_gradients_over_tensor_and_pipeline_ranks(ranks, tiny_model, variant):
    folder, sequences = tiny_model(variant), random_sequences()
    actual = ranks(4).run(actual_gradients, folder, divide_update(sequences, 1, 43), Layout(4, 1, 2, 2))[0]
    assert_close_by_tensor(actual, expected_gradients(folder, sequences), 1e-4)


def _read_everything(folder, layout):
    trainer = make_trainer(folder, ep=layout)
    reading = inspect_sequences(trainer, random_sequences(), 43, 0.7, replay=True, layers=True)
    return vars(reading) | {"distribution": trainer.log_distribution(reading.hidden, 0.7)}


@pytest.mark.parametrize(
    ("variant", "layout"), [("granite", TP_PP), ("deepseek", Layout(4, 4, tensor=4)), ("qwen", CP_PP)], ids=str
)
def test_every_rank_reads_what_one_rank_does(ranks, tiny_model, variant, layout):
    (expected,) = ranks(1).run(_read_everything, tiny_model(variant), Layout())
    for actual in ranks(4).run(_read_everything, tiny_model(variant), layout):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def _dispatched(folder, sequences, layout):
    trainer, masks = make_trainer(folder, ep=layout), []
    make_trainer(folder, ep=layout)  # a second model in the process takes none of the first one's routes
    for layer in trainer.model.decoder.layers[3::2]:
        layer.mlp.router.register_forward_hook(lambda module, inputs, outputs: masks.append(outputs))
    batch = MicroBatch.pack(sequences)
    trainer.score([batch], [RouterInputs(batch.routes)], 1.0, lambda *_: True)
    return [torch.stack(by_layer, dim=1) for by_layer in zip(*masks, strict=True)]


def test_real_tokens_replay_after_a_dense_layer_and_padding_has_no_weight(ranks, tiny_model):
    sequences = random_sequences((1, 1))
    routes = MicroBatch.pack(sequences).routes
    by_rank = ranks(4).run(_dispatched, tiny_model("deepseek"), sequences, Layout(4, 2, tensor=4))
    gates, used = (torch.cat(parts) for parts in zip(*by_rank, strict=True))
    assert (len(routes), len(used)) == (5, 8) and gates[:5].all() and not gates[5:].any()
    assert torch.equal(used[:5], routes)


def _clipped_updates(folder, layout):
    trainer_module.BUCKET_ELEMENTS, usual = 5000, trainer_module.BUCKET_ELEMENTS  # many buckets, so that they overlap
    trainer = make_trainer(folder, make_recipe(optimizer={"max_grad_norm": 0.1, "eps": 1e-4}), layout)
    trainer_module.BUCKET_ELEMENTS = usual
    norms = [supervised_update(trainer, random_sequences(seed=seed), 1e-2, 43).grad_norm for seed in range(3)]
    weights, masters = whole_weights(trainer), optimizer_view(trainer, lambda span: span.master)
    for shard in trainer.weights.shards.values():
        whole = shard.entry.in_memory.join(masters.get, slice(None)) if shard.values.requires_grad else None
        assert whole is None or torch.equal(shard.values, shard.part.of(whole)), (parallel.rank(), shard.entry.name)
    return norms, weights


@pytest.mark.parametrize("layout", [slow(TP), TP_EP, CP_EP, slow(PP_EP), slow(Layout(4, 1, tensor=2))], ids=str)
@pytest.mark.parametrize("variant", ["granite", "glm"])
def test_the_norm_counts_each_weight_once_and_every_copy_takes_the_same_step(ranks, tiny_model, variant, layout):
    oracle, folder = Oracle(tiny_model(variant)), tiny_model(variant)
    logprobs = torch.cat([oracle.logprobs(each.prompt_ids, each.response_ids) for each in random_sequences()])
    first_norm = (
        torch.cat([gradient.flatten() for gradient in oracle.gradients(-logprobs.mean()).values()]).norm().item()
    )
    (expected_norms, expected), (norms, weights) = (
        ranks(tried.ranks).run(_clipped_updates, folder, tried)[0] for tried in (Layout(), layout)
    )
    assert norms[0] == pytest.approx(first_norm, rel=1e-4) and norms == pytest.approx(expected_norms, rel=1e-4)
    assert_close_by_tensor(weights, expected, 1e-4)
