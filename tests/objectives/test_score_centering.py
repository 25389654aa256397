"""Score centering on free logits, in float64: against its formula, the expectation that it cancels, and TRL."""

from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from moerl.batch import MicroBatch, TokenSequence, UpdateTotals
from moerl.objectives.loss import LossInputs, Objective
from tests.support.training import make_recipe

TOKENS, VOCAB, TOP = 60, 12, 4
UNCLIPPED = {"name": "dapo", "clip_low": None, "clip_high": None}
WEIGHTS = {
    "none": torch.ones_like,
    "token": lambda rho: rho.clamp(max=2),
    "icepop": lambda rho: rho * ((rho >= 0.5) & (rho <= 5)),
}


@pytest.fixture
def policies():
    """The live policy's logits, and the old policy's and the sampler's log-probs."""
    torch.manual_seed(0)
    old = torch.randn(TOKENS, VOCAB, dtype=torch.float64)
    live, sampler = old + 0.2 * torch.randn_like(old), 1.5 * old + torch.randn_like(old)
    return live.requires_grad_(), old.log_softmax(-1), sampler.log_softmax(-1)


def centred(logits, old, sampler, tokens, advantages, objective, correction, top=TOP):
    """The result for responses of one token each."""
    sequences, live, likeliest = [TokenSequence([1], [1])] * len(tokens), logits.log_softmax(-1), sampler.topk(top)
    own_live, own_old, own_sampler = (each.gather(1, tokens[:, None])[:, 0] for each in (live, old, sampler))
    batch = replace(
        MicroBatch.pack(sequences),
        advantages=advantages,
        sampler_logprobs=own_sampler,
        sampler_top_logprobs=likeliest.values,
    )
    top_live, top_old = (each.gather(1, likeliest.indices) for each in (live, old))
    recipe = make_recipe(objective=objective, mismatch={"correction": correction, "score_centering": True})
    inputs = LossInputs(own_old, top_logprobs=top_live, old_top_logprobs=top_old)
    return Objective(recipe)(own_live, own_live, batch, UpdateTotals.of(sequences), inputs)


def draw(sampler):
    return sampler.exp().multinomial(1)[:, 0], torch.randn(len(sampler), dtype=torch.float64)


@pytest.mark.parametrize("correction", WEIGHTS)
def test_value_and_gradient_match_the_formula_and_leave_out_clipped_tokens(policies, correction):
    (logits, old, sampler), weight = policies, WEIGHTS[correction]
    tokens, advantages = draw(sampler)
    expected = 0
    for lp, lp_old, q, token, a in zip(logits.log_softmax(-1), old, sampler.exp(), tokens, advantages, strict=True):
        head, p, ratio = q.topk(TOP).indices, lp_old.exp(), (lp - lp_old).exp()
        unclipped, clipped = ratio[token] * a, ratio[token].clamp(0.8, 1.28) * a
        expected -= weight(p[token] / q[token]) * min(unclipped, clipped)
        rest = (1 - p[head].sum()) / (1 - q[head].sum())
        coefficients = q * weight(p / q) - weight(rest) / rest * p
        expected += (unclipped <= clipped) * a * (coefficients * ratio.detach() * lp)[head].sum()
    actual = centred(logits, old, sampler, tokens, advantages, {"name": "dapo"}, correction)
    assert 0 < actual.clipped.sum() < TOKENS
    both = [(loss, *torch.autograd.grad(loss, logits)) for loss in (actual.loss, expected / TOKENS)]
    torch.testing.assert_close(*both, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("correction", WEIGHTS)
@pytest.mark.parametrize("case", ["every token is reported", "the rest has the trainer's proportions", "top-p"])
def test_a_constant_advantage_gives_no_gradient_on_average(policies, correction, case):
    logits, old, sampler = (each[0].detach().clone() for each in policies)
    order, top = sampler.argsort(descending=True), VOCAB if case.startswith("every") else TOP
    if case == "top-p":  # it keeps fewer tokens than are reported
        logits[order[3:]], old[order[3:]], sampler[order[3:]] = -1e3, -1e3, -torch.inf
    elif top < VOCAB:
        sampler[order[TOP:]] = old[order[TOP:]] - 5
    logits, old, sampler = logits.requires_grad_(), old.log_softmax(-1), sampler.log_softmax(-1)
    centred_mean = plain_mean = 0
    for token in sampler.isfinite().nonzero():
        loss = centred(logits[None], old[None], sampler[None], token, old.new_ones(1), UNCLIPPED, correction, top).loss
        plain = -WEIGHTS[correction]((old - sampler).exp()) * (logits.log_softmax(-1) - old).exp()
        centred_mean += sampler[token].exp() * torch.autograd.grad(loss, logits)[0]
        plain_mean += sampler[token].exp() * torch.autograd.grad(plain[token], logits)[0]
    assert centred_mean.abs().max() < 1e-12
    assert case == "top-p" or plain_mean.abs().max() > 1e-3


@pytest.mark.slow
def test_a_steps_first_update_is_that_of_trls_asynchronous_trainer(policies, monkeypatch):
    trl = pytest.importorskip("trl.trainer.async_grpo_trainer")
    logits, _, sampler = policies
    (tokens, advantages), live, likeliest = draw(sampler), logits.log_softmax(-1), sampler.topk(TOP)
    trainer = MagicMock(aux_loss_enabled=False, epsilon_low=0.2, epsilon_high=0.2)
    trainer.args = SimpleNamespace(
        score_centering=True, vllm_importance_sampling_clip_min=0.5, vllm_importance_sampling_clip_max=5.0
    )
    trainer.accelerator = SimpleNamespace(num_processes=1, reduce=lambda x, **_: x.float(), gather=lambda x: x)
    monkeypatch.setattr(trl, "unpad_tree", lambda _: {})
    inputs = defaultdict(lambda: torch.ones(1, TOKENS, dtype=torch.long)) | {
        "token_index": torch.arange(TOKENS)[None],
        "old_log_probs": sampler.gather(1, tokens[:, None]).T,
        "advantages": advantages[None],
        "sampling_mask_counts": torch.zeros(1, TOKENS, dtype=torch.long),
        "sampler_ids": likeliest.indices[None],
        "sampler_log_probs": likeliest.values[None],
        **dict.fromkeys(["global_n_tokens", "global_n_forward_tokens", "mean_seq_len"], torch.tensor([1.0 * TOKENS])),
    }
    own, top = live.gather(1, tokens[:, None]), live.gather(1, likeliest.indices)
    outputs = SimpleNamespace(log_probs=own, entropy=own, score_log_probs=top[None])
    expected = trl.AsyncGRPOTrainer.compute_loss(trainer, lambda **_: outputs, inputs)
    actual = centred(logits, live.detach(), sampler, tokens, advantages, {"name": "cispo"}, "icepop").loss
    both = [(loss, *torch.autograd.grad(loss, logits)) for loss in (actual, expected)]
    torch.testing.assert_close(*both, rtol=1e-9, atol=1e-14)
