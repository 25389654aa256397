import pytest
import torch

from moerl.batch import MicroBatch, RankBatch, TokenSequence, UpdateTotals
from moerl.objectives.router import Jitter

SEQUENCES = [TokenSequence([1] * 20, [2] * 31, group=group) for group in (0, 0, 1)]


def noise(slots, seed=0, layer=0, device="cpu"):
    batch = MicroBatch.pack([SEQUENCES[slot] for slot in slots], slots)
    share = RankBatch([batch], UpdateTotals.of(SEQUENCES)).to(device)
    return Jitter(share.micro_batches[0], share.totals, seed, 512, 0.5)(layer).view(len(slots), 50, 512).cpu()


def test_a_groups_prompt_has_one_noise_and_each_response_its_own():
    first, second, other_group = noise([0, 1, 2])
    assert (first == second).all(-1).tolist() == [True] * 20 + [False] * 30
    assert not (first == other_group).all(-1).any()


@pytest.mark.gpu
def test_neither_packing_nor_the_device_changes_it():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.testing.assert_close(noise([2, 0], device=device), noise([0, 1, 2])[[2, 0]])


def test_it_is_gaussian_and_uncorrelated_over_tokens_channels_layers_and_seeds():
    drawn = noise([0])[0] / 0.5
    expected = torch.special.ndtr(drawn.flatten().sort().values)
    assert (
        expected - torch.linspace(0, 1, drawn.numel())
    ).abs().max() < 1.95 / drawn.numel() ** 0.5  # Kolmogorov's 0.1%
    others = [
        drawn.roll(1, 0),
        drawn.roll(1, 1),
        drawn.roll(4, 1),
        2 * noise([0], seed=1)[0],
        2 * noise([0], layer=1)[0],
    ]
    assert all((drawn * other).mean().abs() < 4 / drawn.numel() ** 0.5 for other in others)
