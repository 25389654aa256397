"""Intervals against scipy, and their coverage in seeded simulation. Run with `-s` to see the figures."""

import itertools

import numpy as np
import pytest
from scipy import stats

from moerl.analysis.evaluation import between_seeds, detectable_difference, mean_over_problems, paired, pass_at_k

TRIALS = 3000


def covers(interval, truth):
    return interval[0] <= truth <= interval[1]


def chances(rng, accuracy, problems):
    """Problems differ widely in difficulty, as real ones do."""
    return rng.beta(accuracy, 1 - accuracy, (TRIALS, problems))


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_correct_response():
    assert pass_at_k(10, 3, 5) == pytest.approx(0.9167, abs=1e-4)
    for correct, k in itertools.product(range(7), range(1, 7)):
        subsets = list(itertools.combinations(range(6), k))
        assert pass_at_k(6, correct, k) == pytest.approx(np.mean([min(subset) < correct for subset in subsets]))


@pytest.mark.parametrize("correct", [0, 1, 17, 40])
def test_binary_scores_get_wilsons_interval(correct):
    estimate = mean_over_problems([1] * correct + [0] * (40 - correct))
    assert estimate.interval == pytest.approx(tuple(stats.binomtest(correct, 40).proportion_ci(method="wilson")))


def test_unbounded_scores_and_seeds_get_students_and_welchs():
    first, second = np.random.default_rng(0).normal(3, [[1], [4]], (2, 6))
    assert mean_over_problems(first).interval == pytest.approx(tuple(stats.ttest_1samp(first, 0).confidence_interval()))
    for ours, theirs in (
        (between_seeds(first[:3], second, 1e-3), stats.ttest_ind(second, first[:3], equal_var=False)),
        (between_seeds([0.0], second, 1e-3), stats.ttest_1samp(second, 0)),
    ):
        assert (ours.p_value, *ours.interval) == pytest.approx((theirs.pvalue, *theirs.confidence_interval()))


@pytest.mark.integration
@pytest.mark.parametrize(("problems", "samples"), [(30, 1), (30, 16), (100, 4), (500, 1), (500, 8)])
@pytest.mark.parametrize("accuracy", [0.2, 0.45, 0.85])
def test_intervals_of_accuracy_cover_93_to_97_percent(problems, samples, accuracy):
    rng = np.random.default_rng(0)
    truths = accuracy + rng.uniform(-0.05, 0.05, (TRIALS, 1))  # or the steps of a discrete score would decide it
    scores = rng.binomial(samples, chances(rng, truths, problems)) / samples
    coverage = np.mean(
        [covers(mean_over_problems(trial).interval, true) for trial, true in zip(scores, truths, strict=True)]
    )
    print(f"coverage {coverage:.3f}")
    assert 0.93 <= coverage <= 0.97


@pytest.mark.parametrize(("problems", "chance"), [(32, 0.05), (100, 0.02), (500, 0.004)])
@pytest.mark.parametrize(("usual", "rare"), [(0.1, 1), (0.9, 0), (0.5, 1)])
def test_partial_credit_does_not_hide_a_rare_score(problems, chance, usual, rare):
    scores = np.where(np.random.default_rng(0).random((TRIALS, problems)) < chance, rare, usual)
    truth = usual + chance * (rare - usual)
    coverage = np.mean([covers(mean_over_problems(trial).interval, truth) for trial in scores])
    print(f"coverage {coverage:.3f}")
    assert coverage >= 0.93


def test_intervals_of_pass_at_k_cover_93_to_97_percent():
    rng, table = np.random.default_rng(0), np.array([pass_at_k(8, correct, 4) for correct in range(9)])
    truth = 1 - stats.beta(0.7, 0.3).moment(4)
    scores = table[rng.binomial(8, chances(rng, 0.3, 200))]
    assert 0.93 <= np.mean([covers(mean_over_problems(trial).interval, truth) for trial in scores]) <= 0.97


@pytest.mark.integration
@pytest.mark.parametrize(("problems", "samples"), [(30, 1), (30, 8), (100, 1), (500, 1), (500, 4)])
@pytest.mark.parametrize("mended", [0, 0.2])
def test_paired_intervals_cover_and_equal_models_seldom_differ(problems, samples, mended):
    rng = np.random.default_rng(1)
    first = chances(rng, 0.4, problems)
    scores = (rng.binomial(samples, chance) / samples for chance in (first, first + mended * (1 - first)))
    results = list(map(paired, *scores))
    coverage = np.mean([covers(result.interval, 0.6 * mended) for result in results])
    print(f"coverage {coverage:.3f}")
    assert 0.93 <= coverage <= 0.97
    assert all((result.p_value < 0.05) != covers(result.interval, 0) for result in results)
    assert mended or np.mean([result.p_value < 0.05 for result in results]) <= 0.06


@pytest.mark.parametrize("seeds", [(3, 3), (5, 5), (4, 10), (1, 4)])
def test_equal_recipes_seldom_differ_although_their_seeds_do(seeds):
    rng = np.random.default_rng(2)
    arms = (rng.normal(0.5, 0.05 * (count > 1), (TRIALS, count)) for count in seeds)
    false = np.mean([between_seeds(*pair, 1 / 500).p_value < 0.05 for pair in zip(*arms, strict=True)])
    print(f"false differences {false:.3f}")
    assert 0.03 <= false <= 0.06


def test_a_detectable_difference_is_found_four_times_in_five():
    rng = np.random.default_rng(3)
    effect = detectable_difference(mean_over_problems([0, 1] * 250))
    first, second = (rng.binomial(1, 0.5 + side * effect / 2, (TRIALS, 500)) for side in (-1, 1))
    assert np.mean([result.p_value < 0.05 for result in map(paired, first, second)]) == pytest.approx(0.8, abs=0.03)
    # Miller (2024): with a variance of 1/9, three points take 969 problems.
    assert paired(np.zeros(900), [1 / 3, -1 / 3] * 450).units_needed(900, 0.03) == pytest.approx(969, abs=3)


def test_a_few_disagreements_prove_nothing():
    assert paired([0] * 4, [1] * 4).p_value > 0.02 and paired([0] * 500, [1] * 3 + [0] * 497).p_value > 0.1
    assert paired([1, 0], [1, 0]).p_value == 1
