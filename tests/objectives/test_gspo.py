import json
import random
import statistics
from dataclasses import replace

import numpy as np
import pytest
import torch

from moerl.config.schema import ObjectiveConfig
from moerl.data.batch import MicroBatch, Sequence
from moerl.objectives.advantages import zscore_advantages
from moerl.objectives.gspo import gspo_loss
from tests.support.oracle import sequence_gspo


def packed(lengths, advantages, sampler=None):
    sequences = [Sequence([1], [1] * length, 0.0) for length in lengths]
    advantages = torch.tensor(advantages, dtype=torch.float64)
    return replace(MicroBatch.pack(sequences), advantages=advantages, sampler_logprobs=sampler)


def flat(rows):
    return torch.tensor([value for row in rows for value in row], dtype=torch.float64)


def test_advantages_loss_and_gradient_match_verl(shared_file):
    reference = json.loads(shared_file("reference/objectives.json").read_text())
    case = next(case for case in reference["cases"] if case["name"] == "gspo")
    advantages = zscore_advantages(reference["rewards"], reference["groups"])
    assert advantages == pytest.approx(reference["advantages"]["zscore"], abs=1e-9)

    logprobs, batch = flat(case["lp"]).requires_grad_(), packed(map(len, case["lp"]), advantages)
    loss, _ = gspo_loss(logprobs, flat(reference["lp_old"]), batch, len(advantages), ObjectiveConfig())
    assert loss.item() == pytest.approx(case["loss"], abs=1e-8)
    torch.testing.assert_close(torch.autograd.grad(loss, logprobs)[0], flat(case["grad_lp"]), rtol=0, atol=1e-6)


def test_the_token_form_equals_the_sequence_form_on_both_sides_of_both_edges():
    torch.manual_seed(0)
    cases = [(sign, shift) for sign in (1.5, -0.5) for shift in (-3.1e-4, -2.9e-4, 0, 3.9e-4, 4.1e-4)]
    lengths = [1, 3, 17, 40, 2] * 2
    old = [-torch.rand(length, dtype=torch.float64) for length in lengths]
    noise = [torch.randn_like(own) for own in old]
    new = [(o + n - n.mean() + shift).requires_grad_() for o, n, (_, shift) in zip(old, noise, cases, strict=True)]
    expected = sum(sequence_gspo(n, o, sign) for n, o, (sign, _) in zip(new, old, cases, strict=True)) / 10

    batch = packed(lengths, [sign for sign, _ in cases])
    actual, clipped = gspo_loss(torch.cat(new), torch.cat(old), batch, 10, ObjectiveConfig())
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=0)
    torch.testing.assert_close(torch.autograd.grad(actual, new), torch.autograd.grad(expected, new))
    assert batch.sequence[clipped].unique().tolist() == [4, 5]


@pytest.mark.parametrize("log_ratio", [-100.0, 100.0])
@pytest.mark.parametrize("sampler", [-200.0, -torch.inf, 0.0])
def test_extreme_ratios_keep_loss_and_gradient_finite(log_ratio, sampler):
    logprobs = torch.full((6,), -100.0 + log_ratio, requires_grad=True)
    batch = packed([2, 2, 2], [1.0, -1.0, 0.0], sampler=torch.full((6,), sampler))
    batch = replace(batch, advantages=batch.advantages.float())
    loss, _ = gspo_loss(logprobs, torch.full((6,), -100.0), batch, 3, ObjectiveConfig())
    assert loss.isfinite() and torch.autograd.grad(loss, logprobs)[0].isfinite().all()


def test_an_empty_response_or_micro_batch_adds_nothing():
    nothing = torch.zeros(0, requires_grad=True)
    assert gspo_loss(nothing, nothing.detach(), MicroBatch.pack([]), 4, ObjectiveConfig())[0] == 0
    batch = MicroBatch.pack([Sequence([1, 1], [], 1.0), Sequence([1], [1, 1], 1.0)])
    logprobs = torch.zeros(2, requires_grad=True)
    loss, _ = gspo_loss(logprobs, logprobs.detach(), batch, 2, ObjectiveConfig())
    assert torch.autograd.grad(loss, logprobs)[0].tolist() == [-0.25, -0.25]


@pytest.mark.parametrize("reward", [0.35, 0.1, 1e9 / 3])
@pytest.mark.parametrize("size", [1, 3, 7, 8])
def test_tied_rewards_give_exactly_zero(reward, size):
    assert zscore_advantages([reward] * size, [0] * size) == [0.0] * size


@pytest.mark.parametrize("gap", [1.0, 1e-7, 1e-16])
def test_seven_against_one_stays_bounded(gap):
    assert np.abs(zscore_advantages([0.35] * 7 + [0.35 + gap], [0] * 8)).max() < 8**0.5


@pytest.mark.parametrize("seed", range(5))
def test_advantages_follow_group_ids_not_order_or_size(seed):
    rng = random.Random(seed)
    samples = [(group, rng.random()) for group, size in enumerate((8, 7, 2, 8)) for _ in range(size)]
    rng.shuffle(samples)
    groups, rewards = map(list, zip(*samples, strict=True))
    for (group, reward), advantage in zip(samples, zscore_advantages(rewards, groups), strict=True):
        own = [other for number, other in samples if number == group]
        assert advantage == pytest.approx((reward - statistics.mean(own)) / (statistics.stdev(own) + 1e-6))
