import math
import random

import numpy as np
import pytest

from moerl.batch import ExpertSpread, MicroBatch, TokenSequence, divide_step, divide_update
from moerl.batch.division import balanced_bins
from moerl.runtime.job import Layout
from moerl.training.step import learning_rates
from tests.support.models import EXPERTS
from tests.support.training import grouped_sequences, lopsided_sequences, make_recipe, random_sequences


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


@pytest.mark.parametrize("share_prompts", [False, True])
def test_each_sequence_reads_its_own_routes_which_packing_has_not_copied(share_prompts):
    sequences = grouped_sequences((1, 13, 7), (1, 1), (4, 6))
    batch = MicroBatch.pack(sequences, None, share_prompts)
    assert np.array_equal(batch.routes[batch.reads], np.concatenate([each.routes for each in sequences]))
    assert all(any(np.shares_memory(part, each.routes) for each in sequences) for part in batch.stacked_routes.parts)


def rounds_of(sequences, ranks, max_tokens, spread):
    """The slots of the sequences that each expert-parallel group works on at once."""
    shares = divide_update(sequences, ranks, max_tokens, spread=spread)
    return [
        [slot for batch in batches for slot in batch.slots.tolist()]
        for first in range(0, ranks, 2)
        for batches in zip(*(share.micro_batches for share in shares[first : first + 2]), strict=True)
    ]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("layout", [Layout(2, 2), Layout(4, 2)], ids=["ep2", "dp2-ep2"])
def test_sequences_that_favour_different_ranks_experts_run_together(layout, seed):
    sides = random.Random(seed).sample([0, 1] * 12, 24)
    by_size, by_routes = (
        rounds_of(lopsided_sequences(sides), layout.data, 30, spread)
        for spread in (None, ExpertSpread.of(EXPERTS, layout))
    )
    assert sorted(slot for slots in by_routes for slot in slots) == list(range(24))
    assert {sum(sides[slot] for slot in slots) for slots in by_routes} == {1}
    assert {sum(sides[slot] for slot in slots) for slots in by_size} != {1}


def test_even_experts_are_not_bought_with_uneven_tokens_and_fillers_stay_last():
    sequences = lopsided_sequences([0, 0], 30) + lopsided_sequences([1, 1, 0], 20)
    rounds = rounds_of(sequences, 2, 30, ExpertSpread.of(EXPERTS, Layout(2, 2)))
    assert sorted(rounds[0]) == [0, 1] and list(map(len, rounds)) == [2, 2, 1]


@pytest.mark.parametrize(
    ("layout", "batches"),
    [
        (Layout(8, 8), 8),
        (Layout(8, 1), 1),
        (Layout(8, 4, pipeline=2), 4),
        (Layout(8, 8, tensor=2, context=2), 2),
        (Layout(8, 2, tensor=4), 1),
    ],
    ids=str,
)
def test_a_round_has_a_micro_batch_for_each_data_rank_of_an_expert_group(layout, batches):
    assert ExpertSpread.of(128, layout).batches == batches == len(set(map(layout.data_rank, range(layout.expert))))


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"warmup_steps": 2}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"warmup_steps": 1, "schedule": "cosine", "min_lr": 0.2}, [0.5, 1, 1, 0.88284, 0.6, 0.31716]),
        ({"warmup_steps": 3, "schedule": "cosine"}, [1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1]),
    ],
)
@pytest.mark.parametrize("train", [{"updates_per_step": 2}, {"updates_per_step": 1, "passes": 2}], ids=str)
def test_the_schedule_advances_once_for_each_update(optimizer, expected, train):
    recipe = make_recipe(optimizer={"lr": 1.0} | optimizer, train={"steps": 3} | train)
    assert [rate for step in (1, 2, 3) for rate in learning_rates(recipe, step)] == pytest.approx(expected, abs=1e-5)
