"""The CPU's attention and experts, against float64 formulas."""

import pytest
import torch
import torch.nn.functional as F

from moerl.vllm_plugin import cpu_ops

HEADS, KV_HEADS, HEAD_DIM, BLOCK, SCALE = 4, 2, 8, 4, 0.4
# Each row's length and new tokens: a first chunk, later ones, and decoding rows within and beyond the window.
ROWS = [(13, 13), (22, 3), (9, 3), (2, 1), (23, 1)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def attention(query, keys, values, window, sinks):
    """Of one token, the last of `keys`."""
    seen = slice(-window if window > 0 else None, None)
    keys, values = (part[seen].double().repeat_interleave(HEADS // KV_HEADS, 1) for part in (keys, values))
    weights = (SCALE * (keys * query).sum(-1)).exp()
    total = weights.sum(0) + (0 if sinks is None else sinks.double().exp())
    return ((weights / total)[..., None] * values).sum(0)


@pytest.mark.parametrize("window", [-1, 1, 6])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_attention_keeps_to_its_window_and_reads_no_slot_outside_it(window, has_sinks):
    sinks, table = torch.randn(HEADS) if has_sinks else None, torch.randperm(6 * len(ROWS)).view(-1, 6).int()
    caches = torch.full((2, table.numel(), KV_HEADS, BLOCK, HEAD_DIM), torch.nan)
    queries, expected = [], []
    for blocks, (length, new) in zip(table, ROWS, strict=True):
        keys, values = torch.randn(2, length, KV_HEADS, HEAD_DIM)
        kept = torch.arange(max(0, length - new - window + 1) if window > 0 else 0, length)
        slots = blocks[kept // BLOCK] * BLOCK + kept % BLOCK
        cpu_ops.cpu_attn_reshape_and_cache(keys[kept], values[kept], *caches, slots)
        for end in range(length - new + 1, length + 1):
            queries.append(torch.randn(HEADS, HEAD_DIM))
            expected.append(attention(queries[-1], keys[:end], values[:end], window, sinks))

    lengths, counts = torch.tensor(ROWS, dtype=torch.int32).T
    out, starts = torch.empty(len(queries), HEADS, HEAD_DIM), F.pad(counts.cumsum(0), (1, 0)).int()
    cpu_ops.cpu_attention_with_kv_cache(
        torch.stack(queries), *caches, out, starts, lengths, SCALE, True, None, window, table, 0.0, None, sinks
    )
    torch.testing.assert_close(out, torch.stack(expected).float())


def clamped_swiglu(inner):
    gate, up = inner[::2].clamp(max=7), inner[1::2].clamp(-7, 7)
    return (up + 1) * gate / (1 + (-1.702 * gate).exp())


ACTIVATIONS = {
    "silu": (12, lambda inner: F.silu(inner[:6]) * inner[6:]),
    "swigluoai": (12, clamped_swiglu),
    "relu2_no_mul": (6, lambda inner: inner.clamp(min=0) ** 2),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("has_biases", [False, True])
def test_experts_match_a_token_by_token_sum(activation, has_biases):
    rows, activate = ACTIVATIONS[activation]
    tokens, gates = 3 * torch.randn(9, 8), torch.rand(9, 2)  # large enough to reach the clamps
    experts = torch.rand(9, 3).argsort(1)[:, :2].int() * 2  # the odd experts and the last get no token
    up, down, up_bias, down_bias = (torch.randn(6, *shape) for shape in ((rows, 8), (8, 6), (rows,), (8,)))
    expected = torch.zeros(9, 8, dtype=torch.float64)
    for token, chosen, shares, total in zip(tokens.double(), experts, gates, expected, strict=True):
        for expert, share in zip(chosen, shares, strict=True):
            inner = activate(up[expert].double() @ token + has_biases * up_bias[expert])
            total += share * (down[expert].double() @ inner + has_biases * down_bias[expert])

    out, biases = torch.empty(9, 8), (up_bias, down_bias) if has_biases else (None, None)
    cpu_ops.cpu_fused_moe(out, tokens, up, down, *biases, gates, experts, False, activation, "vec")
    assert (out - expected).abs().max() < 1e-6 * expected.abs().max()


def test_an_activation_without_a_kernel_is_refused():
    tokens, weights, chosen = torch.ones(1, 2), torch.ones(1, 2, 2), torch.zeros(1, 1, dtype=torch.int32)
    with pytest.raises(NotImplementedError, match="gelu"):
        cpu_ops.cpu_fused_moe(tokens, tokens, weights, weights, None, None, chosen, chosen, False, "gelu", "vec")


def test_every_axis_of_multimodal_rope_counts_a_requests_tokens():
    positions, unused = torch.full((3, 5), -1), torch.zeros(3, dtype=torch.int32)
    requests, starts, computed = torch.tensor([2, 0]), torch.tensor([0, 1, 4]), torch.tensor([5, 0, 9])
    cpu_ops.prepare_mrope_positions_cpu(positions, unused, unused, requests, starts, unused, computed)
    assert positions.tolist() == [[9, 5, 6, 7, -1]] * 3
