import math
from statistics import NormalDist

import carry_benchmark
import pytest
import torch
from transformers import AutoModelForCausalLM


def test_the_models_lengths_are_log_normal(tmp_path):
    carry_benchmark.write_model(tmp_path)
    tokens = 1 + 8 * torch.arange(carry_benchmark.LONGEST - 1) + torch.randint(8, (carry_benchmark.LONGEST - 1,))
    with torch.no_grad():
        chances = AutoModelForCausalLM.from_pretrained(tmp_path)(tokens[None]).logits[0].softmax(-1)
    next_position = chances[:, 1:].unflatten(1, (-1, 8)).sum(-1).diagonal(offset=1)
    assert (chances[:, 0] + next_position).min() > 0.9999
    log_length = NormalDist(math.log(carry_benchmark.MEDIAN), carry_benchmark.SIGMA)
    for length in (8, 40, 128, 504):
        assert next_position[:length].prod().item() == pytest.approx(1 - log_length.cdf(math.log(length)), rel=0.02)
