"""The recurrent layers' operators: the reference against token-by-token formulas, and the kernels against it."""

import builtins
import json
import os
import subprocess
import sys
from collections import Counter
from unittest import mock

import pytest
import simulated_h100
import torch
import torch.nn.functional as F
import triton.language as tl
from simulated_h100 import device, triton_kernels
from triton.runtime.autotuner import Autotuner

from moerl.backend import recurrence
from moerl.backend.ops import plain_recurrence
from moerl.backend.recurrence import Lineage
from moerl.errors import InputError
from tests.support.jobs import ROOT
from tests.support.marks import ON_SIMULATED_GPU, skip_if_triton_miscompiles, slow
from tests.support.oracle import assert_close_by_tensor

OPERATORS = pytest.mark.parametrize("name", ["convolve", "delta_rule", "selective_scan"])
HOST = torch.device("cpu")
ON_REAL_GPU = torch.cuda.is_available() and not simulated_h100.is_active()

# Prompts shorter than the taps, one without responses, spans that end on and just past a chunk's edge, and padding.
SHARED = (2, 130, 1, 64, 7, 3, 65, 1, 2, 128, 1, 4, 3), (-1, -1, -1, -1, -1, 0, 0, 1, 1, 1, 2, 4, -1)
APART = (70, 1, 2, 129), (-1,) * 4
FEW = (2, 66, 1, 67, 3, 1), (-1, -1, 0, 1, 1, -1)
TINY = {"convolve": (70, 4), "delta_rule": (2, 4, 8, 6), "selective_scan": (2, 4, 8, 6)}
"""Channels and taps, or the keys' heads, the values' heads, and the sizes of a key and of a value."""
REAL = [
    pytest.param("convolve", (8192, 4), id="convolution"),
    pytest.param("delta_rule", (16, 32, 128, 128), id="qwen3.5"),
    pytest.param("selective_scan", (8, 64, 128, 64), id="nemotron"),
    pytest.param("selective_scan", (1, 48, 128, 64), id="granite"),
]


def make_inputs(name, sizes, tokens, dtype=torch.float32, seed=0):
    """Decay is slow, so that a lost state shows, but for one head that forgets nearly everything at each token."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    if name == "convolve":
        return {"x": normal(tokens, sizes[0]), "taps": normal(*sizes), "bias": normal(sizes[0])}
    groups, heads, key_size, value_size = sizes
    (query, key), value = normal(2, tokens, groups, key_size), normal(tokens, heads, value_size)
    log_decay = -torch.rand(tokens, heads, generator=generator) * torch.tensor([0.04] * (heads - 1) + [8])
    if name == "selective_scan":
        return {"x": value, "b": key, "c": query, "log_decay": log_decay}
    return {"query": query, "key": key, "value": value, "log_decay": log_decay, "beta": normal(tokens, heads).sigmoid()}


def outcome(operator, inputs, spans, place=HOST, backward=True):
    """The output and every input's gradient, on the host. The inputs are strided, as parts of a projection are."""
    leaves = {name: own.to(place, copy=True).requires_grad_() for name, own in inputs.items() if own is not None}
    views = {name: F.pad(own, (0, 16))[..., :-16] for name, own in leaves.items()}
    results = {"output": operator(**inputs | views, lineage=Lineage(*spans, place))}
    if backward:
        grad = torch.randn(results["output"].shape, generator=torch.Generator().manual_seed(1)).bfloat16()
        grads = torch.autograd.grad(results["output"], list(leaves.values()), grad.to(results["output"]))
        results |= dict(zip(leaves, grads, strict=True))
    return {name: own.detach().cpu().double() for name, own in results.items()}


def reference(name, inputs, spans, backward=True):
    with mock.patch.object(recurrence, "kernels", lambda: plain_recurrence):
        wide = {name: None if own is None else own.float() for name, own in inputs.items()}
        return outcome(getattr(recurrence, name), wide, spans, backward=backward)


def sequences(lineage):
    """For each span, the tokens of the whole sequence that it ends, and how many of them are its own."""
    spans = torch.arange(sum(lineage.lengths)).split(lineage.lengths)
    for own, parent in zip(spans, lineage.parents, strict=True):
        yield (own if parent < 0 else torch.cat([spans[parent], own])), len(own)


def exact_convolve(x, taps, bias, lineage):
    def alone(rows):
        return F.conv1d(F.pad(x[rows].T, (taps.shape[1] - 1, 0)), taps[:, None], bias, groups=len(taps)).T

    return F.silu(torch.cat([alone(rows)[-count:] for rows, count in sequences(lineage)]))


def exact_scan(query, key, value, log_decay, beta, lineage):
    query, key = (own.repeat_interleave(value.shape[1] // own.shape[1], 1) for own in (query, key))
    outputs = []
    for rows, count in sequences(lineage):
        state, read = value.new_zeros(*key.shape[1:], value.shape[2]), []
        for token in rows.tolist():
            state, written = state * log_decay[token, :, None, None].exp(), value[token]
            if beta is not None:
                written = beta[token, :, None] * (written - (key[token, :, :, None] * state).sum(1))
            state = state + key[token, :, :, None] * written[:, None]
            read.append((query[token, :, :, None] * state).sum(1))
        outputs += read[-count:]
    return torch.stack(outputs)


def exact_delta_rule(query, key, value, log_decay, beta, lineage):
    query, key = (own / (own.square().sum(-1, keepdim=True) + 1e-6).sqrt() for own in (query, key))
    return exact_scan(query / query.shape[-1] ** 0.5, key, value, log_decay, beta, lineage)


def exact_selective_scan(x, b, c, log_decay, lineage):
    return exact_scan(c, b, x, log_decay, None, lineage)


@OPERATORS
@pytest.mark.parametrize("spans", [SHARED, APART], ids=["shared", "apart"])
def test_the_reference_is_the_recurrence_of_each_whole_sequence(name, spans):
    inputs = make_inputs(name, TINY[name], sum(spans[0]))
    expected = outcome(globals()[f"exact_{name}"], {name: own.double() for name, own in inputs.items()}, spans)
    assert_close_by_tensor(reference(name, inputs, spans), expected, 1e-5)


@OPERATORS
@pytest.mark.parametrize(("span", "reached"), [(1, {1, 7, 8, 9}), (3, {3}), (4, {4, 11}), (6, {6}), (11, {11})])
def test_changing_a_span_changes_only_it_and_its_responses(name, span, reached):
    lengths, tokens = SHARED[0], sum(SHARED[0])
    inputs, others = (make_inputs(name, TINY[name], tokens, seed=seed) for seed in (0, 1))
    before = reference(name, inputs, SHARED, backward=False)["output"]
    for own in inputs.keys() - {"taps", "bias"}:
        inputs[own].split(lengths)[span].copy_(others[own].split(lengths)[span])
    changes = (reference(name, inputs, SHARED, backward=False)["output"] != before).split(lengths)
    assert {number for number, changed in enumerate(changes) if changed.any()} == reached


def test_short_spans_are_not_padded_to_a_long_one(monkeypatch):
    chunks, step = [], plain_recurrence._linear_step
    monkeypatch.setattr(plain_recurrence, "_linear_step", lambda *given: chunks.append(len(given[0])) or step(*given))
    spans = (*[3] * 20, 640, *[5] * 30), (-1,) * 51
    reference("selective_scan", make_inputs("selective_scan", (1, 1, 2, 2), 850), spans, backward=False)
    assert chunks == [51] + [1] * 9


@pytest.mark.parametrize("parents", [(-1, -1, 1, 0), (-1, 0, -1, 0), (-1, 0, 1, 1)])
def test_spans_out_of_order_are_refused(parents):
    with pytest.raises(AssertionError, match="out of order"):
        Lineage((1,) * 4, parents, HOST)


@pytest.fixture
def fused(monkeypatch):
    """The GPU's passes, in place of this machine's. Returns the device that they run on."""
    from moerl.backend.ops import fused_recurrence

    monkeypatch.setattr(recurrence, "kernels", lambda: fused_recurrence)
    if not ON_REAL_GPU:
        monkeypatch.setattr(Autotuner, "run", triton_kernels.run_first_config)
        # The interpreter's loop variables are plain ints, and these kernels call `.to` on them.
        for name in ("chunk_delta_h", "chunk_h"):
            monkeypatch.setattr(sys.modules[f"fla.ops.common.{name}"], "range", _range_of_tensors, raising=False)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _range_of_tensors(*bounds):
    return (tl.full((), number, tl.int32) for number in builtins.range(*bounds))


@pytest.mark.integration
def test_the_first_step_tunes_few_configurations_of_a_kernel(fused):
    states = sys.modules["fla.ops.common.chunk_h"]
    assert [len(kernel.fn.configs) for kernel in (states.chunk_fwd_kernel_h, states.chunk_bwd_kernel_dh)] == [4, 4]


@pytest.mark.gpu
@pytest.mark.parametrize(("spans", "width", "has_bias"), [(SHARED, 4, True), (APART, 4, False), (FEW, 2, False)])
def test_the_convolutions_kernels(fused, spans, width, has_bias):
    inputs = make_inputs("convolve", (70 if spans is FEW else 24, width), sum(spans[0]))
    inputs |= {} if has_bias else {"bias": None}
    actual = outcome(recurrence.convolve, inputs, spans, fused)
    assert_close_by_tensor(actual, reference("convolve", inputs, spans), 1e-5)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:overflow encountered", "ignore:Triton is not supported")  # in what is masked off
@pytest.mark.parametrize(
    ("name", "sizes", "spans"),
    [
        ("delta_rule", (1, 2, 16, 32), FEW),  # each head takes the interpreter seconds
        ("selective_scan", (2, 4, 16, 32), FEW),
        slow("delta_rule", (2, 4, 16, 32), SHARED),
        slow("delta_rule", (2, 2, 32, 16), APART),
        slow("selective_scan", (1, 3, 32, 16), SHARED),
        slow("selective_scan", (2, 2, 16, 16), APART),
    ],
)
def test_the_gpus_scans_under_tritons_interpreter(fused, name, sizes, spans):
    inputs = make_inputs(name, sizes, sum(spans[0]))
    actual = outcome(getattr(recurrence, name), inputs, spans, fused)
    assert_close_by_tensor(actual, reference(name, inputs, spans), 1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(not ON_REAL_GPU, reason="only a real GPU rounds as these kernels do")
@pytest.mark.parametrize("backward", [False, True], ids=["values", "gradients"])
@pytest.mark.parametrize(("name", "sizes"), REAL)
def test_the_kernels_in_bfloat16_at_real_sizes(name, sizes, backward):
    if backward and name != "convolve":
        skip_if_triton_miscompiles()
    for spans in (SHARED, APART):
        inputs = make_inputs(name, sizes, sum(spans[0]), torch.bfloat16)
        actual = outcome(getattr(recurrence, name), inputs, spans, torch.device("cuda"), backward)
        assert_close_by_tensor(actual, reference(name, inputs, spans, backward), 0.02)


class TestOnTheSimulatedGpu:
    pytestmark = ON_SIMULATED_GPU

    @OPERATORS
    @pytest.mark.parametrize("spans", [SHARED, APART], ids=["shared", "apart"])
    def test_it_computes_them(self, name, spans):
        inputs = make_inputs(name, TINY[name], sum(spans[0]), torch.bfloat16)
        actual = outcome(getattr(recurrence, name), inputs, spans, torch.device("cuda"))
        assert_close_by_tensor(actual, reference(name, inputs, spans), 0.02)

    @OPERATORS
    def test_the_host_never_waits_and_sends_indices_once_and_launches_as_much_for_any_spans(self, name):
        launches = set()
        for spans in (FEW, SHARED):
            inputs = make_inputs(name, TINY[name], sum(spans[0]), torch.bfloat16)
            inputs = {name: own.cuda().requires_grad_() for name, own in inputs.items()}
            lineage = Lineage(*spans, torch.device("cuda"))
            for is_first_layer in (True, False):
                counts, output = device.count_afresh(), getattr(recurrence, name)(**inputs, lineage=lineage)
                torch.autograd.grad(output, list(inputs.values()), output)
                assert not counts.waits and not counts.to_host and bool(counts.to_gpu) == is_first_layer
            launches.add(counts.launches.total())
        assert len(launches) == 1

    @pytest.mark.parametrize("name", ["delta_rule", "selective_scan"])
    def test_a_triton_that_miscompiles_gives_values_and_no_gradients(self, name, monkeypatch):
        inputs = make_inputs(name, TINY[name], sum(FEW[0]), torch.bfloat16)
        outcome(getattr(recurrence, name), inputs, FEW, torch.device("cuda"), backward=False)  # and fla is imported
        monkeypatch.setattr("triton.__version__", "3.6.0")
        outcome(getattr(recurrence, name), inputs, FEW, torch.device("cuda"), backward=False)
        with pytest.raises(InputError, match="wrong gradients"):
            outcome(getattr(recurrence, name), inputs, FEW, torch.device("cuda"))


def print_variants():
    """On a hollow GPU, after each of three micro-batches, how many variants of each kernel have been compiled."""
    history = []
    for spans in (SHARED, ((1, 1), (-1, 0)), ((1024, 30_000, 16, 1728), (-1, 0, 0, 0))):
        for name, sizes in (case.values for case in REAL):
            tokens, inputs = sum(spans[0]), make_inputs(name, sizes, 1, torch.bfloat16)
            shapes = {
                key: own.shape if key in ("taps", "bias") else (tokens, *own.shape[1:]) for key, own in inputs.items()
            }
            inputs = {key: own.new_empty(shapes[key], device="cuda").requires_grad_() for key, own in inputs.items()}
            output = getattr(recurrence, name)(**inputs, lineage=Lineage(*spans, torch.device("cuda")))
            output.backward(output)
        history.append(Counter(kernel.name for kernel in triton_kernels.compiled.values()))
    print(json.dumps(history))


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(bool(simulated_h100.obstacle()), reason=simulated_h100.obstacle() or "")
def test_the_kernels_compile_for_the_h100_and_not_again_for_other_lengths():
    variables = os.environ | simulated_h100.Simulation(hollow=True).environment() | {"CUDA_VISIBLE_DEVICES": "0"}
    command = [sys.executable, "-c", f"import {__name__} as module; module.print_variants()"]
    process = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0 and not process.stderr, process.stderr[-4000:]
    first, *later = json.loads(process.stdout)
    backward_kernels = {"_spread_to_prompts", "chunk_gated_delta_rule_bwd_kernel_wy_dqkg", "chunk_bwd_kernel_dqkwg"}
    assert backward_kernels <= first.keys() and later == [first] * 2
