import math

import pytest
import torch

from moerl.backend import parallel
from moerl.batch import MicroBatch
from moerl.routing import RouterInputs
from moerl.runtime.job import Layout
from moerl.training.supervised import supervised_update
from tests.support.models import assert_identical
from tests.support.oracle import Oracle, assert_close_by_tensor
from tests.support.training import make_recipe, make_trainer, optimizer_view, random_sequences, whole_weights

_ADAM = {"beta1": 0.8, "beta2": 0.95, "eps": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.5}
_RATES = (1e-2, 3e-3, 5e-3)


def _train(folder, ep):
    trainer = make_trainer(folder, make_recipe(optimizer=_ADAM), ep)
    supervised_update(trainer, random_sequences(seed=9), 0.0, 100)
    trainer.optimizer.reset()
    for seed, rate in enumerate(_RATES):
        supervised_update(trainer, random_sequences(seed=seed), rate, 50)
    return whole_weights(trainer)


@pytest.mark.parametrize(("size", "ep"), [(1, 1), (2, 2), (4, 2)])
def test_clipped_updates_after_a_reset_match_torch_adamw(ranks, tiny_model, size, ep):
    oracle = Oracle(tiny_model())
    start, parameters = oracle.weights(), list(oracle.model.parameters())
    groups = [{"params": [p for p in parameters if p.ndim > 1], "weight_decay": 0.1}]
    groups += [{"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0}]
    adam = torch.optim.AdamW(groups, betas=(0.8, 0.95), eps=1e-4)
    for seed, rate in enumerate(_RATES):
        logprobs = [oracle.logprobs(each.prompt_ids, each.response_ids) for each in random_sequences(seed=seed)]
        oracle.gradients(-torch.cat(logprobs).mean())
        assert torch.nn.utils.clip_grad_norm_(parameters, 0.5) > 0.5
        for group in adam.param_groups:
            group["lr"] = rate
        adam.step()

    def moves(weights):
        return {name: weight - start[name] for name, weight in weights.items()}

    assert_close_by_tensor(moves(ranks(size).run(_train, tiny_model(), ep)[0]), moves(oracle.weights()), 1e-3)


@pytest.mark.parametrize("dtype", [pytest.param(torch.bfloat16, marks=pytest.mark.gpu), torch.float32], ids=str)
@pytest.mark.parametrize(
    "mode", [{}, {"offload": {"optimizer": True}}, {"lora": {"rank": 4}}], ids=["plain", "offloaded", "lora"]
)
def test_an_update_at_rate_zero_keeps_the_loaded_weights(ranks, tiny_model, mode, dtype):
    def update():
        trainer = make_trainer(tiny_model(), make_recipe(**mode), dtype=dtype)
        supervised_update(trainer, random_sequences(), 0.0, 100)
        return whole_weights(trainer)

    loaded = {name: weight.to(dtype) for name, weight in Oracle(tiny_model()).weights().items()}
    assert_identical(ranks(1).run(update)[0], loaded)


def test_master_weights_keep_updates_too_small_for_bfloat16(ranks, tiny_model):
    def update():
        trainer = make_trainer(tiny_model(), dtype=torch.bfloat16)
        before = whole_weights(trainer)["model.norm.weight"]
        supervised_update(trainer, random_sequences(), 1e-6, 100)
        master = optimizer_view(trainer, lambda span: span.master)["model.norm.weight"]
        return before, whole_weights(trainer)["model.norm.weight"], master

    ((before, after, master),) = ranks(1).run(update)
    assert torch.equal(before, after)
    assert ((master - before).abs() - 1e-6).abs().max() < 2e-7


def test_frozen_parameters_hold_no_gradient_or_state_and_never_move(ranks, tiny_model):
    def update():
        recipe = make_recipe(
            model={"freeze": ["*.experts.*"]}, router={"freeze_after": 0}, optimizer={"weight_decay": 0.5}
        )
        trainer = make_trainer(tiny_model(), recipe)
        supervised_update(trainer, random_sequences(), 1e-2, 100)
        for name, parameter in trainer.parameters.items():
            assert (parameter.grad is None and not hasattr(parameter, "main_grad")) == (".mlp." in name), name
        states = [span.state for span in trainer.optimizer.spans]
        trained = sum(p.numel() for name, p in trainer.parameters.items() if ".mlp." not in name)
        assert sum(state["exp_avg"].numel() for state in states) == trained
        return whole_weights(trainer)

    before, (after,) = Oracle(tiny_model()).weights(), ranks(1).run(update)
    assert {name for name in before if torch.equal(before[name], after[name])} == {n for n in before if ".mlp." in n}


def _update_with_a_fault_on_rank_1(folder, layout, value):
    trainer = make_trainer(folder, ep=layout)
    before = {name: parameter.detach().clone() for name, parameter in trainer.parameters.items()}
    trainer.backward([MicroBatch.pack(random_sequences())], [RouterInputs()], 1.0, lambda _, s: s.logprobs.sum())
    if parallel.rank() == 1:  # in an expert, whose gradient no other rank sees
        expert = next(parameter for name, parameter in trainer.parameters.items() if "experts.down_proj" in name)
        expert.main_grad.view(-1)[0] = value
    norm = trainer.optimizer.step(1e-2)
    assert_identical(trainer.parameters, before)
    assert not any(moment.any() for span in trainer.optimizer.spans for moment in span.state.values())

    supervised_update(trainer, random_sequences(), 1e-2, 100)
    whole_weights(trainer)  # finishes gathering them
    assert all(p.isfinite().all() and not torch.equal(p, before[name]) for name, p in trainer.parameters.items())
    return norm


@pytest.mark.parametrize(
    ("layout", "value"),
    [(Layout(2, 2), math.nan), (Layout(2, 2, tensor=2), math.inf), (Layout(2, 1, pipeline=2), math.nan)],
    ids=str,
)
def test_a_non_finite_gradient_on_one_rank_skips_the_update_on_all_and_the_next_works(ranks, tiny_model, layout, value):
    assert not any(map(math.isfinite, ranks(2).run(_update_with_a_fault_on_rank_1, tiny_model(), layout, value)))
