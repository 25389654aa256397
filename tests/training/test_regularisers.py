"""Every term of an update, through the real trainer, against the formulas of `support.loss_terms`."""

from dataclasses import replace

import pytest
import torch

from moerl.backend import parallel
from moerl.batch import divide_update
from moerl.runs.directory import Progress
from moerl.training.step import Learner
from tests.support.loss_terms import (
    EVERYTHING,
    SEQUENCES,
    TERMS,
    THE_OTHERS,
    assert_matches_the_formulas,
    expected,
    make_policies,
    recipe_with,
    second_update,
)
from tests.support.models import LAYERS
from tests.support.oracle import assert_close_by_tensor, relative_errors
from tests.support.training import (
    make_recipe,
    make_trainer,
    optimizer_view,
    raw_gradients,
    whole_weights,
)


@pytest.fixture(scope="module")
def policies(tiny_model, tmp_path_factory):
    return make_policies(tiny_model(), tmp_path_factory)


@pytest.fixture(scope="module")
def plain_gradients(policies):
    return expected(policies, recipe_with([]))[0]


@pytest.mark.parametrize("name", TERMS)
def test_each_term_matches_its_formula_in_value_and_gradient(ranks, policies, plain_gradients, name):
    (actual,) = ranks(1).run(second_update, policies, recipe_with([name]))
    assert_matches_the_formulas(actual, policies, recipe_with([name]))
    assert max(relative_errors(actual[0], plain_gradients).values()) > 0.02, "the term must be large enough to see"


@pytest.mark.parametrize("replay", ["rollout", "trainer", "none"])
@pytest.mark.parametrize("names", [EVERYTHING, THE_OTHERS], ids=["everything", "the-other-variants"])
def test_all_terms_together_match_under_every_kind_of_replay(ranks, policies, names, replay):
    recipe = recipe_with(names, router={"replay": replay}, train={"recompute": True})
    assert_matches_the_formulas(ranks(2).run(second_update, policies, recipe, 42, 2)[0], policies, recipe)


@pytest.mark.parametrize("names", [EVERYTHING, THE_OTHERS], ids=["everything", "the-other-variants"])
@pytest.mark.slow
def test_with_all_terms_on_no_layout_or_split_changes_the_gradient(ranks, policies, names):
    def run(size, ep, max_tokens, recompute):
        recipe = recipe_with(names, entropy={"clip_cov_fraction": 0.05}, train={"recompute": recompute})
        return ranks(size).run(second_update, policies, recipe, max_tokens, ep)[0]

    first, first_metrics = run(1, 1, 1000, False)
    assert first_metrics["entropy/clip_cov_tokens"] == 3, "a draw from a larger band"
    layouts = [
        (*layout, tokens, recompute) for layout in ((1, 1), (2, 2)) for tokens in (42, 1000) for recompute in (0, 1)
    ]
    for size, ep, max_tokens, recompute in [*layouts[1:], (2, 1, 64, 0), (4, 2, 64, 1)]:
        gradients, metrics = run(size, ep, max_tokens, bool(recompute))
        assert_close_by_tensor(gradients, first, 1e-4)
        assert metrics == pytest.approx(first_metrics, rel=1e-3, abs=1e-6)


@pytest.mark.gpu
def test_all_terms_in_bfloat16_stay_near_their_formulas(ranks, policies):
    smooth = [name for name in EVERYTHING if "Cov" not in name]
    recipe = recipe_with(smooth, train={"recompute": True})
    tied = [replace(each, advantage=0.0) for each in SEQUENCES]  # rounding would decide which of them clip
    ((gradients, _),) = ranks(1).run(second_update, policies, recipe, sequences=tied, dtype=torch.bfloat16)
    assert_close_by_tensor(gradients, expected(policies, recipe, tied)[0], 0.15)


@pytest.mark.parametrize("name", ["gspo", "dr_grpo", "dapo", "cispo", "sapo"])
def test_zero_advantages_give_exactly_no_gradient_whatever_the_checkpoint_asks_for(ranks, policies, name):
    tied = [replace(each, advantage=0.0) for each in SEQUENCES]
    gradients, _ = ranks(2).run(second_update, policies, make_recipe(objective={"name": name}), 64, 2, tied)[0]
    assert not any(gradient.any() for gradient in gradients.values())


def _four_steps(folder, dtype, checkpoint):
    recipe = recipe_with(["z-loss"], router={"freeze_after": 2}, optimizer={"weight_decay": 0.5, "max_grad_norm": 1e9})
    trainer = make_trainer(folder, recipe, parallel.world_size(), dtype)
    shares, history = [divide_update(SEQUENCES, parallel.layout().data, 64)[parallel.data_rank()]], []
    for step in range(1, 5):
        metrics = Learner(trainer, recipe).step(shares, Progress(step), [1e-2]).metrics
        history.append((whole_weights(trainer), optimizer_view(trainer, lambda span: span.master), metrics))
        if step == 3:
            trainer.begin_checkpoint(checkpoint).result()
            trainer.load(checkpoint)
    return history, raw_gradients(trainer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.gpu), 2])
def test_a_router_frozen_after_a_warm_up_stays_bit_identical(ranks, tiny_model, tmp_path, size, dtype):
    if dtype == torch.float32 and torch.cuda.is_available():
        pytest.skip("no float32 kernels on a GPU")
    history, last_gradients = ranks(size).run(_four_steps, tiny_model(), dtype, tmp_path)[0]
    routers = {name for name in last_gradients if name.endswith("mlp.gate.weight")}

    def unchanged(first, second, copy):
        return {name for name in last_gradients if history[first][copy][name].equal(history[second][copy][name])}

    for copy in (0, 1):  # the model's weights, and their master copies
        assert unchanged(0, 1, copy) == set() and unchanged(1, 3, copy) == routers and len(routers) == LAYERS
    assert [metrics["router/frozen"] for *_, metrics in history] == [0, 0, 1, 1]
    others = torch.cat([gradient.flatten() for name, gradient in last_gradients.items() if name not in routers])
    assert history[-1][2]["optim/grad_norm"] == pytest.approx(others.norm().item(), rel=1e-4)
