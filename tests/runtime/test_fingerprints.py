"""Fingerprints of what vLLM stores in another form than the trainer, or copies among its ranks."""

import pytest
import torch

from moerl.runtime.fingerprints import combine_shards, decay_rates, fingerprints, served_fingerprints
from moerl.training.verification import check_weights

LAYER = "model.layers.0.mixer."


def fault(sent, by_rank, copies=None):
    shards = [served_fingerprints(held, None, torch.float32, copies) for held in by_rank]
    return check_weights("now", "vLLM", combine_shards(shards), [fingerprints(sent.items())]).fault


def test_decay_rates_stand_for_their_logarithms():
    a_log = torch.linspace(-3, 2, 8)
    sent = {f"{LAYER}A_log": a_log}
    assert fault(sent, [sent]) is None and fault(sent, [{f"{LAYER}A": decay_rates(a_log)}]) is None
    a_log = a_log.index_add(0, torch.tensor([4]), torch.tensor([1e-5]))
    assert "A_log" in fault(sent, [{f"{LAYER}A": decay_rates(a_log)}])


def test_a_convolution_adds_up_over_the_ranks_that_divide_its_channels():
    name, taps = f"{LAYER}conv1d.weight", torch.arange(24.0).view(6, 1, 4)
    assert fault({name: taps}, [{name: part} for part in taps.chunk(2)]) is None
    assert name in fault({name: taps}, [{name: taps[:3]}, {name: taps[2:5]}])


@pytest.mark.parametrize("wrong_rank", range(4))
def test_rows_that_several_ranks_hold_count_once_and_each_copy_is_checked(wrong_rank):
    name, generator = f"{LAYER}qkv_proj.weight", torch.Generator().manual_seed(0)
    queries, keys = torch.randn(2, 8, 3, generator=generator)
    sent = {f"{LAYER}q_proj.weight": queries, f"{LAYER}k_proj.weight": keys}
    by_rank = [{name: torch.cat([own, keys.chunk(2)[rank // 2]])} for rank, own in enumerate(queries.chunk(4))]
    copies = {name: [(2, 1), (4, 2)]}
    assert fault(sent, by_rank, copies) is None and fault(sent, by_rank) is not None
    by_rank[wrong_rank][name][-1, 0] += 1e-4
    assert "k_proj" in fault(sent, by_rank, copies)
