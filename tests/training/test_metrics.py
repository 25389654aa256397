import torch

from moerl.training.metrics import MetricAccumulator


def test_how_a_metric_is_reduced_follows_from_how_it_was_added_and_not_from_its_name():
    accumulator = MetricAccumulator()
    for _ in range(4):
        accumulator.average("policy/floor_loss", torch.full((25,), 0.5))
        accumulator.average("entropy/floor_share", torch.full((25,), 0.5))
        accumulator.total("policy/floor", torch.tensor(3.0), "loss")
        accumulator.total("policy/floor_tokens", torch.tensor(3), "count")
    assert accumulator.metrics(updates=2) == {
        "policy/floor_loss": 0.5,
        "entropy/floor_share": 0.5,
        "policy/floor": 6.0,
        "policy/floor_tokens": 12,
    }
