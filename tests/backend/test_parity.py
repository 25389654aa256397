"""The trainer's forward pass against transformers."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from moerl.batch import MicroBatch, TokenSequence
from moerl.models.sources import locate
from moerl.routing import RouterInputs
from tests.support.models import VARIANTS
from tests.support.oracle import Oracle
from tests.support.ranks import Pool
from tests.support.training import make_recipe, make_trainer, random_sequences, score_packed


def _scores(folder, sequences, ep=1, **options):
    return score_packed(make_trainer(folder, ep=ep), sequences, **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_packed_logprobs_entropy_and_routes_match_transformers(ranks, tiny_model, variant):
    sequences = random_sequences((1, 3, 256, 9, 8, 8))
    (scores,) = ranks(1).run(_scores, tiny_model(variant), sequences, temperature=0.7)

    oracle, logprobs, entropy, routes = Oracle(tiny_model(variant)), [], [], []
    for each in sequences:
        distribution = oracle.distribution(each.prompt_ids, each.response_ids, 0.7)
        logprobs.append(distribution[range(len(each.response_ids)), each.response_ids])
        entropy.append(-(distribution.exp() * distribution).sum(-1))
        routes.append(getattr(oracle, "routes", np.zeros((each.input_length, 0, 0))))
    assert (scores.logprobs - torch.cat(logprobs)).abs().max() < 1e-4
    assert (scores.entropy - torch.cat(entropy)).abs().max() < 1e-4
    assert np.array_equal(np.sort(scores.routers.preferred.numpy()), np.sort(np.concatenate(routes)))


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("qwen", "qwen-fused", True),
        ("qwen", "qwen-old-rope", True),
        ("qwen-yarn", "qwen-old-yarn", True),
        ("qwen", "qwen-yarn", False),
        ("qwen", "qwen-raw-gates", False),
    ],
)
def test_spelling_changes_nothing_and_settings_do(ranks, tiny_model, first, second, same):
    sequences = random_sequences((256,))
    one, other = (ranks(1).run(_scores, tiny_model(name), sequences)[0] for name in (first, second))
    assert torch.equal(one.logprobs, other.logprobs) == same


@pytest.mark.parametrize(
    ("variant", "size", "ep"), [("qwen", 1, 1), ("qwen-raw-gates", 1, 1), ("granite", 2, 2), ("qwen", 4, 4)]
)
def test_every_token_goes_to_its_own_replayed_experts(ranks, tiny_model, variant, size, ep):
    sequences = random_sequences()
    oracle = Oracle(tiny_model(variant))
    forced = torch.cat([oracle.logprobs(s.prompt_ids, s.response_ids, routes=s.routes) for s in sequences])
    free = torch.cat([oracle.logprobs(s.prompt_ids, s.response_ids) for s in sequences])
    assert (forced - free).abs().mean() > 0.02, "the routes are meant to be wrong ones"
    for scores in ranks(size).run(_scores, tiny_model(variant), sequences, ep, replay=True):
        assert (scores.logprobs - forced).abs().max() < 1e-4


def _experts_in_use(folder, sequences):
    trainer, by_layer = make_trainer(folder), []
    for layer in trainer.model.decoder.layers[1::2]:
        layer.mlp.router.register_forward_hook(lambda module, inputs, outputs: by_layer.append(outputs[1]))
    score_packed(trainer, sequences, replay=True)
    return torch.stack(by_layer, dim=1).numpy()


def test_the_dispatcher_sees_each_tokens_own_route_in_each_layer(ranks, tiny_model):
    sequences = random_sequences((2, 11, 5))
    (used,) = ranks(1).run(_experts_in_use, tiny_model(), sequences)
    assert np.array_equal(used, np.concatenate([each.routes for each in sequences]))


def test_one_wrong_route_changes_that_token_alone(ranks, tiny_model):
    sequences = random_sequences((6, 12, 4))
    routes = sequences[1].routes.copy()
    routes[len(sequences[1].prompt_ids) - 1 + 5, -1] += 3  # in the last layer, so attention cannot spread it
    altered = [sequences[0], replace(sequences[1], routes=routes % 8), sequences[2]]
    before, after = (ranks(1).run(_scores, tiny_model(), each, replay=True)[0] for each in (sequences, altered))
    assert ((before.logprobs - after.logprobs).abs() > 1e-5).nonzero().flatten().tolist() == [6 + 5]


def test_a_pass_without_replay_finds_nothing_left_of_earlier_passes_with_it(ranks, tiny_model):
    def check():
        trainer, sequences = make_trainer(tiny_model(), make_recipe(train={"recompute": True})), random_sequences()
        free, batch = score_packed(trainer, sequences).logprobs, MicroBatch.pack(sequences)
        assert not torch.equal(score_packed(trainer, sequences, replay=True).logprobs, free)
        trainer.backward([batch], [RouterInputs(batch.routes)], 1.0, lambda _, scores: scores.logprobs.sum())
        assert torch.equal(score_packed(trainer, sequences).logprobs, free)

    ranks(1).run(check)


def _largest_gap(folder, sequences):
    with torch.no_grad():
        oracle = Oracle(folder)
        expected = torch.cat([oracle.logprobs(each.prompt_ids, each.response_ids) for each in sequences])
    trainer = make_trainer(folder, make_recipe(model={"freeze": ["*.experts.*"]}))
    return (score_packed(trainer, sequences).logprobs - expected).abs().max().item()


@pytest.mark.slow
def test_real_granite_matches_transformers(shared_file, tmp_path):
    folder = locate("ibm-granite/granite-3.1-1b-a400m-instruct", with_weights=True).folder
    encode = AutoTokenizer.from_pretrained(folder).encode
    rows = map(json.loads, shared_file("data/gsm8k/test.jsonl").read_text().splitlines()[:4])
    sequences = [TokenSequence(encode(row["question"]), encode(row["answer"])) for row in rows]
    with closing(Pool(1, tmp_path / "store")) as rank:  # a process of its own gives the memory back
        (gap,) = rank.run(_largest_gap, folder, sequences)
    print(f"largest log-prob difference over {sum(len(each.response_ids) for each in sequences)} tokens: {gap:.1e}")
    assert gap < 1e-4
