import math
import random

import pytest

from moerl.batch import MicroBatch, TokenSequence, divide_step
from moerl.batch.division import balanced_bins
from moerl.training.step import learning_rates
from tests.support.training import make_recipe, random_sequences


def test_a_packed_batch_lines_each_target_up_with_the_position_before_it():
    batch = MicroBatch.pack(
        [TokenSequence([10, 11, 12], [13, 14]), TokenSequence([20], [21]), TokenSequence([30], [31, 32, 33])]
    )
    assert batch.tokens.tolist() == [10, 11, 12, 13, 20, 30, 31, 32]
    assert batch.positions.tolist() == [0, 1, 2, 3, 0, 0, 1, 2]
    assert batch.targets.tolist() == (batch.tokens[batch.scored] + 1).tolist() == [13, 14, 21, 31, 32, 33]
    assert batch.sequence.tolist() == [0, 0, 1, 2, 2, 2]


@pytest.mark.parametrize("seed", range(30))
def test_bins_hold_everything_once_within_budget_and_evenly(seed):
    rng = random.Random(seed)
    ranks, capacity = rng.choice([1, 2, 3, 8]), rng.randint(1, 500)
    longest = rng.randint(1, capacity)
    lengths = [rng.randint(1, longest) for _ in range(rng.randint(1, 200))]
    bins = balanced_bins(lengths, ranks, capacity)
    loads = [sum(lengths[index] for index in members) for members in bins]
    assert sorted(index for members in bins for index in members) == list(range(len(lengths)))
    assert len(bins) % ranks == 0 and max(loads) <= capacity
    assert max(loads) - min(loads) <= longest
    assert len(bins) <= 2 * math.ceil(sum(lengths) / capacity) + ranks


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize("max_tokens", [42, 1000])
def test_an_update_holds_the_same_whole_groups_under_any_layout(ranks, max_tokens):
    groups = [[TokenSequence(s.prompt_ids, s.response_ids, g) for s in random_sequences((3, 30))] for g in range(6)]
    for update, shares in enumerate(zip(*divide_step(groups, 3, ranks, max_tokens), strict=True)):
        held = [int(group) for share in shares for batch in share.micro_batches for group in batch.advantages]
        assert sorted(held) == [2 * update] * 2 + [2 * update + 1] * 2
        assert len({len(share.micro_batches) for share in shares}) == 1
        assert {(share.totals.sequences, share.totals.response_tokens) for share in shares} == {(4, 66)}


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"warmup_steps": 2}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"warmup_steps": 1, "schedule": "cosine", "min_lr": 0.2}, [0.5, 1, 1, 0.88284, 0.6, 0.31716]),
        ({"warmup_steps": 3, "schedule": "cosine"}, [1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1]),
    ],
)
def test_the_schedule_advances_once_for_each_update(optimizer, expected):
    recipe = make_recipe(optimizer={"lr": 1.0} | optimizer, train={"steps": 3, "updates_per_step": 2})
    assert [rate for step in (1, 2, 3) for rate in learning_rates(recipe, step)] == pytest.approx(expected, abs=1e-5)
