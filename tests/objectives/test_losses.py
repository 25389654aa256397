"""The loss on response tokens, in float64, against verl's values and against formulas written per response."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from moerl.batch import MicroBatch, TokenSequence, UpdateTotals
from moerl.config.objective import PRESETS, EntropyConfig
from moerl.errors import InputError
from moerl.objectives.entropy import adapt_bonus, covariance, select_clip_cov, select_kl_cov
from moerl.objectives.loss import LossInputs, Objective
from moerl.objectives.policy import UserLoss
from tests.support.oracle import sequence_gspo
from tests.support.training import make_recipe

LENGTHS, ADVANTAGES, MAX_LENGTH = [1, 3, 17, 40, 2, 9], [1.5, -0.5, 0.25, -1.0, 0.0, 2.0], 48


def term(logprobs, old, lengths, advantages, sampler=None, fixed=None, **sections):
    sequences = [TokenSequence([1], [1] * length) for length in lengths]
    batch = replace(
        MicroBatch.pack(sequences),
        advantages=torch.tensor(advantages, dtype=logprobs.dtype),
        sampler_logprobs=old if sampler is None else sampler,
    )
    objective = Objective(make_recipe(rollout={"max_new_tokens": MAX_LENGTH}, **sections))
    return objective(logprobs, logprobs.square(), batch, UpdateTotals.of(sequences), LossInputs(old, **(fixed or {})))


def flat(rows):
    return torch.tensor([value for row in rows for value in row], dtype=torch.float64)


def assert_same_value_and_gradient(actual, expected, inputs):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs) for loss in (actual, expected)), rtol=1e-9, atol=0)


@pytest.fixture
def tokens():
    """Live, old and sampler log-probs."""
    torch.manual_seed(0)
    old = -5 * torch.rand(sum(LENGTHS), dtype=torch.float64)
    return (old + 0.3 * torch.randn_like(old)).requires_grad_(), old, old + 0.6 * torch.randn_like(old)


def by_response(*tensors):
    return zip(ADVANTAGES, *(tensor.split(LENGTHS) for tensor in tensors), strict=True)


def ppo(ratio, advantage, low=0.2, high=0.2):
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


VERL_CASES = {
    "gspo": {"objective": {}},
    "grpo": {"objective": {"name": "grpo", "kl_coef": 0}},
    "dapo": {"objective": {"name": "dapo"}},
    "cispo": {"objective": {"name": "cispo", "clip_high": 0.3}},
    "sapo": {"objective": {"name": "sapo"}},
    "kl_cov": {
        "objective": {"name": "dapo", "clip_low": None, "clip_high": None},
        "entropy": {"kl_cov_fraction": 0.05},
    },
}


@pytest.mark.parametrize("name", VERL_CASES)
def test_loss_and_gradient_match_verl(shared_file, name):
    reference = json.loads(shared_file("reference/objectives.json").read_text())
    cases = {case["name"]: case for case in reference["cases"]}
    assert cases.keys() == VERL_CASES.keys()
    case, advantages, fixed = cases[name], reference["advantages"]["zscore"], None
    logprobs, lengths = flat(case["lp"]).requires_grad_(), list(map(len, case["lp"]))
    if name == "kl_cov":  # verl selects from the live log-probs
        cov = covariance(logprobs.detach(), torch.tensor(np.repeat(advantages, lengths)))
        fixed = {"kl_cov": select_kl_cov(cov, EntropyConfig(kl_cov_fraction=0.05))}
    loss = term(logprobs, flat(reference["lp_old"]), lengths, advantages, fixed=fixed, **VERL_CASES[name]).loss
    assert loss.item() == pytest.approx(case["loss"], abs=1e-7)
    torch.testing.assert_close(torch.autograd.grad(loss, logprobs)[0], flat(case["grad_lp"]), rtol=0, atol=1e-6)


def test_gspos_token_form_equals_its_sequence_form_on_both_sides_of_both_edges():
    torch.manual_seed(0)
    cases = [(sign, shift) for sign in (1.5, -0.5) for shift in (-3.1e-4, -2.9e-4, 0, 3.9e-4, 4.1e-4)]
    lengths = [1, 3, 17, 40, 2] * 2
    old = [-torch.rand(length, dtype=torch.float64) for length in lengths]
    noise = [torch.randn_like(logprobs) for logprobs in old]
    new = [(o + n - n.mean() + shift).requires_grad_() for o, n, (_, shift) in zip(old, noise, cases, strict=True)]
    expected = sum(sequence_gspo(n, o, sign) for n, o, (sign, _) in zip(new, old, cases, strict=True)) / 10

    actual = term(torch.cat(new), torch.cat(old), lengths, [sign for sign, _ in cases])
    assert_same_value_and_gradient(actual.loss, expected, new)
    assert set(np.repeat(range(10), lengths)[actual.clipped]) == {4, 5}


def test_dr_grpo_divides_by_a_constant(tokens):
    live, old, _ = tokens
    expected = sum(ppo((lp - o).exp(), a).sum() for a, lp, o in by_response(live, old)) / (6 * MAX_LENGTH)
    actual = term(live, old, LENGTHS, ADVANTAGES, objective={"name": "dr_grpo"}).loss
    assert_same_value_and_gradient(actual, expected, live)


@pytest.mark.parametrize("high", [0.28, None])
def test_dual_clip_bounds_the_loss_of_a_negative_advantage(tokens, high):
    live, old, _ = tokens
    plain = [(a, ppo((lp - o).exp(), a, high=high or torch.inf)) for a, lp, o in by_response(live, old)]
    expected = torch.cat([losses.clamp(max=-1.2 * a) if a < 0 else losses for a, losses in plain])
    actual, without = (
        term(live, old, LENGTHS, ADVANTAGES, objective={"name": "dapo", "clip_high": high, "dual_clip": bound})
        for bound in (1.2, None)
    )
    is_bounded = expected != torch.cat([losses for _, losses in plain])
    assert is_bounded.any() and actual.clipped.equal(without.clipped | is_bounded)
    assert_same_value_and_gradient(actual.loss, expected.mean(), live)


def test_grpo_adds_the_k3_estimate_of_the_reference_kl(tokens):
    live, old, reference = tokens
    expected = sum(
        (ppo((lp - o).exp(), a) + 1e-3 * ((ref - lp).exp() - 1 + lp - ref)).mean()
        for a, lp, o, ref in by_response(live, old, reference)
    )
    actual = term(live, old, LENGTHS, ADVANTAGES, fixed={"reference_logprobs": reference}, objective={"name": "grpo"})
    assert_same_value_and_gradient(actual.loss, expected / 6, live)


@pytest.mark.parametrize(
    ("config", "weight"),
    [
        ({"correction": "none"}, torch.ones_like),
        ({}, lambda rho: rho.clamp(max=2)),
        ({"correction": "sequence", "cap": 1.5}, lambda rho: rho.prod().clamp(max=1.5)),
        ({"correction": "icepop"}, lambda rho: rho * ((rho >= 0.5) & (rho <= 5))),
        ({"correction": "icepop", "cap": 1.5, "floor": 0.9}, lambda rho: rho * ((rho >= 0.9) & (rho <= 1.5))),
        ({"geometric_range": 0.1}, lambda rho: rho.clamp(max=2) * (0.9 <= rho.prod() ** (1 / len(rho)) <= 1.1)),
    ],
)
def test_mismatch_corrections_weight_each_tokens_loss(tokens, config, weight):
    live, old, sampler = tokens
    expected = sum(
        (weight((o - mu).exp()) * ppo((lp - o).exp(), a, high=0.28)).sum()
        for a, lp, o, mu in by_response(live, old, sampler)
    )
    actual = term(live, old, LENGTHS, ADVANTAGES, sampler, objective={"name": "dapo"}, mismatch=config).loss
    assert expected != 0
    assert_same_value_and_gradient(actual, expected / sum(LENGTHS), live)


def test_entropy_control_and_router_shift_compose_with_gspo_outside_its_ratio(tokens):
    live, old, _ = tokens
    dropped, held, shift = torch.rand(len(old)) < 0.2, torch.rand(len(old)) < 0.2, 0.8 + 0.2 * torch.rand_like(old)
    expected = -0.3 * live.square().mean()
    for a, lp, o, drop, hold, gamma in by_response(live, old, dropped, held, shift):
        ratio = (lp - o).mean().exp().detach() * (lp - lp.detach()).exp()
        expected = expected + (~drop * gamma * ppo(ratio, a, 0.05, 0.05) + hold * 0.5 * (lp - o).abs()).mean() / 6
    fixed = {"clip_cov": dropped, "kl_cov": held, "router_shift": shift, "entropy_bonus": 0.3}
    sections = {
        "objective": {"clip_low": 0.05, "clip_high": 0.05},
        "entropy": {"clip_cov_fraction": 0.2, "kl_cov_fraction": 0.2, "kl_cov_coef": 0.5, "bonus_target": 1.0},
        "router": {"shift_coef": 1.0},
    }
    assert_same_value_and_gradient(term(live, old, LENGTHS, ADVANTAGES, None, fixed, **sections).loss, expected, live)


def test_clip_cov_draws_evenly_from_its_band_and_never_more_than_its_share():
    cov, config = torch.linspace(-2, 8, 101), EntropyConfig(clip_cov_fraction=0.1)
    draws = torch.stack([select_clip_cov(cov, config, seed) for seed in range(400)])
    in_band = (cov > 1) & (cov < 5)
    assert (draws.sum(1) == 10).all() and not draws[:, ~in_band].any()
    assert (draws[:, in_band].double().mean(0) - 10 / in_band.sum()).abs().max() < 0.08
    assert select_clip_cov(cov, EntropyConfig(clip_cov_fraction=0.9), 0).equal(in_band)
    assert select_clip_cov(cov, EntropyConfig(clip_cov_fraction=2e-4), 0).sum() == 1
    assert not select_clip_cov(cov * 0, config, 0).any()


def test_the_bonus_grows_below_its_target_and_pays_nothing_above_it():
    config, weight, paid = EntropyConfig(bonus_target=0.2, bonus_step=1.0), 0.0, []
    for entropy in (0.5, 0.1, 0.1, 0.1, 0.3, 0.1, 0.3, 0.3, 0.3, 0.3, 0.1, 0.1):
        now, weight = adapt_bonus(weight, entropy, config)
        paid.append(now)
    assert paid == [0, 0, 1, 2, 0, 2, 0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("correction", ["token", "sequence", "icepop"])
def test_extreme_ratios_keep_loss_and_gradient_finite(name, correction):
    for live, sampler in [(live, sampler) for live in (-200.0, 0.0) for sampler in (-200.0, -torch.inf, 0.0)]:
        logprobs, old = torch.full((6,), live, requires_grad=True), torch.full((6,), -100.0)
        sections = {"objective": {"name": name}, "mismatch": {"correction": correction}}
        fixed = {"reference_logprobs": old}
        loss = term(logprobs, old, [2, 2, 2], [1.0, -1.0, 0.0], torch.full((6,), sampler), fixed, **sections).loss
        assert loss.isfinite() and torch.autograd.grad(loss, logprobs)[0].isfinite().all()


def test_an_empty_response_adds_nothing():
    logprobs = torch.zeros(2, requires_grad=True)
    loss = term(logprobs, logprobs.detach(), [0, 2], [1.0, 1.0]).loss
    assert torch.autograd.grad(loss, logprobs)[0].tolist() == [-0.25, -0.25]


def user_loss(tmp_path, code):
    (tmp_path / "mine.py").write_text(code)
    return f"{tmp_path}/mine.py:loss"


def test_a_users_loss_is_weighted_and_averaged_like_a_preset(tmp_path, tokens):
    live, old, sampler = tokens
    code = """def loss(advantages, sequence_log_ratio, unrelated=2):
    return -advantages.mul_(unrelated) * sequence_log_ratio.exp(), advantages > 0"""
    mine = term(live, old, LENGTHS, ADVANTAGES, sampler, objective={"name": user_loss(tmp_path, code)})
    unclipped = term(live, old, LENGTHS, ADVANTAGES, sampler, objective={"clip_low": None, "clip_high": None})
    assert_same_value_and_gradient(mine.loss, 2 * unclipped.loss, live)
    assert mine.clipped.sum() == 1 + 17 + 9


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def loss(log_prob): ...", "missing a required argument: 'log_prob'. It may take any of: logprobs,"),
        ("def loss(logprobs): return logprobs.mean()", "a loss for each token"),
        ("def loss(**given): return given['advantages']", "no gradient"),
        ("def loss(logprobs): return logprobs.log()", "returned [nan"),
        ("def loss(logprobs): return logprobs.exp().mul_(2)", "the backward pass"),
        ("def loss(logprobs, old_logprobs): return (logprobs - old_logprobs).abs().sqrt()", "is not finite where"),
        ("def loss(logprobs): return 1 / 0", "ZeroDivisionError"),
        ("def other(): ...", "has no function 'loss'"),
    ],
)
def test_a_broken_users_loss_is_refused_at_start_up(tmp_path, code, message):
    with pytest.raises(InputError, match=re.escape(message)):
        UserLoss(user_loss(tmp_path, code)).dry_run()
