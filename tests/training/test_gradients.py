"""Raw GSPO gradients against transformers and the paper's formula. Adam would hide an error of scale."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from moerl.backend import parallel
from moerl.batch import ExpertSpread, MicroBatch, RankBatch, UpdateTotals, divide_step, divide_update
from moerl.runtime.job import Layout
from tests.support.gradients import (
    actual_gradients,
    expected_gradients,
    planted_log_ratio,
    train_step,
    with_tool_output,
)
from tests.support.marks import slow
from tests.support.models import EXPERTS, VOCAB
from tests.support.oracle import Oracle, assert_close_by_tensor, relative_errors
from tests.support.training import lopsided_sequences, make_recipe, make_trainer, random_sequences, whole_weights


def test_the_fixture_clips_at_both_edges_and_passes_both_signs():
    assert len({(each.advantage > 0, bool(planted_log_ratio(each.advantage) > 0)) for each in random_sequences()}) == 4


@pytest.mark.parametrize("variant", ["qwen", "granite"])
@pytest.mark.parametrize(("size", "ep"), [(1, 1), (2, 1), (2, 2), (4, 2)], ids=["one", "dp2", "ep2", "dp2-ep2"])
@pytest.mark.parametrize("max_tokens", [42, slow(64), slow(1000)])
@pytest.mark.parametrize("recompute", [False, True], ids=["stored", "recomputed"])
def test_no_layout_or_split_changes_the_gradient(ranks, tiny_model, variant, size, ep, max_tokens, recompute):
    folder, sequences = tiny_model(variant), random_sequences()
    shares = divide_update(sequences, size, max_tokens)
    actual = ranks(size).run(actual_gradients, folder, shares, ep, train={"recompute": recompute})[0]
    assert_close_by_tensor(actual, expected_gradients(folder, sequences), 1e-4)


@pytest.mark.parametrize("variant", ["qwen", "granite"])
@pytest.mark.parametrize(("size", "ep"), [(1, 1), (2, 1), (2, 2)], ids=["one", "dp2", "ep2"])
@pytest.mark.parametrize("recompute", [False, True], ids=["stored", "recomputed"])
def test_frozen_embeddings_leave_every_other_gradient_whole(ranks, tiny_model, variant, size, ep, recompute):
    folder, sequences = tiny_model(variant), random_sequences()
    sections = {"train": {"recompute": recompute}, "model": {"freeze": ["model.embed_tokens.weight"]}}
    actual = ranks(size).run(actual_gradients, folder, divide_update(sequences, size, 42), ep, **sections)[0]
    expected = expected_gradients(folder, sequences)
    del expected["model.embed_tokens.weight"]
    assert_close_by_tensor(actual, expected, 1e-4)


@pytest.mark.parametrize("variant", ["olmoe", "mixtral", "glm", "deepseek", "moonlight", "dense"])
@pytest.mark.parametrize(("size", "ep"), [(1, 1), (2, 2)], ids=["one", "ep2"])
def test_the_other_families_have_transformers_gradients(ranks, tiny_model, variant, size, ep):
    folder, sequences = tiny_model(variant), random_sequences()
    shares, ep = divide_update(sequences, size, 64), 1 if variant == "dense" else ep
    actual = ranks(size).run(actual_gradients, folder, shares, ep, train={"recompute": True})[0]
    assert_close_by_tensor(actual, expected_gradients(folder, sequences), 1e-4)


@pytest.mark.parametrize(("variant", "padding"), [("olmoe", 1), ("qwen-tied-twice", VOCAB - 1)])
@pytest.mark.parametrize("layout", [Layout(), Layout(2, 1, tensor=2)], ids=str)
def test_looking_up_a_sampled_padding_token_gives_no_gradient(ranks, tiny_model, variant, padding, layout):
    folder, sequences = tiny_model(variant), random_sequences()
    for sequence in sequences[2:]:
        sequence.response_ids[3] = padding
    actual = ranks(layout.ranks).run(actual_gradients, folder, divide_update(sequences, 1, 64), layout)[0]
    assert_close_by_tensor(actual, expected_gradients(folder, sequences), 1e-4)


@pytest.mark.parametrize("variant", ["qwen", "qwen-raw-gates"])
@pytest.mark.parametrize(("replay", "cap"), [("none", 2.0), ("rollout", None), ("rollout", 1.2)])
def test_replay_and_importance_settings_reach_the_gradient(ranks, tiny_model, variant, replay, cap):
    folder, sequences = tiny_model(variant), random_sequences()
    sections = {"router": {"replay": replay}, "mismatch": {"cap": cap} if cap else {"correction": "none"}}
    (actual,) = ranks(1).run(actual_gradients, folder, divide_update(sequences, 1, 64), **sections)
    assert_close_by_tensor(actual, expected_gradients(folder, sequences, replay == "rollout", cap), 1e-4)


@pytest.mark.parametrize(("size", "ep"), [(1, 1), (2, 2)], ids=["one", "ep2"])
def test_tool_tokens_add_nothing_to_the_gradient(ranks, tiny_model, size, ep):
    sequences = [with_tool_output(each) for each in random_sequences()]
    actual = ranks(size).run(actual_gradients, tiny_model(), divide_update(sequences, size, 64), ep)[0]
    assert_close_by_tensor(actual, expected_gradients(tiny_model(), sequences), 1e-4)
    assert min(relative_errors(actual, expected_gradients(tiny_model(), random_sequences())).values()) > 0.1


@pytest.mark.parametrize(("size", "ep"), [(1, 1), (2, 2)], ids=["one", "ep2"])
def test_a_teacher_adds_the_gradient_of_its_kl_where_rewards_are_tied(ranks, tiny_model, size, ep):
    student, teacher, sequences, kls = Oracle(tiny_model()), Oracle(tiny_model("granite")), [], []
    for each in map(with_tool_output, random_sequences()):
        tokens = each.prompt_ids, each.response_ids
        top = teacher.distribution(*tokens).detach()[each.response_mask].topk(6)
        p = student.distribution(*tokens, routes=each.routes)[each.response_mask].gather(1, top.indices[:, :5]).exp()
        p, q = (torch.column_stack([top_k, 1 - top_k.sum(1)]) for top_k in (p, top.values[:, :5].exp()))
        kls.append((p * (p / q).log()).sum(1))
        logprobs = top.values.float().index_fill(1, torch.tensor(5), -torch.inf).numpy()  # one place is unused
        sequences.append(replace(each, advantage=0.0, teacher_ids=top.indices.numpy(), teacher_logprobs=logprobs))
    sections = {"distill": {"teacher": "a/b", "coef": 0.7}, "rollout": {"temperature": 1.0}}
    actual = ranks(size).run(actual_gradients, tiny_model(), divide_update(sequences, size, 64), ep, **sections)[0]
    assert_close_by_tensor(actual, student.gradients(0.7 * torch.cat(kls).mean()), 1e-4)


@pytest.mark.parametrize("ep", [1, 4])
def test_ranks_with_five_one_and_no_micro_batches(ranks, tiny_model, ep):
    sequences = random_sequences()
    singles, filler = [MicroBatch.pack([each], [i]) for i, each in enumerate(sequences)], MicroBatch.pack([])
    by_rank = [singles[:5], singles[5:], [], []]
    shares = [RankBatch(batches + [filler] * (5 - len(batches)), UpdateTotals.of(sequences)) for batches in by_rank]
    actual = ranks(4).run(actual_gradients, tiny_model(), shares, ep)[0]
    assert_close_by_tensor(actual, expected_gradients(tiny_model(), sequences), 1e-4)


def _two_steps(folder, groups, ep, recompute):
    recipe = make_recipe(optimizer={"eps": 1e-4}, train={"recompute": recompute}, objective={"clip_low": None})
    trainer = make_trainer(folder, recipe, ep)
    shares = divide_step(groups, 2, parallel.layout().data, 64)[parallel.data_rank()]
    metrics = [train_step(trainer, shares, recipe, [1e-3, 1e-3]) for _ in range(2)]
    return metrics, whole_weights(trainer)


@pytest.mark.parametrize("recompute", [False, True], ids=["stored", "recomputed"])
@pytest.mark.parametrize("experts", [8, 4], ids=["spread", "all-to-rank-0"])
def test_steps_at_ep2_match_one_rank_even_if_a_rank_gets_no_tokens(ranks, tiny_model, experts, recompute):
    groups = [random_sequences((5, 30), seed=seed, experts=experts) for seed in range(4)]
    ((expected_metrics, expected),) = ranks(1).run(_two_steps, tiny_model(), groups, 1, False)
    (metrics, actual), (other_rank_metrics, _) = ranks(2).run(_two_steps, tiny_model(), groups, 2, recompute)
    assert_close_by_tensor(actual, expected, 1e-5)
    assert metrics == other_rank_metrics
    assert metrics == [pytest.approx(row, rel=1e-3, abs=1e-6) for row in expected_metrics]


def test_metrics_describe_the_policy_that_the_step_began_with(ranks, tiny_model):
    groups = [random_sequences((5, 30), seed=seed) for seed in range(2)]
    oracle, gaps, entropy, flips, load, margins = Oracle(tiny_model()), [], [], [], torch.zeros(2, 8), []
    for each in groups[0] + groups[1]:
        distribution = oracle.distribution(each.prompt_ids, each.response_ids, routes=each.routes).detach()
        gaps += (
            distribution[range(len(each.response_ids)), each.response_ids].numpy() - each.sampler_logprobs
        ).tolist()
        entropy += (-(distribution.exp() * distribution).sum(-1)).tolist()
        margins.append(-oracle.router_logits.detach().topk(3).values.diff()[..., 1])
        for replayed, preferred in zip(each.routes, oracle.routes, strict=True):
            for layer in range(2):
                flips.append(1 - len(set(replayed[layer].tolist()) & set(preferred[layer].tolist())) / 2)
                load[layer, preferred[layer]] += 1
    gaps, shares = torch.tensor(gaps), load / load.sum(1, keepdim=True)
    weights = gaps.exp().clamp(max=2)

    first_step = ranks(2).run(_two_steps, tiny_model(), groups, 2, False)[0][0][0]
    expected = {
        "policy/entropy": sum(entropy) / len(entropy),
        "mismatch/kl": (gaps.exp() - 1 - gaps).mean().item(),
        "mismatch/max_abs": gaps.abs().max().item(),
        "mismatch/mean_ratio": gaps.exp().mean().item(),
        "mismatch/outliers": (torch.maximum(gaps.exp(), 1 / gaps.exp()) > 2).double().mean().item(),
        "mismatch/corrected": (gaps.exp() > 2).double().mean().item(),
        "mismatch/ess": (weights.mean() ** 2 / weights.square().mean()).item(),
        "router/peak_load": 8 * shares.max().item(),
        "router/cold_experts": (shares < 0.1 / 8).double().mean().item(),
        "router/flip_rate": sum(flips) / len(flips),
        "router/load_entropy": (-torch.xlogy(shares, shares).sum(1).mean() / torch.tensor(8.0).log()).item(),
    }
    assert {key: first_step[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    low_margin = np.quantile(torch.cat(margins), 0.05, axis=0, method="inverted_cdf").mean()
    assert first_step["router/low_margin"] == pytest.approx(low_margin, rel=0.023)


@pytest.mark.parametrize(("updates", "clips"), [(1, False), (2, True)])
def test_only_later_updates_can_clip(ranks, tiny_model, updates, clips):
    def step():
        recipe = make_recipe()
        (shares,) = divide_step([random_sequences()] * 2, updates, 1, 64)
        return train_step(make_trainer(tiny_model(), recipe), shares, recipe, [1e-3] * updates)

    assert (ranks(1).run(step)[0]["policy/clip_fraction"] > 0) == clips


def test_dealing_by_routes_changes_the_order_and_not_the_gradient(ranks, tiny_model):
    sequences, spread = lopsided_sequences([0, 0, 1, 1, 0, 0, 1, 1]), ExpertSpread.of(EXPERTS, Layout(2, 2))
    plain, dealt = (divide_update(sequences, 2, 30, spread=choice) for choice in (None, spread))
    assert [batch.slots for batch in plain[1].micro_batches] != [batch.slots for batch in dealt[1].micro_batches]
    expected = expected_gradients(tiny_model(), sequences)
    for shares in (plain, dealt):
        assert_close_by_tensor(ranks(2).run(actual_gradients, tiny_model(), shares, 2)[0], expected, 1e-4)
