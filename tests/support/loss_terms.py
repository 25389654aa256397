"""Every term of an update: through the real trainer, and from three transformers models and float64 formulas.

The live, old and initial policies have different weights, so that no term vanishes.
"""

import shutil
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch

from moerl.backend import parallel
from moerl.batch import MicroBatch, UpdateTotals, divide_update
from moerl.models.sources import open_model
from moerl.objectives.loss import Objective, needs_reference, skips_tied_groups
from moerl.objectives.router import Jitter
from moerl.runtime.seeds import derive_seed
from moerl.training.metrics import MetricAccumulator, summarise_step
from moerl.training.step import Learner
from tests.support.models import EXPERTS, LAYERS, TOP_K, edit_config, edit_tensors
from tests.support.oracle import Oracle, assert_close_by_tensor
from tests.support.training import (
    make_recipe,
    make_trainer,
    random_sequences,
    raw_gradients,
)

SEQUENCES = [replace(each, group=i // 3, reward=i % 2) for i, each in enumerate(random_sequences())]
CLIP, BONUS = 0.01, 0.5
TERMS = {
    "jitter": {"router": {"jitter": 0.3}},
    "global balance": {"router": {"balance_coef": 2.0}},
    "sequence balance": {"router": {"balance_coef": 2.0, "balance_scope": "sequence"}},
    "z-loss": {"router": {"z_coef": 0.1}},
    "KL to the initial router": {"router": {"kl_coef": 5.0}},
    "KL to the old router": {"router": {"kl_coef": 20.0, "kl_anchor": "old"}},
    "router shift": {"router": {"shift_coef": 4.0, "shift_floor": 0.7}},
    "KL in the loss": {"objective": {"kl_coef": 0.5}},
    "KL in the reward": {"objective": {"kl_coef": 0.1, "kl_in": "reward", "advantage": "mean"}},
    "Clip-Cov": {"entropy": {"clip_cov_fraction": 0.9, "clip_cov_min": 0.3}},  # the whole band, so no draw matters
    "KL-Cov": {"entropy": {"kl_cov_fraction": 0.1}},
    "entropy bonus": {"entropy": {"bonus_target": 9.0}},
    "fixed entropy bonus": {"entropy": {"bonus_coef": BONUS}},
}
_ALTERNATIVES = {
    "global balance": "sequence balance",
    "KL to the initial router": "KL to the old router",
    "KL in the loss": "KL in the reward",
    "entropy bonus": "fixed entropy bonus",
}
EVERYTHING = [name for name in TERMS if name not in _ALTERNATIVES.values()]
THE_OTHERS = [name for name in TERMS if name not in _ALTERNATIVES]


def recipe_with(names, **more):
    sections = {"objective": {"clip_low": CLIP, "clip_high": CLIP}}
    for settings in (*(TERMS[name] for name in names), more):
        for section, values in settings.items():
            sections[section] = sections.get(section, {}) | values
    return make_recipe(**sections)


def _disturb(scale, tensors):
    for name, tensor in tensors.items():
        if not name.endswith("correction_bias"):
            tensor.mul_(1 + scale * torch.randn_like(tensor))


def make_policies(model, tmp_path_factory):
    """Folders of the live, old and initial policy. Their config asks for an auxiliary loss, which must go unused."""
    folders = []
    for scale in (0, 0.02, 0.1):
        folders.append(shutil.copytree(model, tmp_path_factory.mktemp("policy") / "model"))
        torch.manual_seed(len(folders))
        edit_tensors(folders[-1], partial(_disturb, scale))
        edit_config(folders[-1], router_aux_loss_coef=0.5, router_jitter_noise=0.5)
    return folders


def second_update(policies, recipe, max_tokens=64, ep=1, sequences=SEQUENCES, dtype=torch.float32):
    trainer = make_trainer(policies[0], recipe, ep, dtype)
    old, initial = (trainer.weights.read_changing(open_model(folder, recipe)[1]) for folder in policies[1:])
    shares = divide_update(
        sequences, parallel.layout().data, max_tokens, recipe.shares_prompts, skips_tied_groups(recipe)
    )
    share, accumulator = shares[parallel.data_rank()], MetricAccumulator()
    share.micro_batches.append(MicroBatch.pack([]))
    with trainer.swapped_weights(old):
        _, update = Learner(trainer, recipe, initial if needs_reference(recipe) else None).prepare(
            [share] * 2, 1, accumulator
        )
    if recipe.objective.kl_in == "reward":
        update.penalise_reward()
    update.compute_gradient(Objective(recipe), BONUS if recipe.entropy.has_bonus else 0.0)
    return raw_gradients(trainer), summarise_step(accumulator.over_ranks(), updates=1)[0]


@dataclass
class View:
    logprobs: torch.Tensor
    entropy: torch.Tensor
    logits: torch.Tensor
    shares: torch.Tensor
    preferred: np.ndarray
    used: torch.Tensor
    distribution: torch.Tensor

    @classmethod
    def of(cls, oracle, sequence, routes, noise):
        ids = sequence.response_ids
        distribution = oracle.distribution(sequence.prompt_ids, ids, 1.0, routes, noise)
        used = torch.from_numpy(oracle.routes if routes is None else routes).long()
        trained = np.ones(len(ids), bool) if sequence.response_mask is None else sequence.response_mask
        distribution, targets = distribution[trained], np.array(ids)[trained]
        entropy = -(distribution.exp() * distribution).sum(-1)
        if (kept := sequence.kept_sets) is not None:
            penalties = torch.full_like(distribution, -1e3)
            for row, members in zip(penalties, np.split(kept.ids, kept.sizes.cumsum()), strict=False):
                row[members] = 0
            distribution = (distribution + penalties).log_softmax(-1)
        logprobs = distribution[range(len(targets)), targets]
        scores = oracle.scores(oracle.router_logits)
        shares = scores / scores.sum(-1, keepdim=True)
        return cls(logprobs, entropy, oracle.router_logits, shares, oracle.routes, used, distribution)


def views(policies, recipe, sequences):
    oracles, router, seed = [Oracle(folder) for folder in policies], recipe.router, derive_seed(0, "update", 1, 1)
    oracles[1].model.requires_grad_(False), oracles[2].model.requires_grad_(False)
    live, old, initial = [], [], []
    for slot, each in enumerate(sequences):
        jitter = Jitter(MicroBatch.pack([each], [slot]), UpdateTotals.of(sequences), seed, 64, router.jitter)
        noise = [jitter(layer) for layer in range(LAYERS)] if router.jitter else None
        old.append(View.of(oracles[1], each, each.routes if router.replay == "rollout" else None, noise))
        routes = None if router.replay == "none" else old[-1].used.numpy()
        live.append(View.of(oracles[0], each, routes, noise))
        initial.append(View.of(oracles[2], each, routes, noise))
    return oracles[0], live, old, initial


def balance(shares, used):
    load = torch.nn.functional.one_hot(used, EXPERTS).sum((0, 2)) / (len(used) * TOP_K)
    return (EXPERTS * load.double() * shares.mean(0)).sum(-1).mean()


def mismatch_weights(config, sequences, old, episodes):
    weights = []
    for ids in episodes:
        rho = torch.cat([(old[i].logprobs - torch.from_numpy(sequences[i].sampler_logprobs)).exp() for i in ids])
        is_kept = abs(rho.prod() ** (1 / len(rho)) - 1) <= (config.geometric_range or np.inf)
        capped = {"token": rho, "sequence": rho.prod().expand_as(rho)}[config.correction].clamp(max=2)
        weights += (capped * is_kept).split([len(old[i].logprobs) for i in ids])
    return weights


def expected_score(sequence, now, then):
    """Zeros, whose gradient is the mean of the TIS-weighted ratio's over the whole of a modelled sampler.

    That has the reported probabilities, and shares the rest among the other tokens as the old policy does.
    """
    reported = torch.from_numpy(sequence.sampler_top_logprobs).double().exp()
    q = torch.zeros_like(now.distribution).scatter_add(1, torch.from_numpy(sequence.sampler_top_ids).long(), reported)
    p = then.distribution.exp()
    rest = p * (q == 0)
    q = q + (1 - q.sum(-1, keepdim=True)).clamp(min=0) * rest / rest.sum(-1, keepdim=True).clamp(min=1e-30)
    mean = (torch.minimum(p, 2 * q) * (now.distribution - then.distribution).exp()).sum(-1)
    return mean - mean.detach()


def expected(policies, recipe, sequences=SEQUENCES):
    (oracle, live, old, initial), router, entropy = views(policies, recipe, sequences), recipe.router, recipe.entropy
    lengths, metrics, episodes = [len(view.logprobs) for view in live], {}, []
    for i, each in enumerate(sequences):
        episodes.append([*episodes.pop(), i] if each.is_segment else [i])

    def joined(policy, field):
        return torch.cat([getattr(view, field) for view in policy])

    advantages = torch.tensor([each.advantage for each in sequences], dtype=torch.float64)
    if recipe.objective.kl_in == "reward":
        kl = torch.stack([sum((old[i].logprobs - initial[i].logprobs).sum() for i in ids) for ids in episodes])
        rewards = torch.tensor([sequences[ids[0]].reward for ids in episodes]) - recipe.objective.kl_coef * kl
        groups = torch.tensor([sequences[ids[0]].group for ids in episodes])
        for ids, reward, group in zip(episodes, rewards, groups, strict=True):
            advantages[ids] = reward - rewards[groups == group].mean()
    by_token, lp_old = advantages.repeat_interleave(torch.tensor(lengths)), joined(old, "logprobs")
    cov = (lp_old - lp_old.mean()) * (by_token - by_token.mean())
    dropped = (cov > entropy.clip_cov_min) & (cov < entropy.clip_cov_max) & (entropy.clip_cov_fraction > 0)
    held = cov > cov.sort(descending=True).values[int(entropy.kl_cov_fraction * len(cov))]
    for name, selected in (("clip_cov", dropped), ("kl_cov", held)):
        if selected.any():
            metrics[f"entropy/{name}_tokens"] = selected.sum()
            metrics[f"entropy/{name}_positive"] = (by_token[selected] > 0).sum()

    loss, gammas, by_segment = -BONUS * joined(live, "entropy").mean() * entropy.has_bonus, [], []
    corrections = mismatch_weights(recipe.mismatch, sequences, old, episodes)
    if recipe.mismatch.correction == "sequence":
        metrics["mismatch/ess"] = torch.cat(corrections).mean().square() / torch.cat(corrections).square().mean()
    for i, (each, now, then) in enumerate(zip(sequences, live, old, strict=True)):
        log_ratio = now.logprobs - then.logprobs
        ratio = log_ratio.mean().exp().detach() * (now.logprobs - now.logprobs.detach()).exp()
        clip = recipe.objective.clip_low or np.inf
        losses = -torch.minimum(ratio * advantages[i], ratio.clamp(1 - clip, 1 + clip) * advantages[i])
        drift = (now.shares / then.shares).log().gather(2, then.used).abs().mean((1, 2))
        gammas.append((-router.shift_coef * drift[each.is_scored]).exp().clamp(min=router.shift_floor).detach())
        is_clipped, losses = losses > -ratio * advantages[i], losses * corrections[i]
        if recipe.mismatch.score_centering:
            losses = losses + ~is_clipped * advantages[i] * expected_score(each, now, then)
        losses = losses * gammas[-1] * ~dropped.split(lengths)[i] + held.split(lengths)[i] * log_ratio.abs()
        if recipe.objective.kl_in == "loss":
            d = now.logprobs - initial[i].logprobs
            losses = losses + recipe.objective.kl_coef * ((-d).exp() - 1 + d)
        by_segment.append(losses)
    by_episode = [torch.cat([by_segment[i] for i in ids]) for ids in episodes]
    averages = {
        "sequence": torch.stack([losses.mean() for losses in by_episode]).mean(),
        "token": torch.cat(by_episode).mean(),
        "constant": torch.stack([losses.sum() for losses in by_episode]).mean() / recipe.rollout.max_new_tokens,
    }
    loss = loss + averages[recipe.objective.aggregation]
    if not recipe.mismatch.score_centering:  # whose value has a test of its own
        metrics["policy/loss"] = loss
    if router.shift_coef:
        metrics["router/shift_weight"] = torch.cat(gammas).mean()
    if recipe.objective.kl_coef:
        d = joined(live, "logprobs") - joined(initial, "logprobs")
        metrics["policy/reference_kl"] = ((-d).exp() - 1 + d).mean()

    logits, shares = joined(live, "logits"), joined(live, "shares")
    anchor = joined(old if router.kl_anchor == "old" else initial, "shares")
    by_input = [balance(view.shares, view.used).expand(len(view.used)) for view in live]
    balances = {
        "global": balance(shares, joined(live, "used")),
        "sequence": torch.stack([torch.cat([by_input[i] for i in ids]).mean() for ids in episodes]).mean(),
    }
    for name, coef, value in (
        ("balance", router.balance_coef, balances[router.balance_scope]),
        ("z", router.z_coef, logits.logsumexp(-1).square().mean()),
        ("kl", router.kl_coef, (anchor * (anchor / shares).log()).sum(-1).mean()),
    ):
        if coef:
            loss, metrics[f"router/{name}_loss"] = loss + coef * value, value
    before, after = (np.concatenate([view.preferred for view in policy]).reshape(-1, TOP_K) for policy in (old, live))
    metrics["router/update_flip_rate"] = np.mean([len({*a} - {*b}) / TOP_K for a, b in zip(before, after, strict=True)])
    return oracle.gradients(loss), {name: value.item() for name, value in metrics.items()}


def assert_matches_the_formulas(actual, policies, recipe, sequences=SEQUENCES):
    (gradients, metrics), (expected_gradients, expected_metrics) = actual, expected(policies, recipe, sequences)
    assert_close_by_tensor(gradients, expected_gradients, 1e-4)
    assert {name: metrics[name] for name in expected_metrics} == pytest.approx(expected_metrics, rel=1e-3, abs=1e-6)
