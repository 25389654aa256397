import json
import random
import statistics

import numpy as np
import pytest

from moerl.objectives.advantages import group_advantages
from moerl.rewards.grader import overlong_penalty

KINDS = ["zscore", "mean", "rloo"]


@pytest.mark.parametrize("kind", KINDS)
def test_advantages_match_verl(shared_file, kind):
    reference = json.loads(shared_file("reference/objectives.json").read_text())
    actual = group_advantages(reference["rewards"], reference["groups"], kind)
    assert actual == pytest.approx(reference["advantages"][kind], abs=1e-9)


def test_the_overlong_penalty_rises_over_the_buffer_as_in_dapo():
    lengths = (1, 16384, 17408, 20480)
    assert [overlong_penalty(length, 20480, 0.2) for length in lengths] == pytest.approx([0, 0, 0.25, 1])
    assert overlong_penalty(20480, 20480, 0) == 0


@pytest.mark.parametrize("reward", [0.35, 0.1, 1e9 / 3])
@pytest.mark.parametrize("size", [1, 3, 7, 8])
@pytest.mark.parametrize("kind", KINDS)
def test_tied_rewards_give_exactly_zero(reward, size, kind):
    assert group_advantages([reward] * size, [0] * size, kind) == [0.0] * size


@pytest.mark.parametrize("gap", [1.0, 1e-7, 1e-16])
@pytest.mark.parametrize("kind", KINDS)
def test_seven_against_one_stays_bounded(gap, kind):
    assert np.abs(group_advantages([0.35] * 7 + [0.35 + gap], [0] * 8, kind)).max() < 8**0.5


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", KINDS)
def test_advantages_follow_group_ids_not_order_or_size(seed, kind):
    rng = random.Random(seed)
    samples = [(group, rng.random()) for group, size in enumerate((8, 7, 2, 8)) for _ in range(size)]
    rng.shuffle(samples)
    groups, rewards = map(list, zip(*samples, strict=True))
    for (group, reward), advantage in zip(samples, group_advantages(rewards, groups, kind), strict=True):
        in_group = [other for number, other in samples if number == group]
        expected = {
            "zscore": (reward - statistics.mean(in_group)) / (statistics.stdev(in_group) + 1e-6),
            "mean": reward - statistics.mean(in_group),
            "rloo": reward - (sum(in_group) - reward) / (len(in_group) - 1),
        }
        assert advantage == pytest.approx(expected[kind])
