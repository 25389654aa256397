"""Several passes over a batch, against a step that is given the same updates again as new ones."""

import pytest

from moerl.backend import parallel
from moerl.batch import divide_step
from moerl.runtime.job import Layout
from tests.support.gradients import train_step
from tests.support.layouts import PP
from tests.support.marks import slow
from tests.support.oracle import assert_close_by_tensor
from tests.support.training import make_recipe, make_trainer, random_sequences, whole_weights, with_candidates

SECTIONS = {
    "optimizer": {"eps": 1e-4},
    "objective": {"name": "dapo", "clip_low": 0.05, "clip_high": 0.05},
    "entropy": {"kl_cov_fraction": 0.1, "bonus_coef": 0.1},
    "mismatch": {"score_centering": True},
    "router": {"shift_coef": 1.0, "kl_coef": 1.0, "kl_anchor": "old"},
}


def _step(folder, layout, updates, passes, copies):
    recipe = make_recipe(train={"updates_per_step": updates * copies, "passes": passes}, **SECTIONS)
    groups = [[with_candidates(each, 0) for each in random_sequences((5, 30), seed)] for seed in range(2)]
    trainer, rates = make_trainer(folder, recipe, layout), [1e-3 / (1 + at) for at in range(updates * passes * copies)]
    shares = divide_step(groups, updates, layout.data, 64)[parallel.data_rank()]
    return train_step(trainer, shares * copies, recipe, rates), whole_weights(trainer)


@pytest.mark.parametrize(("layout", "updates"), [(Layout(), 1), slow(Layout(2, 2), 2), slow(PP, 2)], ids=str)
def test_a_later_pass_trains_against_the_policy_that_the_step_began_with(ranks, tiny_model, layout, updates):
    (metrics, weights), (expected_metrics, expected) = (
        ranks(layout.ranks).run(_step, tiny_model(), layout, updates, *counts)[0] for counts in ((2, 1), (1, 2))
    )
    assert_close_by_tensor(weights, expected, 1e-6)
    assert metrics == pytest.approx(expected_metrics, rel=1e-4, abs=1e-6)
    assert metrics["policy/clip_fraction"] > 0 and metrics["router/kl_loss"] > 0


def test_a_step_applies_the_fixed_entropy_coefficient(ranks, tiny_model):
    def metrics(coefficient):
        recipe = make_recipe(entropy={"bonus_coef": coefficient})
        (shares,) = divide_step([random_sequences()], 1, 1, 64)
        return train_step(make_trainer(tiny_model(), recipe), shares, recipe, [0.0])

    (plain,), (rewarded,) = (ranks(1).run(metrics, coefficient) for coefficient in (0.0, 0.25))
    assert plain["policy/loss"] - rewarded["policy/loss"] == pytest.approx(0.25 * plain["policy/entropy"], rel=1e-5)
