"""The CPU's recurrent layers, against their definitions in float64, one token at a time."""

import pytest
import torch
import torch.nn.functional as F

from moerl.vllm_plugin import cpu_recurrent_ops as ops

HEADS, GROUPS, KEY_DIM, VALUE_DIM, TAPS, TOKENS = 4, 2, 6, 5, 4, 150
# One head hardly forgets, so that a lost state shows, and one forgets at once.
A_LOG = torch.tensor([-6.0, -3.0, -1.0, 4.0])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(found, expected):
    assert (found - expected).abs().max() < 1e-5 * expected.abs().max()


def convolved(tokens, taps, bias=0):
    padded = F.pad(tokens.double(), (0, 0, TAPS - 1, 0))
    return F.silu(bias + sum(padded[tap : tap + len(tokens)] * taps[:, tap] for tap in range(TAPS)))


def test_a_convolution_goes_on_from_each_rows_own_history():
    tokens, taps, bias = torch.randn(2, 7, 3), torch.randn(3, TAPS), torch.randn(3)
    histories, slots = torch.zeros(4, 3, TAPS - 1), torch.tensor([[3], [1]], dtype=torch.int32)
    steps = [
        ops.causal_conv1d_update_cpu_vec(x, histories, taps, bias, "silu", slots, None, 0) for x in tokens.unbind(1)
    ]
    assert_close(torch.stack(steps, 1), torch.stack([convolved(row, taps, bias) for row in tokens]))


def mamba(x, steps, b, c, skip):
    state, reads = torch.zeros(HEADS, VALUE_DIM, KEY_DIM, dtype=torch.float64), []
    group = torch.arange(HEADS) // (HEADS // GROUPS)
    for value, step, key, query in zip(x.double(), steps.double(), b[:, group], c[:, group], strict=True):
        state = state * (-step * A_LOG.exp()).exp()[:, None, None] + (step[:, None] * value)[..., None] * key[:, None]
        reads.append((state * query[:, None]).sum(-1) + skip[:, None] * value)
    return torch.stack(reads)


def test_mamba_scans_packed_rows_in_pieces_and_then_steps():
    x, raw_steps = torch.randn(2, TOKENS, HEADS, VALUE_DIM), torch.randn(2, TOKENS, HEADS)
    (b, c), (skip, bias) = torch.randn(2, 2, TOKENS, GROUPS, KEY_DIM), torch.randn(2, HEADS)
    steps, a = F.softplus(raw_steps + bias), -A_LOG.exp()
    expected = torch.stack([mamba(x[row], steps[row], b[row], c[row], skip) for row in range(2)])

    states = torch.zeros(2, HEADS, VALUE_DIM, KEY_DIM)
    for first, second in ((slice(1), slice(140)), (slice(1, 149), slice(140, 149))):
        wanted, *packed = (torch.cat([part[0, first], part[1, second]]) for part in (expected, x, steps, b, c))
        out, starts = torch.empty(wanted.shape), torch.tensor([0, len(x[0, first]), len(wanted)])
        ops.mamba_chunk_scan_fwd_cpu(out, states, *packed[:2], a, *packed[2:], skip, None, starts, None, None)
        assert_close(out, wanted)

    cache, slots = torch.full((4, *states.shape[1:]), torch.nan), torch.tensor([[3], [1]], dtype=torch.int32)
    cache[slots[:, 0]] = states
    step, skip, bias = (part[..., None].expand(*part.shape, VALUE_DIM) for part in (raw_steps[:, -1], skip, bias))
    inputs = x[:, -1], step, a[:, None, None].expand(-1, VALUE_DIM, KEY_DIM), b[:, -1], c[:, -1], skip, None, bias
    out = torch.empty(2, HEADS, VALUE_DIM)
    ops.selective_state_update_cpu(cache, *inputs, True, slots, slots - 1, 0, out, None, None)
    assert_close(out, expected[:, -1])
    read = (cache[[2, 0]] * c[:, -1].repeat_interleave(HEADS // GROUPS, 1)[:, :, None]).sum(-1)
    assert_close(read + skip * x[:, -1], expected[:, -1])


def delta_net(tokens, b, a, taps, bias):
    query, key, value = convolved(tokens, taps).split([GROUPS * KEY_DIM, GROUPS * KEY_DIM, HEADS * VALUE_DIM], 1)
    query, key = (part.unflatten(1, (GROUPS, -1)) for part in (query, key))
    query, key = (part / (part.square().sum(-1, keepdim=True) + 1e-6).sqrt() for part in (query, key))
    kept, strength = (-A_LOG.exp() * F.softplus(a.double() + bias)).exp(), b.double().sigmoid()
    reads = torch.empty(len(tokens), HEADS, VALUE_DIM, dtype=torch.float64)
    for head, values in enumerate(value.chunk(HEADS, 1)):
        state, group = torch.zeros(VALUE_DIM, KEY_DIM, dtype=torch.float64), head // (HEADS // GROUPS)
        for t, k in enumerate(key[:, group]):
            erased = torch.eye(KEY_DIM) - strength[t, head] * k.outer(k)
            state = kept[t, head] * state @ erased + strength[t, head] * values[t].outer(k)
            reads[t, head] = state @ query[t, group] / KEY_DIM**0.5
    return reads


@pytest.mark.parametrize("first_piece", [1, 2, 64, 130])
def test_the_delta_rule_starts_in_a_dirty_slot_resumes_and_decodes(first_piece):
    channels = 2 * GROUPS * KEY_DIM + HEADS * VALUE_DIM
    inputs = torch.randn(2, TOKENS, channels), *torch.randn(2, 2, TOKENS, HEADS)
    taps, bias, slots = torch.randn(channels, TAPS), torch.randn(HEADS), [2, 0]
    caches = (torch.full((3, *shape), torch.nan) for shape in ((channels, TAPS - 1), (HEADS, VALUE_DIM, KEY_DIM)))
    net, found = ops.DeltaNet(taps, A_LOG, bias, *caches), torch.empty(2, TOKENS, HEADS, VALUE_DIM)
    for piece, resumes in ((slice(first_piece), False), (slice(first_piece, 140), True)):
        for row, slot in enumerate(slots):
            found[row, piece] = net.prefill(*(part[row, piece] for part in inputs), slot, resumes)
    for token in range(140, TOKENS):
        found[:, token] = net.decode(*(part[:, token] for part in inputs), torch.tensor(slots))
    assert_close(found, torch.stack([delta_net(*row, taps, bias) for row in zip(*inputs, strict=True)]))
