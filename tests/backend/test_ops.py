"""Triton's kernels against PyTorch's. Without --gpu, Triton's interpreter runs them."""

import pytest
import torch

from moerl.backend import ops, parallel
from moerl.backend.ops import fused, plain
from moerl.batch import divide_update
from tests.support.gradients import actual_gradients
from tests.support.oracle import assert_close_by_tensor
from tests.support.training import grouped_sequences

pytestmark = pytest.mark.gpu
ROWS = pytest.mark.parametrize("rows", [0, 1, 3])
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def connected(ranks):
    ranks(1).run(lambda: None)
    torch.manual_seed(0)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(parallel.device(), dtype)


def assert_alike(name, *arguments, changes=()):
    """Compares what they return, and the arguments at the indices `changes`."""
    results = []
    for module in (fused, plain):
        copies = [each.clone() if index in changes else each for index, each in enumerate(arguments)]
        returned = getattr(module, name)(*copies)
        returned = [returned] if torch.is_tensor(returned) else list(returned or ())
        results.append(returned + [copies[index] for index in changes])
    assert results[0]
    is_rounded = any(getattr(each, "dtype", each) is torch.bfloat16 for each in arguments)
    for actual, expected in zip(*results, strict=True):
        tolerance = 0.02 if is_rounded else 1e-5
        size = expected.abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * size)


@ROWS
@DTYPES
@pytest.mark.parametrize(("size", "half"), [(64, 32), (48, 6)])
def test_rotating(rows, dtype, size, half):
    heads, angles = random(rows, 3, 2 * size, dtype=dtype)[..., :size], random(rows, 1, half, dtype=dtype)
    for direction in (1, -1):
        assert_alike("rotate", heads, angles.cos(), angles.sin(), direction)


@ROWS
@DTYPES
def test_joining_attention(rows, dtype):
    outputs, log_sums = random(2, rows, 3, 48, dtype=dtype), random(2, 3, rows).mT * 10
    assert_alike("join_attention", outputs[0], log_sums[0], outputs[1], log_sums[1], changes=(0, 1))


@ROWS
@DTYPES
@pytest.mark.parametrize("width", [24, 2100])
def test_the_experts_passes(rows, dtype, width):
    places = torch.randperm(rows * 3, device=parallel.device()).view(rows, 3)
    assert_alike("sum_rows", random(rows * 3, width, dtype=dtype), places)
    gate_up, weights = random(rows, 2 * width, dtype=dtype) * 4, random(rows)
    for kind, inner in (("swiglu", gate_up), ("clamped swiglu", gate_up), ("squared relu", gate_up[:, :width])):
        assert_alike("activate", inner, weights, kind)
        assert_alike("activate_backward", random(rows, width, dtype=dtype), inner, weights, kind)


@ROWS
@pytest.mark.parametrize("width", [37, 4500])
def test_the_heads_passes(rows, width):
    logits, scale = random(rows, width) * 9 - 100, 0.7
    places = torch.tensor([0, width - 1, -1, width, 5, 5], device=parallel.device()).repeat(rows, 1)
    picked, summary = random(rows, 6), random(2, rows)
    for module in (fused, plain):
        outputs = picked.clone(), summary.clone()
        module.summarise_logits(logits.clone(), scale, places, *outputs)
        exact = logits.double() * scale
        expected = torch.stack([exact.logsumexp(1), torch.special.entr(exact.softmax(1)).sum(1)]).float()
        torch.testing.assert_close(outputs[1], expected, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(outputs[0][:, [0, 1, 4]], exact[:, [0, -1, 5]].float())
        assert torch.equal(outputs[0][:, 2:4], picked[:, 2:4])
    for grad_entropy in (None, random(rows)):
        grads = [
            module.logits_backward(logits.clone(), scale, places, expected, picked, grad_entropy, torch.float32)
            for module in (fused, plain)
        ]
        torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)


@DTYPES
@pytest.mark.parametrize("step", [(1, 0.1, 0.9, 0.999, 1e-8, 0, 1), (7, 0.3, 0.8, 0.95, 1e-2, 0.1, 0.25)])
def test_adamw(dtype, step):
    gradient, master, mean, root = random(4, 2101)
    states = [[master.to(dtype, copy=True), master.clone(), mean.clone(), root**2] for _ in range(2)]
    for module, (values, *state) in zip((fused, plain), states, strict=True):
        module.adamw(values, gradient.clone(), *state, plain.AdamStep(*step))
        torch.testing.assert_close(values, state[0].to(dtype))
    torch.testing.assert_close(states[0][1:], states[1][1:])


def test_the_kernels_change_no_gradient_of_a_model(ranks, tiny_model, monkeypatch):
    shares = divide_update(grouped_sequences((3, 4)), 1, 1000, share_prompts=True)
    dtype, tolerance = (torch.bfloat16, 0.05) if torch.cuda.is_available() else (torch.float32, 1e-4)
    gradients = []
    for module in (fused, plain):
        monkeypatch.setattr(ops, "active", module)
        gradients += ranks(1).run(actual_gradients, tiny_model(), shares, 1, dtype)
    assert_close_by_tensor(*gradients, tolerance)
